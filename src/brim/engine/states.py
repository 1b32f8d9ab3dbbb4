"""For a model with recurrent layers: a row of their state for each seat, and some snapshots.

A state cannot be rewound, so a cached prefix is of use only up to a snapshot. One is taken where
later prompts are likely to branch off: at a prompt's last whole block, at the last one that a next
turn would repeat, at the last one generated, and where this prompt left an earlier one. Taking it
copies nothing: a chunk ends there and writes the snapshot's row in place of its seat's, and the
next chunk starts from that.

Nor can a state lose a wrong draft. So a chunk with drafts leaves the row that it starts from as it
is, and if one was wrong, the next chunk starts from there again.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from brim.engine.blocks import BlockPool
from brim.engine.sequence import Sequence
from brim.engine.store import Loan, Store
from brim.ops.backend import Arrays
from brim.ops.recorder import Recording

_UNREPEATED = 4  # Qwen3.5's prompts end with up to this many tokens that its history leaves out


@dataclass(slots=True)
class _Held:
    """Snapshots are numbered as blocks of their own pool. Each list has one, or none."""

    marks: set[int]  # the positions in its known tokens at which it wants a snapshot
    snapshot: list[int]  # the one that its next chunk starts from, if not its seat
    handed: list[int]  # if it `hands_over`, the one for its state before the prompt's last token
    before: list[int] = field(default_factory=list)  # what `snapshot` was, while drafts are checked
    latest: bytes = b""  # the key of the last one that it generated
    rows: tuple[int, int] = (-1, -1)  # as in `Batch.states`, for its last chunk


class _Written(NamedTuple):
    sequence: Sequence
    position: int
    snapshot: int


class StateStore(Store):
    replays = True

    def __init__(self, recording: Recording, pool: BlockPool, prefix_caching: bool) -> None:
        super().__init__(recording.limits, pool, prefix_caching and recording.limits.snapshots > 0)
        assert recording.batch.states
        self.snapshots = BlockPool(recording.limits.snapshots)
        self._input = recording.batch.states
        self._held: dict[Sequence, _Held] = {}
        self._read: list[int] = []  # by this step, in which no other chunk may write them
        self._written: list[_Written] = []  # but not yet published

    def _row(self, snapshot: int) -> int:
        return self._limits.max_num_seqs + snapshot

    def next_step(self) -> None:
        """A snapshot can be found from the step after its own, once its last token is known."""
        self.snapshots.release(self._read)
        written, self._read, self._written = self._written, [], []
        for each in written:
            sequence, position, snapshot = each
            if position <= len(sequence.tokens):
                self.snapshots.publish(snapshot, key := self._key(sequence, position))
                if position > sequence.prompt_length and (held := self._held.get(sequence)):
                    self.snapshots.forget(held.latest)
                    held.latest = key
            elif not sequence.ended:
                self._written.append(each)
                continue
            self.snapshots.release([snapshot])

    def _key(self, sequence: Sequence, position: int) -> bytes:
        return sequence.key(position // self._size - 1, self._size)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        cached, size = self._cached(sequence), self._size
        marks = {(len(sequence.tokens) - tail) // size * size for tail in (1, _UNREPEATED)}
        marks.add(len(cached) * size)
        coming = {self._key(by, at) for by, at, _ in self._written if at <= len(by.tokens)}
        snapshot: list[int] = []
        while cached:
            key = self._key(sequence, len(cached) * size)
            if snapshot := self.snapshots.find([key]):
                break
            if key in coming:  # worth waiting a step for
                return False
            cached.pop()

        # The state to hand over needs a row, unless it is the very one that was found.
        found = len(cached) * size == sequence.prompt_length - 1
        shared = snapshot * 2 if sequence.hands_over and found else snapshot
        rows = self.snapshots.take(sequence.hands_over and not found, shared)
        if rows is None or not self._take(sequence, cached, spare):
            self.snapshots.release(rows or ())
            return False
        handed = rows[len(snapshot) :]
        self._held[sequence] = _Held(marks if self.prefix_caching else set(), snapshot, handed)
        return True

    def reserve(self, sequence: Sequence, count: int, spare: int) -> int:
        """Drafts end with their block, for its snapshot, and leave half of the rows to prefixes."""
        if not self._held[sequence].snapshot and not self._has_spare_row():
            return 0
        to_end = -len(sequence.tokens) % self._size if self.prefix_caching else count
        return super().reserve(sequence, min(count, to_end), spare)

    def _has_spare_row(self) -> bool:
        return self.snapshots.free_blocks > self.snapshots.used_blocks

    def settle(self, sequence: Sequence, start: int, stop: int) -> None:
        super().settle(sequence, start, stop)
        wrong = stop >= len(sequence.tokens)
        if wrong:
            for each in [w for w in self._written if (w.sequence, w.position) == (sequence, stop)]:
                self._written.remove(each)
                self.snapshots.release([each.snapshot])
        if held := self._held.get(sequence):
            if wrong:
                held.snapshot, held.before, sequence.scheduled = held.before, held.snapshot, start
            self.snapshots.release(held.before)
            held.before = []

    def fill(self, sequence: Sequence, stop: int) -> int:
        held, start = self._held[sequence], sequence.scheduled
        if sequence.drafts and not held.snapshot and not self._has_spare_row():
            stop = min(stop, len(sequence.tokens))
        source = self._current_row(sequence) if start else -1
        handed_at = sequence.prompt_length - 1 if held.handed else 0
        if stop - start > 1:
            marks = (*held.marks, handed_at) if self.snapshots.free_blocks else (handed_at,)
            stop = min((mark for mark in marks if start < mark < stop), default=stop)

        decoding = stop > sequence.prompt_length and stop >= len(sequence.tokens)
        wanted = stop in held.marks or (self.prefix_caching and decoding and not stop % self._size)
        checks = bool(sequence.drafts) and stop > len(sequence.tokens)
        (held.before if checks else self._read).extend(held.snapshot)
        if stop == handed_at:
            held.snapshot = held.handed[:]
            self.snapshots.share(held.snapshot)
        elif wanted or (checks and not held.before):  # a wrong draft would need the seat's row
            held.snapshot = self.snapshots.take(1) or []
        else:
            held.snapshot = []
        if wanted and held.snapshot:
            self.snapshots.share(held.snapshot)
            self._written.append(_Written(sequence, stop, held.snapshot[0]))
        held.rows = source, self._current_row(sequence)
        return super().fill(sequence, stop)

    def _current_row(self, sequence: Sequence) -> int:
        snapshot = self._held[sequence].snapshot
        return self._row(snapshot[0]) if snapshot else sequence.seat

    def release(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.snapshots.release(held.snapshot + held.handed + held.before)
        super().release(sequence)

    def lend(self, sequence: Sequence) -> Loan:
        held = self._held[sequence]
        handed, held.handed = held.handed, []
        return Loan(super().lend(sequence).blocks, self._row(handed[0]) if handed else None)

    def resume(self, sequence: Sequence, loan: Loan, stop: int) -> None:
        super().resume(sequence, loan, stop)
        if sequence.blocks == loan.blocks:
            held = self._held[sequence]
            self.snapshots.release(held.snapshot)
            held.snapshot = self._lent(loan)
            self.snapshots.share(held.snapshot)

    def take_back(self, loan: Loan) -> None:
        super().take_back(loan)
        self.snapshots.release(self._lent(loan))

    def _lent(self, loan: Loan) -> list[int]:
        return [] if loan.state is None else [loan.state - self._limits.max_num_seqs]

    def inputs(self, filled: Iterable[tuple[Sequence, int, int]]) -> Arrays:
        rows = [self._held[sequence].rows for sequence, _, _ in filled]
        return {self._input: np.array(rows, np.int32)}
