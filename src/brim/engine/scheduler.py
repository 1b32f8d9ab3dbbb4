"""One rule: each step spends a budget of tokens on the sequences that have some to compute.

Chunked prefill, decoding and checking drafts all follow from it. Scheduling is apart from
committing, so several steps may be in flight. A device runs them in order, which is why a block can
be shared, or freed and taken again, as soon as a step is scheduled.
"""

import time
from bisect import bisect_left, insort
from dataclasses import dataclass
from operator import attrgetter

from brim.engine.media import MediaCache, Supply
from brim.engine.messages import Stats
from brim.engine.sequence import Finish, Sequence
from brim.engine.store import Store
from brim.ops.buffers import Extent, ceil_div
from brim.ops.opset import Attention
from brim.ops.recorder import Recording

_RANK = attrgetter("rank")
_NONE = range(0)


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `stop` of a sequence. The last `samples` of them each give a token."""

    sequence: Sequence
    start: int
    stop: int
    scored: range = _NONE  # positions that score the prompt's next token, or are pooled
    samples: int = 0
    supplies: tuple[Supply, ...] = ()


def is_causal(recording: Recording) -> bool:
    """Whether no token of a text sees a later one. What a model hears comes before its text."""
    attentions = (op for op in recording.body.ops if isinstance(op, Attention))
    return bool(recording.listener) or all(op.causal for op in attentions)


class Scheduler:
    def __init__(self, recording: Recording, store: Store, stages: int = 1) -> None:
        limits = recording.limits
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.tally = Stats()  # since the last `take_stats`
        self._limits, self._store, self._stages = limits, store, stages
        # Tokens that see later ones are computed with them.
        self._whole_prompts = not is_causal(recording)
        self._whole_pictures = bool(recording.encoder and recording.encoder.ahead)
        self._seats = list(reversed(range(limits.max_num_seqs)))
        self.forget_media()

    def forget_media(self) -> None:
        limits = self._limits
        self._media = MediaCache(limits.rows(Extent.MEDIA) if limits.max_media_tokens else 0)

    def take_stats(self) -> Stats:
        stats, self.tally = self.tally, Stats()
        stats.running, stats.waiting = len(self.running), len(self.waiting)
        stats.used_blocks = self._store.pool.used_blocks
        return stats

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_RANK)

    def requeue(self, sequence: Sequence) -> None:
        """It gives up its seat and its blocks, and waits again."""
        self._unseat(sequence)
        self.add(sequence)

    def end(self, sequence: Sequence) -> None:
        """Whatever steps in flight still give it is dropped."""
        sequence.ended = True
        if sequence.seat >= 0:
            self._unseat(sequence)
        else:
            del self.waiting[bisect_left(self.waiting, sequence.rank, key=_RANK)]

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, preemptions = self._limits.max_num_batched_tokens, self.tally.preemptions
        self._media.next_step()
        self._store.next_step()
        pipelined, share = self._stages > 1, ceil_div(len(self.running), self._stages)
        grow = self._store.grow
        for sequence in self.running:  # preemption only ever shortens this list from its end
            # A pipeline's first stage cannot see the last token, and each stage should have work.
            if pipelined and (sequence.pending or len(chunks) == share):
                continue
            if not (count := sequence.due):
                continue
            stop = sequence.scheduled + (count if count < budget else budget)
            if budget and (grow(sequence, stop) or self._make_room(sequence, stop)):
                budget -= self._advance(sequence, stop, chunks)
        if self.tally.preemptions == preemptions:  # or a newcomer would take the room just made
            while budget and (admitted := self._admit(budget)):
                stop = admitted.scheduled + min(admitted.due, budget)
                budget -= self._advance(admitted, stop, chunks)
        self.tally.step_tokens += self._limits.max_num_batched_tokens - budget
        return chunks

    def commit(self, chunk: Chunk, sampled: list[int]) -> tuple[list[int], Finish | None]:
        """The tokens that a chunk adds to its sequence, and any ending. Steps go in order."""
        sequence = chunk.sequence
        if sampled:
            sequence.pending -= 1
            if sequence.drafts:
                sampled, finish = self._check(chunk, sampled)
            else:
                finish = sequence.append(sampled[0])
        else:
            done = chunk.stop == len(sequence.tokens) and not sequence.sampling.max_tokens
            finish = "length" if done else None
        if finish:
            self.end(sequence)
        return sampled[:-1] if finish == "error" else sampled, finish

    def _check(self, chunk: Chunk, sampled: list[int]) -> tuple[list[int], Finish | None]:
        """Take tokens up to the first that differs from its draft."""
        sequence, right = chunk.sequence, 0
        drafts, sequence.drafts = sequence.drafts[: len(sampled) - 1], []
        while not (finish := sequence.append(token := sampled[right])):
            if drafts[right : right + 1] != [token]:
                break
            right += 1
        if drafts:
            self._store.settle(sequence, chunk.start, chunk.stop)
            self.tally.draft_tokens += len(drafts)
            self.tally.accepted.append(right)
        return sampled[: right + 1], finish

    def _advance(self, sequence: Sequence, stop: int, chunks: list[Chunk]) -> int:
        """Add a chunk that goes no further than `stop`, and return how many positions it has."""
        start, scored = sequence.scheduled, _NONE
        supplies: tuple[Supply, ...] = ()
        if sequence.pictures and start < stop and start < sequence.prompt_length:
            stop, supplies = self._supply(sequence, start, stop)
        if stop == start:
            return 0
        sequence.scheduled = stop = self._store.fill(sequence, stop)
        if sequence.scored < sequence.scored_stop:
            scored = range(sequence.scored, min(stop, sequence.scored_stop))
            sequence.scored += len(scored)
        samples = stop + 1 - len(sequence.tokens) - sequence.pending
        if samples > 0 and sequence.sampling.max_tokens:
            sequence.pending += 1
        else:
            samples = 0
        chunks.append(Chunk(sequence, start, stop, scored, samples, supplies))
        return stop - start

    def _supply(self, sequence: Sequence, start: int, stop: int) -> tuple[int, tuple[Supply, ...]]:
        """A chunk ends before the first picture that this step has no room for."""
        supplies: list[Supply] = []
        for picture in sequence.pictures_in(start, stop):
            cut = self._whole_pictures and picture.stop > stop
            supply = None if cut else self._media.hold(picture)
            if supply is None:
                return max(start, picture.media.start), tuple(supplies)
            supplies.append(supply)
            if supply.fresh or picture.media.start >= start:
                self.tally.media_queries += 1
                self.tally.media_hits += not supply.fresh
        return stop, tuple(supplies)

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempt from the last rank up until `sequence` has its blocks, or is preempted itself."""
        while not self._store.grow(sequence, length):
            self.requeue(victim := self.running[-1])
            self.tally.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, budget: int) -> Sequence | None:
        """Seat the first that waits, if all that it has so far fits with some room to grow."""
        if not self.waiting or not self._seats:
            return None
        sequence = self.waiting[0]
        if sequence.pending or (self._whole_prompts and len(sequence.tokens) > budget):
            return None
        if not self._store.admit(sequence, spare=len(self.running) // 4):
            return None
        insort(self.running, self.waiting.pop(0), key=_RANK)
        sequence.seat, sequence.drafts = self._seats.pop(), []
        if sequence.scheduled < sequence.heard:
            sequence.scheduled, sequence.listens = sequence.heard, True
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.scheduled - sequence.heard
            sequence.queued_s = time.monotonic() - sequence.arrived_s
            self.tally.prefix_queries += sequence.prompt_length - sequence.heard
            self.tally.prefix_hits += sequence.cached_tokens
        return sequence

    def _unseat(self, sequence: Sequence) -> None:
        del self.running[bisect_left(self.running, sequence.rank, key=_RANK)]
        self._store.release(sequence)
        self._seats.append(sequence.seat)
        sequence.seat, sequence.scheduled = -1, 0
        sequence.mask = sequence.draw = b""
        if sequence.guide:
            sequence.guide.release()
