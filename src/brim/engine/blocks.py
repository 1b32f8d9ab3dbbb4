"""The cache's blocks: who holds them, and which still hold a prefix that someone may want."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from brim.ops.buffers import Limits, ceil_div
from brim.ops.recorder import Lane, Recording


def window_blocks(lane: Lane, limits: Limits) -> int:
    """The most that a sequence holds in a lane: its longest chunk, and the window before that."""
    return ceil_div(lane.window - 1 + limits.max_num_batched_tokens, limits.block_size) + 1


def most_blocks(recording: Recording, tokens: int) -> int:
    """The most that one sequence of this length ever holds."""
    limits = recording.limits
    whole = ceil_div(tokens, limits.block_size)
    return whole + sum(min(window_blocks(lane, limits), whole) for lane in recording.lanes)


def chain_key(previous: bytes, tokens: bytes, extras: bytes = b"") -> bytes:
    """Names a full block by all that decides its contents."""
    parts = (len(part).to_bytes(4, "little") + part for part in (previous, tokens, extras))
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


class BlockPool:
    """Blocks are counted references, so anything may hold them, not only a running sequence.

    A block that nobody holds is free. If it has a key it can be found again until it is taken,
    which happens last, and to the one that has been free longest.
    """

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._touched = 0  # later blocks have never been used, and cost no memory on a CPU
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def used_blocks(self) -> int:
        return len(self._holders)

    @property
    def free_blocks(self) -> int:
        return self.blocks - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of `keys`, from the first, that is cached."""
        return list(map(self._by_key.__getitem__, takewhile(self._by_key.__contains__, keys)))

    def has_room(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(map(self._evictable.__contains__, shared)) <= self.free_blocks

    def take(self, count: int, shared: Sequence[int] = (), spare: int = 0) -> list[int] | None:
        """Hold `shared` and `count` more blocks, or nothing if fewer than `spare` would be left."""
        if not self.has_room(count + spare, shared):
            return None
        self.share(shared)
        return [*shared, *(self._take_one() for _ in range(count))]

    def share(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are held, or that `find` has just given."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def _take_one(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.blocks:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Let others find a held block, which must be filled by the time that they read it."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def forget(self, key: bytes) -> None:
        """Nobody will want this again, so its block can be taken before those of others."""
        if (block := self._by_key.pop(key, None)) is not None:
            del self._keys[block]
            if self._evictable.pop(block, True) is None:
                self._blank.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        """The end of a sequence goes first, since it is no use without the start."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._keys:
                self._evictable[block] = None
            else:
                self._blank.append(block)
