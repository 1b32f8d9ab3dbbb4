"""For a model with lanes of windowed layers: a sequence holds only the blocks that they can see."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from brim.engine.blocks import BlockPool, window_blocks
from brim.engine.sequence import Sequence
from brim.engine.store import Loan, Store
from brim.ops.backend import Arrays
from brim.ops.buffers import Buffer, ceil_div
from brim.ops.parameters import Array
from brim.ops.recorder import Recording


@dataclass(slots=True)
class _Held:
    tables: "list[array[int]]"  # each lane's blocks, as many as the sequence's own at most
    first: int  # the entries before this one are not held, nor read
    whole: int = 0  # blocks before this one came with only a part of their positions


class WindowStore(Store):
    def __init__(self, recording: Recording, pool: BlockPool, prefix_caching: bool) -> None:
        super().__init__(recording.limits, pool, prefix_caching)
        self._recording, self._lanes = recording, recording.lanes
        self._held: dict[Sequence, _Held] = {}

    def _first_block_seen(self, position: int) -> int:
        return self._recording.first_seen(position) // self._size

    def _keys(self, sequence: Sequence, block: int) -> list[bytes]:
        key = sequence.key(block, self._size)
        return [key + bytes([lane]) for lane in range(len(self._lanes))]

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """A cached prefix is of use only if its last window is cached too."""
        if sequence.stalled:
            return self._admit_empty(sequence, spare)
        cached, size, lanes = self._cached(sequence), self._size, len(self._lanes)
        rows: list[list[int]] = []  # for each of the prefix's last blocks, one in every lane
        while (block := len(cached) - len(rows) - 1) >= self._first_block_seen(len(cached) * size):
            if len(row := self.pool.find(self._keys(sequence, block))) == lanes:
                rows.insert(0, row)
            else:
                del cached[block:], rows[:]

        # It takes its lanes' blocks a chunk at a time, but there must be room for the most.
        shared = [block for row in rows for block in row]
        own = ceil_div(len(sequence.tokens), size) - len(cached)
        per_lane = min(own, window_blocks(self._lanes[0], self._limits) - len(rows))
        if not self.pool.has_room(own + lanes * per_lane + spare, cached + shared):
            return False
        self.pool.share(shared)
        self._held[sequence] = self._hold(len(cached) - len(rows), shared)
        stop = min(len(sequence.tokens), len(cached) * size + self._limits.max_num_batched_tokens)
        return self._take(sequence, cached, 0) and self.grow(sequence, stop)

    def _hold(self, first: int, blocks: list[int]) -> _Held:
        lanes = len(self._lanes)
        return _Held([array("i", [0] * first + blocks[i::lanes]) for i in range(lanes)], first)

    def _admit_empty(self, sequence: Sequence, spare: int) -> bool:
        """Another server will send its last window. If that fails, it must be admitted again."""
        cached, length = self._cached(sequence), sequence.prompt_length
        first, stop = self._first_block_seen(length - 1), ceil_div(length, self._size)
        missing = stop - len(cached) + len(self._lanes) * (stop - first)
        if not self.pool.has_room(missing + spare, cached):
            return False
        self._held[sequence] = held = self._hold(first, [])
        held.whole = ceil_div(self._recording.first_seen(length - 1), self._size)
        return self._take(sequence, cached, 0) and self.grow(sequence, length)

    def grow(self, sequence: Sequence, length: int) -> bool:
        held, lanes = self._held[sequence], len(self._lanes)
        while held.first < self._first_block_seen(sequence.scheduled):
            self.pool.release([table[held.first] for table in held.tables])
            held.first += 1
        if (lacking := length - len(held.tables[0]) * self._size) <= 0:
            return True
        own = max(0, ceil_div(length, self._size) - len(sequence.blocks))
        if not (blocks := self.pool.take(ceil_div(lacking, self._size) * lanes, spare=own)):
            return False
        for lane, table in enumerate(held.tables):
            table.fromlist(blocks[lane::lanes])
        return super().grow(sequence, length)

    def _publish(self, sequence: Sequence, block: int) -> None:
        super()._publish(sequence, block)
        held = self._held[sequence]
        if block >= max(held.first, held.whole):
            for table, key in zip(held.tables, self._keys(sequence, block), strict=True):
                self.pool.publish(table[block], key)

    def release(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        rows = zip(*(table[held.first :] for table in held.tables), strict=True)
        self.pool.release([block for row in rows for block in row])
        super().release(sequence)

    def lend(self, sequence: Sequence) -> Loan:
        held, first = self._held[sequence], self._first_block_seen(sequence.prompt_length - 1)
        assert held.first <= first, "a prompt is lent before anything follows it"
        windows = tuple(table[first:] for table in held.tables)
        for blocks in windows:
            self.pool.share(blocks)
        return Loan(super().lend(sequence).blocks, windows=windows, skipped=first)

    def take_back(self, loan: Loan) -> None:
        super().take_back(loan)
        for blocks in loan.windows:
            self.pool.release(blocks)

    def inputs(self, filled: Iterable[tuple[Sequence, int, int]]) -> Arrays:
        size, places = self._size, array("i")
        tables = [array("i") for _ in self._lanes]
        for sequence, start, stop in filled:
            own, first = self._held[sequence].tables, len(tables[0]) * size
            places.extend(range(first + start, first + stop))
            for table, blocks in zip(tables, own, strict=True):
                table += blocks
            if unreached := len(sequence.blocks) - len(own[0]):
                for table in tables:
                    table.frombytes(bytes(4 * unreached))
        entry, offset = np.divmod(np.frombuffer(places, np.int32), size)
        inputs: dict[Buffer, Array] = {}
        for lane, table in zip(self._lanes, tables, strict=True):
            inputs[lane.tables] = np.frombuffer(table, np.int32)
            inputs[lane.slots] = inputs[lane.tables][entry] * size + offset
        return inputs
