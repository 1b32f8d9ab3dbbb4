"""Keeps leases alive while their requests wait, and gives up those that will never be pulled."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from brim.engine.framing import frame
from brim.engine.messages import Handle
from brim.transfer.networks import peers_among
from brim.transfer.wire import Release, Renew

_MOST_CONNECTIONS = 16
_MOST_NAMES = 4096  # in one message
_TIMEOUT_S = 1.0


class _Remote(Struct):
    remote_host: Annotated[str, Meta(pattern=r"\A[0-9A-Za-z._:-]{1,253}\Z")]
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    remote_request_id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


def read_handle(params: dict[str, Any]) -> Handle:
    """From `kv_transfer_params`. Raises `msgspec.ValidationError` if brim did not write them."""
    return Handle(*msgspec.structs.astuple(msgspec.convert(params, _Remote, strict=False)))


class Keeper:
    """Nobody waits for it, and its failures are silent: a lease that it misses only expires."""

    def __init__(self, networks: Sequence[str], period_s: float = 1.0) -> None:
        self._networks, self._period_s = networks, period_s
        self._held: set[Handle] = set()
        self._unwanted: list[Handle] = []
        self._task: asyncio.Task[None] | None = None
        self._urgent = asyncio.Event()
        self._connections = asyncio.Semaphore(_MOST_CONNECTIONS)

    def hold(self, handle: Handle) -> None:
        self._held.add(handle)
        if self._task is None:
            self._task = asyncio.create_task(self._run())

    def forget(self, handle: Handle) -> None:
        self._held.discard(handle)

    def release(self, handle: Handle) -> None:
        if handle in self._held:
            self._held.remove(handle)
            if len(self._unwanted) < _MOST_NAMES:
                self._unwanted.append(handle)
                self._urgent.set()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while self._held or self._unwanted:
            due_s = loop.time() + self._period_s
            while loop.time() < due_s:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._urgent.wait(), due_s - loop.time())
                self._urgent.clear()
                unwanted, self._unwanted = self._unwanted, []
                await self._tell(Release, unwanted)
            await self._tell(Renew, self._held)
        self._task = None

    async def _tell(self, kind: type[Renew | Release], handles: Iterable[Handle]) -> None:
        names: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
        for handle in handles:
            names[handle.host, handle.port].append(handle.lease)
        sends = (
            self._send(*address, kind(leases[at : at + _MOST_NAMES]))
            for address, leases in names.items()
            for at in range(0, len(leases), _MOST_NAMES)
        )
        await asyncio.gather(*sends)

    async def _send(self, host: str, port: int, message: Renew | Release) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            async with self._connections, asyncio.timeout(_TIMEOUT_S):
                resolved = await asyncio.get_running_loop().getaddrinfo(host, port)
                for address in peers_among(resolved, self._networks):
                    with contextlib.suppress(OSError):
                        _, writer = await asyncio.open_connection(address, port)
                        with contextlib.closing(writer):
                            writer.write(frame(message))
                        return
