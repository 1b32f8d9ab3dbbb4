"""What servers say to each other: small MessagePack messages, and the cache's raw bytes.

A connection carries one message. To a `Pull` the answer is a `Refusal`, or a `Grant`, the bytes
and `Done`. Nothing that a peer sends is free text, so none of it can reach a log.
"""

import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from brim.engine.framing import HEADER_BYTES, MALFORMED, frame

MAX_MESSAGE_BYTES = 1 << 20
_MAX_VIEWS = 1024  # in one system call
Count = Annotated[int, Meta(ge=0, lt=2**31)]  # so that an address made of these fits in 63 bits
Offset = Annotated[int, Meta(ge=0, lt=2**60)]
Reason = Literal["lease", "model", "layout", "prompt"]
REASONS: dict[Reason, str] = {
    "lease": "it has no such lease, or the lease has ended",
    "model": "it serves another model",
    "layout": "its cache has another layout (device, --dtype, --kv-cache-dtype or mtp drafts)",
    "prompt": "its lease is for another prompt",
}


class Units(Struct, frozen=True):
    """Which of a prompt's units of tokens a consumer lacks."""

    first: Count
    first_seen: Count  # in windowed layers, the first that the prompt's last token can see
    stop: Count


class Pull(Struct, frozen=True, tag=True):
    """Ask for a prompt's cache. Whatever the answer, the lease ends."""

    lease: str
    model: bytes  # three digests, each of which must equal the producer's
    layout: bytes
    prompt: bytes
    units: Units
    direct: bool = False  # whether the consumer could read them with NIXL


class Placed(Struct, frozen=True):
    """Where one stretch of a pull lies in the producer's memory."""

    block_bytes: Count
    block_units: Annotated[int, Meta(ge=1, lt=2**31)]
    offsets: list[Offset]
    blocks: list[Count]
    first: Count


class Exposed(Struct, frozen=True):
    """Where NIXL finds a lease. The reader then sends a `Release`, and is told `Done`."""

    agent: bytes
    address: Offset
    stretches: list[Placed]


class Grant(Struct, frozen=True, tag=True):
    exposed: Exposed | None = None


class Done(Struct, frozen=True, tag=True):
    """The blocks were held all along, and the two sides agree on where their bytes end."""


class Refusal(Struct, frozen=True, tag=True):
    reason: Reason


class Renew(Struct, frozen=True, tag=True):
    leases: list[str]


class Release(Struct, frozen=True, tag=True):
    leases: list[str]


class Unfinished(TimeoutError):
    """A read that cannot be cancelled. It may write to its blocks until `has_ended()`."""

    def __init__(self, has_ended: Callable[[], bool]) -> None:
        super().__init__("timed out")
        self.has_ended = has_ended


class Channel:
    """A blocking socket, so that a batch moves in one system call and without the GIL.

    Each message or batch has `timeout_s` to arrive whole. Every failure is an `OSError`.
    """

    def __init__(self, connection: socket.socket, timeout_s: float | None = None) -> None:
        self._socket, self._timeout_s = connection, timeout_s or float("inf")
        connection.setblocking(True)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if timeout_s:
            period = struct.pack("ll", *divmod(int(timeout_s * 1e6) + 1, 10**6))
            for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                connection.setsockopt(socket.SOL_SOCKET, option, period)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def say(self, message: Struct) -> None:
        self.send([memoryview(frame(message))])

    def hear(self, kind: Any) -> Any:
        length = int.from_bytes(self._read(HEADER_BYTES), "little")
        if length > MAX_MESSAGE_BYTES:
            raise ConnectionError("it sent a message that is too long to be brim's")
        try:
            return msgspec.msgpack.decode(self._read(length), type=kind)
        except MALFORMED:
            raise ConnectionError("it sent a message that is not brim's") from None

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self.receive([memoryview(data)] if size else [])
        return data

    def send(self, views: Sequence[memoryview]) -> None:
        self._move(self._socket.sendmsg, list(views))

    def receive(self, views: Sequence[memoryview]) -> None:
        self._move(lambda some: self._socket.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], [*views])

    def _move(self, call: Callable[[list[memoryview]], int], views: list[memoryview]) -> None:
        deadline_s, at = time.monotonic() + self._timeout_s, 0
        while at < len(views):
            try:
                moved = call(views[at : at + _MAX_VIEWS])
            except BlockingIOError:
                raise TimeoutError("timed out") from None
            except (ConnectionResetError, BrokenPipeError):
                moved = 0
            if not moved:
                raise ConnectionError("the connection was cut")
            while at < len(views) and moved >= len(views[at]):
                moved -= len(views[at])
                at += 1
            if at < len(views):
                views[at] = views[at][moved:]
                if time.monotonic() > deadline_s:
                    raise TimeoutError("timed out")
