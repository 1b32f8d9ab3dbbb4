"""Both ends of a pull. They run on threads of their own, and never touch the engine's state."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from brim.cluster.wire import listen
from brim.engine.messages import Handle, Pulled, Transfer
from brim.engine.store import Loan
from brim.errors import SetupError
from brim.transfer.cache import Cache, Stretch
from brim.transfer.leases import Lease, Leases
from brim.transfer.networks import peers_among
from brim.transfer.wire import (
    REASONS,
    Channel,
    Done,
    Grant,
    Pull,
    Reason,
    Refusal,
    Release,
    Renew,
    Unfinished,
    Units,
)

if TYPE_CHECKING:
    from brim.transfer.direct import Direct


@dataclass(frozen=True)
class Side:
    """What either end has."""

    cache: Cache
    model: bytes  # its digest
    timeout_s: float
    direct: "Direct | None" = None


def listen_for_pulls(transfer: Transfer) -> socket.socket:
    host, port = transfer.host or "", transfer.port
    try:
        return listen(host, port)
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
            stretches = side.cache.stretches(lease.loan, pull.units)
            if reason := self._mismatch(pull, lease, stretches):
                return channel.say(Refusal(reason))
            if pull.direct and side.direct:
                channel.say(Grant(side.direct.expose(stretches)))
                channel.hear(Release)
            else:
                channel.say(Grant())
                side.cache.send(channel, stretches)
            channel.say(Done())
        finally:
            self._end(lease, False)
        return None

    def _mismatch(self, pull: Pull, lease: Lease, stretches: Sequence[Stretch]) -> Reason | None:
        if pull.model != self._side.model:
            return "model"
        if pull.layout != self._side.cache.layout:
            return "layout"
        held = all(stretch.is_held for stretch in stretches)
        return None if held and pull.prompt == lease.prompt else "prompt"


@dataclass(frozen=True)
class Order:
    """Fill a loan, with what it lacks of so many of a prompt's tokens."""

    source: Handle
    prompt: bytes  # its digest
    loan: Loan
    tokens: int
    units: Units
    placed_s: float = field(default_factory=time.monotonic)


class Consumer:
    def __init__(self, side: Side, networks: Sequence[str]) -> None:
        self._side, self._networks = side, networks
        self._silent = ("", 0), 0.0  # the last peer that timed out, and when

    def pull(self, order: Order) -> tuple[Pulled, Unfinished | None]:
        source, start_s = order.source, time.monotonic()
        address = source.host, source.port
        try:
            if self._silent[0] == address and order.placed_s < self._silent[1]:
                raise ConnectionError("timed out")  # while this one waited its turn
            with Channel(self._connect(*address), self._side.timeout_s) as channel:
                size_bytes = self._fetch(channel, order)
        except (OSError, UnicodeError) as error:
            if isinstance(error, TimeoutError):
                self._silent = address, time.monotonic()
            failed = Pulled(
                source, order.tokens, error=getattr(error, "strerror", "") or str(error)
            )
            return failed, error if isinstance(error, Unfinished) else None
        return Pulled(source, order.tokens, size_bytes, time.monotonic() - start_s), None

    def _connect(self, host: str, port: int) -> socket.socket:
        *others, last = peers_among(socket.getaddrinfo(host, port), self._networks)
        for address in others:
            with contextlib.suppress(OSError):
                return socket.create_connection((address, port), self._side.timeout_s)
        return socket.create_connection((last, port), self._side.timeout_s)

    def _fetch(self, channel: Channel, order: Order) -> int:
        side, cache = self._side, self._side.cache
        stretches = cache.stretches(order.loan, order.units)
        digests = side.model, cache.layout, order.prompt
        channel.say(Pull(order.source.lease, *digests, order.units, bool(side.direct)))
        answer = channel.hear(Grant | Refusal)
        if isinstance(answer, Refusal):
            raise ConnectionError(REASONS[answer.reason])
        if answer.exposed and side.direct:
            side.direct.read(answer.exposed, stretches, side.timeout_s)
            channel.say(Release([]))
        else:
            cache.receive(channel, stretches)
        channel.hear(Done)
        return sum(stretch.size_bytes for stretch in stretches)
