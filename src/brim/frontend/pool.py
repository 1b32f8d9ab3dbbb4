"""A number of bytes that tasks take and give back."""

import asyncio
from collections import OrderedDict


class Charge:
    """Bytes taken from a pool, which the end of a `with` block gives back."""

    __slots__ = ("_count", "_pool")

    def __init__(self, pool: "Pool", count: int) -> None:
        self._pool, self._count = pool, count

    def lower_to(self, count: int) -> None:
        spare, self._count = max(self._count - count, 0), min(self._count, count)
        self._pool.give(spare)

    def try_raise_to(self, count: int) -> bool:
        """Never waits: those who hold bytes and wait for more could wait for each other."""
        if not self._pool.try_take(max(count - self._count, 0)):
            return False
        self._count = max(self._count, count)
        return True

    def release(self) -> None:
        self.lower_to(0)

    def __enter__(self) -> "Charge":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Pool:
    """First come, first served, so that a large request is not starved by small ones."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.used_bytes = 0
        self._waiting: OrderedDict[asyncio.Future[None], int] = OrderedDict()

    def try_take(self, count: int) -> bool:
        if count and (self._waiting or self.used_bytes + count > self.size_bytes):
            return False
        self.used_bytes += count
        return True

    async def take(self, count: int) -> None:
        assert count <= self.size_bytes
        if self.try_take(count):
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = count
        try:
            await turn
        except asyncio.CancelledError:
            self._waiting.pop(turn, None)
            self.give(0 if turn.cancelled() else count)
            raise

    async def charge(self, count: int) -> Charge:
        await self.take(count)
        return Charge(self, count)

    def give(self, count: int) -> None:
        self.used_bytes -= count
        while self._waiting:
            turn, wanted = next(iter(self._waiting.items()))
            if not turn.cancelled():
                if self.used_bytes + wanted > self.size_bytes:
                    return
                self.used_bytes += wanted
                turn.set_result(None)
            del self._waiting[turn]
