"""Both ends of a pull. They run on threads of their own, and never touch the engine's state."""

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from brim.engine.messages import Handle, Pulled, Transfer
from brim.engine.store import Loan
from brim.errors import SetupError
from brim.ops.buffers import ceil_div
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
                return channel.say(Refusal(reason))
            if pull.direct and side.direct:
                channel.say(Grant(side.direct.expose(lease.loan.blocks)))
                channel.hear(Release)
                channel.say(Grant())  # so the blocks were held for all of the reading
            else:
                channel.say(Grant())
                side.cache.send(channel, lease.loan.blocks, units)
            for ranges in side.cache.share.state(lease.loan.state):
                side.cache.share.send(channel, ranges)
        finally:
            self._end(lease, False)
        return None

    def _mismatch(self, pull: Pull, lease: Lease) -> Reason | None:
        cache = self._side.cache
        held = len(lease.loan.blocks) * cache.share.geometry.block_units
        if pull.model != self._side.model:
            return "model"
        if pull.layout != cache.layout:
            return "layout"
        return "prompt" if pull.prompt != lease.prompt or pull.stop > held else None


@dataclass(frozen=True)
class Order:
    """Fill a loan for `tokens`, which begin at a block's edge."""

    source: Handle
    prompt: bytes  # its digest
    loan: Loan
    tokens: range
    placed_s: float = field(default_factory=time.monotonic)


class Consumer:
    def __init__(self, side: Side) -> None:
        self._side = side
        self._silent = ("", 0), 0.0  # the last peer that timed out, and when

    def pull(self, order: Order) -> Pulled:
        source, tokens, start_s = order.source, len(order.tokens), time.monotonic()
        address = source.host, source.port
        if self._silent[0] == address and order.placed_s < self._silent[1]:
            return Pulled(source, tokens, error="timed out")  # while this one waited its turn
        try:
            connection = socket.create_connection(address, self._side.timeout_s)
            with Channel(connection, self._side.timeout_s) as channel:
                size_bytes = self._fetch(channel, order)
        except (OSError, UnicodeError) as error:
            if isinstance(error, TimeoutError):
                self._silent = address, time.monotonic()
            return Pulled(source, tokens, error=getattr(error, "strerror", "") or str(error))
        return Pulled(source, tokens, size_bytes, time.monotonic() - start_s)

    def _fetch(self, channel: Channel, order: Order) -> int:
        side, cache = self._side, self._side.cache
        units = range(order.tokens.start // cache.unit, ceil_div(order.tokens.stop, cache.unit))
        digests = side.model, cache.layout, order.prompt
        channel.say(Pull(order.source.lease, *digests, units.start, units.stop, bool(side.direct)))
        answer = channel.hear(Grant | Refusal)
        if isinstance(answer, Refusal):
            raise ConnectionError(REASONS[answer.reason])
        if answer.exposed and side.direct:
            side.direct.read(answer.exposed, order.loan.blocks, units, side.timeout_s)
            channel.say(Release([]))
            channel.hear(Grant)
        else:
            cache.receive(channel, order.loan.blocks, units)
        state = cache.share.state(order.loan.state)
        for ranges in state:
            cache.share.receive(channel, ranges)
        return len(units) * cache.unit_bytes + sum(size for ((_, size),) in state)
