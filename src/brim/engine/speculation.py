"""Chooses how many drafted tokens each sequence's next step checks.

A draft's rows are sampled as any others, with the randomness of their positions, and are kept
while the samples agree with it. So a draft decides only how soon tokens come, never which.
"""

import time
from collections.abc import Iterable
from itertools import islice, takewhile
from typing import Protocol

from brim.engine.runner import Launched
from brim.engine.scheduler import Chunk
from brim.engine.sequence import Sequence
from brim.engine.store import Store
from brim.ops.buffers import Extent, Limits

_FREE_ROWS = 16  # until it is measured: reading the weights takes as long as this many rows
_LEAST_PRICE = 0.02
_DOUBT = 0.002  # what each step that teaches nothing takes from a measured price


class Proposer(Protocol):
    lockstep: bool  # whether it must see each step before the next is launched

    def learn(self, step: Launched) -> None:
        """The step has just been committed."""

    def chances(self, sequence: Sequence, price: float) -> Iterable[float]:
        """That each token of its draft would be right, if those before it were."""

    def drafts(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]: ...

    def forget(self, sequence: Sequence) -> None: ...


def _usual_price(sequences: int) -> float:
    return sequences / (sequences + _FREE_ROWS)


class Prices:
    """The time that one more row adds to a step, as a share of a sequence's part of a plain step.

    It is near zero while reading the weights bounds the step, and near one once multiplying does.
    Only consecutive steps are compared, so that the contexts' lengths cancel out.
    """

    def __init__(self) -> None:
        self._measured: dict[int, float] = {}  # by the bit length of the number of sequences
        self._last = 0, 0, 0.0  # the last step's sequences, extra rows and seconds

    def of(self, sequences: int) -> float:
        return self._measured.get(sequences.bit_length()) or _usual_price(sequences)

    def note(self, sequences: int, extra_rows: int, spent_s: float) -> None:
        """`sequences` is zero for a step that did more than decode."""
        (before, rows_before, before_s), self._last = self._last, (sequences, extra_rows, spent_s)
        if not sequences or sequences != before:
            return
        price, more = self.of(sequences), (extra_rows - rows_before) / sequences
        if more:
            plain_s = min(spent_s, before_s) / (1 + price * min(extra_rows, rows_before) / before)
            error = (spent_s - before_s) / plain_s / more - price
            reach = price + 0.1  # so that one step that the machine delayed teaches little
            weight = min(abs(more) / 48, 0.125)  # more rows give a surer measurement
            price += weight * max(-reach, min(error, reach))
        else:
            price += _DOUBT * min(0.0, _usual_price(sequences) - price)
        self._measured[sequences.bit_length()] = max(price, _LEAST_PRICE)


def best_count(chances: Iterable[float], price: float, replayed: int | None = None) -> int:
    """The length of draft that gives the most tokens a second.

    If a wrong draft undoes its whole chunk, `replayed` is that chunk's rows besides the draft.
    """
    best, best_rate, all_right, gain = 0, 1.0, 1.0, 0.0
    for count, chance in enumerate(chances, 1):
        if (all_right := all_right * chance) <= price:
            break
        gain += all_right
        again = 0 if replayed is None else (1 - all_right) * replayed + gain - count * all_right
        if (rate := (1 + gain) / (1 + price * (count + again))) > best_rate:
            best, best_rate = count, rate
    return best


class Speculator:
    def __init__(self, proposer: Proposer, tokens: int, limits: Limits, store: Store) -> None:
        self.proposer = proposer
        self.lockstep = proposer.lockstep  # also set while drafts pay: they need the last token
        self._tokens, self._limits, self._store = tokens, limits, store
        self._prices, self._then_s = Prices(), 0.0

    def propose(self, step: Launched, running: int) -> None:
        """Give drafts to the sequences of a step that has just been committed."""
        self._time(step.chunks)
        self.proposer.learn(step)
        self.lockstep, price = self.proposer.lockstep, self._prices.of(len(step.chunks))
        room = min(self._limits.rows(Extent.OUTPUTS), self._limits.max_num_batched_tokens - running)
        counts: dict[Sequence, int] = {}
        for chunk in step.chunks:
            sequence = chunk.sequence
            decodes = chunk.samples and sequence.seat >= 0
            if not decodes or not (count := self._worth(sequence, price, room)):
                continue
            self.lockstep = True
            if sequence.pending:  # its last token is not known yet, but will be from now on
                continue
            if count := self._store.reserve(sequence, count, spare=running):
                counts[sequence] = count
                room -= count
        for sequence, draft in self.proposer.drafts(counts).items():
            sequence.drafts = _checkable(sequence, draft)

    def _time(self, chunks: list[Chunk]) -> None:
        """From one step's end to the next one's, which takes in the cost of drafting."""
        then_s, self._then_s = self._then_s, time.perf_counter()
        rows = sum(chunk.stop - chunk.start for chunk in chunks)
        decodes = all(c.samples and c.start >= c.sequence.prompt_length for c in chunks)
        self._prices.note(len(chunks) * decodes, rows - len(chunks), self._then_s - then_s)

    def _worth(self, sequence: Sequence, price: float, room: int) -> int:
        if not (chances := self.proposer.chances(sequence, price)):
            return 0
        most = min(self._tokens, room, sequence.sampling.max_tokens - sequence.generated - 1)
        undrafted = len(sequence.tokens) + sequence.pending - sequence.scheduled
        replayed = undrafted if self._store.replays else None
        return best_count(islice(chances, max(most, 0)), price, replayed)


def _checkable(sequence: Sequence, draft: list[int]) -> list[int]:
    """Nothing follows a token that ends the sequence, or that its grammar forbids."""
    stops = sequence.sampling.stop_token_ids
    draft = list(takewhile(lambda token: token >= 0 and token not in stops, draft))
    return draft[: sequence.guide.foresee(draft)] if sequence.guide else draft
