"""Chooses a server of one kind: a healthy one that has the prompt's start, unless it is busier."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

Starts = list[tuple[int, float]]
_PIECE_BYTES = 256
_MOST_PIECES = 64  # of one prompt. Later pieces grow, so that they cover any length
_REMEMBERED_PIECES = 16384  # for each server
_AFFINITY = 4  # a wholly cached prompt is worth this many requests of load


def prefixes(prompt: bytes | memoryview) -> Starts:
    """Checksums of ever longer starts of a prompt, and the share of it that each one covers."""
    found: Starts = []
    checksum = at = 0
    while len(found) < _MOST_PIECES and (stop := at + max(_PIECE_BYTES, at // 4)) <= len(prompt):
        checksum, at = zlib.crc32(prompt[at:stop], checksum), stop
        found.append((checksum, at / len(prompt)))
    return found


@dataclass(eq=False)
class Server:
    url: str
    healthy: bool = False
    heard_s: float = 0.0  # when it last sent anything
    calls: set[asyncio.Timeout] = field(default_factory=set)  # the router's unfinished requests
    served: int = 0
    seen: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def cached_share(self, starts: Starts) -> float:
        return next((share for checksum, share in reversed(starts) if checksum in self.seen), 0.0)

    @asynccontextmanager
    async def serving(self, starts: Starts) -> AsyncIterator[None]:
        """Raises `TimeoutError` if the server is given up on meanwhile."""
        for checksum, _ in starts:
            self.seen[checksum] = None
            self.seen.move_to_end(checksum)
        while len(self.seen) > _REMEMBERED_PIECES:
            self.seen.popitem(last=False)
        self.served += 1
        async with asyncio.timeout(None) as call:
            self.calls.add(call)
            try:
                yield
            finally:
                self.calls.remove(call)

    def give_up(self) -> None:
        for call in self.calls:
            if not call.expired():
                call.reschedule(0)


def choose(
    servers: Collection[Server], starts: Starts, tried: Collection[Server] = ()
) -> Server | None:
    """Equals take turns."""
    return min(
        (server for server in servers if server.healthy and server not in tried),
        key=lambda server: (
            len(server.calls) - _AFFINITY * server.cached_share(starts),
            server.served,
        ),
        default=None,
    )
