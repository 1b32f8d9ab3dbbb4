"""Both ends of a pull. They run on threads of their own, and never touch the engine's state."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from brim.engine.messages import Handle, Pulled, Transfer
from brim.errors import SetupError
from brim.transfer.cache import Cache
from brim.transfer.leases import Lease, Leases
from brim.transfer.wire import REASONS, Channel, Grant, Pull, Reason, Refusal, Release, Renew

if TYPE_CHECKING:
    from brim.transfer.direct import Direct


@dataclass(frozen=True)
class Side:
    """What either end has."""

    cache: Cache
    model: bytes  # its digest
    timeout_s: float
    direct: "Direct | None" = None


def listen(transfer: Transfer) -> socket.socket:
    host, port = transfer.host or "", transfer.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"Cannot listen for decode servers on {host}:{port}: {error}. Set another "
            "VLLM_NIXL_SIDE_CHANNEL_HOST and _PORT or, for P2pNcclConnector, another kv_port."
        ) from None


class Producer:
    """`end` is given every lease that is over, and whether it expired."""

    def __init__(self, side: Side, lease_s: float, end: Callable[[Lease, bool], None]) -> None:
        self.leases = Leases(lease_s, end)
        self._side, self._end = side, end

    def keep_time(self) -> None:
        while True:
            time.sleep(self.leases.expire())

    def serve(self, listener: socket.socket) -> None:
        """One connection at a time. Those that no thread is free for wait in the kernel."""
        while True:
            with (
                contextlib.suppress(OSError),  # the consumer sees it too, and falls back
                Channel(listener.accept()[0], self._side.timeout_s) as channel,
            ):
                match channel.hear(Pull | Renew | Release):
                    case Renew(names):
                        self.leases.renew(names)
                    case Release(names):
                        self.leases.release(names)
                    case pull:
                        self._answer(channel, pull)

    def _answer(self, channel: Channel, pull: Pull) -> None:
        lease, side = self.leases.take(pull.lease), self._side
        if lease is None:
            return channel.say(Refusal("lease"))
        try:
            units = range(pull.first, pull.stop)
            if reason := self._mismatch(pull, lease):
                channel.say(Refusal(reason))
            elif pull.direct and side.direct:
                channel.say(Grant(side.direct.expose(lease.blocks)))
                channel.hear(Release)
                channel.say(Grant())  # so the blocks were held for all of the reading
            else:
                channel.say(Grant())
                side.cache.send(channel, lease.blocks, units)
        finally:
            self._end(lease, False)
        return None

    def _mismatch(self, pull: Pull, lease: Lease) -> Reason | None:
        cache = self._side.cache
        held = len(lease.blocks) * cache.share.geometry.block_units
        if pull.model != self._side.model:
            return "model"
        if pull.layout != cache.layout:
            return "layout"
        return "prompt" if pull.prompt != lease.prompt or pull.stop > held else None


class Consumer:
    def __init__(self, side: Side) -> None:
        self._side = side
        self._silent = ("", 0), 0.0  # the last peer that timed out, and when

    def pull(
        self, source: Handle, prompt: bytes, blocks: Sequence[int], tokens: range, asked_s: float
    ) -> Pulled:
        """Fill the blocks' slots for `tokens`, which begin at a block's edge."""
        side, address, start_s = self._side, (source.host, source.port), time.monotonic()
        units = range(tokens.start // side.cache.unit, -(-tokens.stop // side.cache.unit))
        try:
            if self._silent[0] == address and asked_s < self._silent[1]:
                raise ConnectionError("timed out")  # while this one waited its turn
            self._fetch(source, prompt, blocks, units)
        except (OSError, UnicodeError) as error:
            if isinstance(error, TimeoutError):
                self._silent = address, time.monotonic()
            return Pulled(source, len(tokens), error=getattr(error, "strerror", "") or str(error))
        size_bytes = len(units) * side.cache.unit_bytes
        return Pulled(source, len(tokens), size_bytes, time.monotonic() - start_s)

    def _fetch(self, source: Handle, prompt: bytes, blocks: Sequence[int], units: range) -> None:
        side, digests = self._side, (self._side.model, self._side.cache.layout, prompt)
        connection = socket.create_connection((source.host, source.port), side.timeout_s)
        with Channel(connection, side.timeout_s) as channel:
            channel.say(Pull(source.lease, *digests, units.start, units.stop, bool(side.direct)))
            answer = channel.hear(Grant | Refusal)
            if isinstance(answer, Refusal):
                raise ConnectionError(REASONS[answer.reason])
            if answer.exposed and side.direct:
                side.direct.read(answer.exposed, blocks, units, side.timeout_s)
                channel.say(Release([]))
                channel.hear(Grant)
            else:
                side.cache.receive(channel, blocks, units)
