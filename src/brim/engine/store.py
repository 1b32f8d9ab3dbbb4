"""What running sequences hold of the cache. Here, a block for every `block_size` positions."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from brim.engine.blocks import BlockPool
from brim.engine.sequence import Sequence
from brim.ops.backend import Arrays
from brim.ops.buffers import Limits, ceil_div


@dataclass(frozen=True, slots=True)
class Loan:
    """What a sequence has of its prompt, held for another thread whatever becomes of it."""

    blocks: "array[int]"
    state: int | None = None  # the row of any recurrent layers' state, before the last token
    windows: "tuple[array[int], ...]" = ()  # for each lane, the blocks that the last token sees,
    skipped: int = 0  # which come after so many of the sequence's


class Store:
    """Subclasses keep what other kinds of layers need, besides these blocks."""

    replays = False  # whether a wrong draft undoes its whole chunk

    def __init__(self, limits: Limits, pool: BlockPool, prefix_caching: bool = True) -> None:
        self.pool, self.prefix_caching = pool, prefix_caching
        self._limits, self._size = limits, limits.block_size

    def next_step(self) -> None:
        pass

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Give it what is cached and room for all that it has so far, if `spare` blocks remain."""
        return self._take(sequence, self._cached(sequence), spare)

    def _cached(self, sequence: Sequence) -> list[int]:
        reusable = sequence.reusable // self._size if self.prefix_caching else 0
        if not reusable:
            return []
        sequence.key(reusable - 1, self._size)
        return self.pool.find(sequence.keys[:reusable])

    def _take(self, sequence: Sequence, cached: list[int], spare: int) -> bool:
        missing = ceil_div(len(sequence.tokens), self._size) - len(cached)
        blocks = self.pool.take(missing, cached, spare)
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.published, sequence.scheduled = len(cached), len(cached) * self._size
        return True

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Make room for its first `length` positions, if there is any."""
        if (lacking := length - len(sequence.blocks) * self._size) <= 0:
            return True
        blocks = self.pool.take(ceil_div(lacking, self._size))
        sequence.blocks.extend(blocks or ())
        return bool(blocks)

    def reserve(self, sequence: Sequence, count: int, spare: int) -> int:
        """Make room for up to `count` drafts, if more than `spare` blocks are free."""
        known = len(sequence.tokens)
        if self.pool.free_blocks > spare:
            self.grow(sequence, known + count)
        return max(0, min(count, len(sequence.blocks) * self._size - known))

    def settle(self, sequence: Sequence, start: int, stop: int) -> None:
        """A chunk with drafts has been committed: take back the positions of the wrong ones."""
        if sequence.seat >= 0:
            sequence.scheduled = min(stop, len(sequence.tokens) - 1)
            self._publish_to(sequence, sequence.scheduled)  # it may have no other chunk

    def fill(self, sequence: Sequence, stop: int) -> int:
        """This step computes it from `scheduled` up to `stop`, or as far as this returns."""
        # Published before they are computed, so requests that arrive together share them.
        self._publish_to(sequence, min(stop, len(sequence.tokens)))
        return stop

    def _publish_to(self, sequence: Sequence, position: int) -> None:
        while self.prefix_caching and sequence.published < position // self._size:
            self._publish(sequence, sequence.published)
            sequence.published += 1

    def _publish(self, sequence: Sequence, block: int) -> None:
        self.pool.publish(sequence.blocks[block], sequence.key(block, self._size))

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:], sequence.keys[:]

    def lend(self, sequence: Sequence) -> Loan:
        """For a running sequence that `hands_over`."""
        self.pool.share(sequence.blocks)
        return Loan(sequence.blocks[:])

    def resume(self, sequence: Sequence, loan: Loan, stop: int) -> None:
        """Another thread has filled the loan, up to position `stop`."""
        for block in range(stop // self._size if self.prefix_caching else 0):
            self.pool.publish(loan.blocks[block], sequence.key(block, self._size))
        if sequence.blocks == loan.blocks:  # or it was preempted meanwhile
            sequence.scheduled = stop

    def take_back(self, loan: Loan) -> None:
        self.pool.release(loan.blocks)

    def inputs(self, filled: Iterable[tuple[Sequence, int, int]]) -> Arrays:
        """More of the body's inputs, for each chunk's sequence, start and stop."""
        return {}
