"""Blocking messages between ranks."""

import os
import select
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import msgspec

from brim.engine.framing import HEADER_BYTES, MALFORMED, frame
from brim.errors import EngineError

_SPIN_S = 0.005  # a sleeper takes tens of microseconds to wake, and a step has dozens of waits


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


_File = TypeVar("_File", bound=_HasDescriptor)


class RankLost(EngineError):
    """Another rank has gone. Its own error, if it had one, is the one to report."""


@dataclass(frozen=True)
class Wire:
    socket: socket.socket
    peer: str

    def fileno(self) -> int:
        return self.socket.fileno()

    def lost(self) -> RankLost:
        return RankLost(f"it lost {self.peer}")

    def write(self, data: bytes | bytearray | memoryview) -> None:
        try:
            self.socket.sendall(data)
        except OSError:
            raise self.lost() from None

    def offer(self, data: bytearray) -> memoryview:
        """Write what can be written at once, and return the rest."""
        try:
            return memoryview(data)[self.socket.send(data, socket.MSG_DONTWAIT) :]
        except OSError:
            return memoryview(data)

    def read(self, count: int) -> bytearray:
        """Spins a little before it sleeps, yielding the core to whatever else can use it."""
        poll, sleep_at = select.poll(), time.monotonic() + _SPIN_S
        poll.register(self.socket, select.POLLIN)
        while not poll.poll(0) and time.monotonic() < sleep_at:
            os.sched_yield()
        data, done = bytearray(count), 0
        while done < count:
            try:
                got = self.socket.recv_into(memoryview(data)[done:])
            except OSError:
                got = 0
            if not got:
                raise self.lost()
            done += got
        return data

    def peek(self, count: int) -> bytes:
        try:
            return self.socket.recv(count, socket.MSG_PEEK | socket.MSG_WAITALL)
        except OSError:
            raise self.lost() from None

    def send(self, message: msgspec.Struct) -> None:
        self.write(frame(message))

    def receive(self, kind: Any, most_bytes: int = 1 << 32) -> Any:
        size = int.from_bytes(self.read(HEADER_BYTES), "little")
        if size > most_bytes:
            raise self.lost()
        try:
            return msgspec.msgpack.decode(self.read(size), type=kind)
        except MALFORMED:
            raise RankLost(f"it could not understand {self.peer}") from None


def readable(files: Sequence[_File], timeout_s: float | None = None) -> list[_File]:
    """Like `select`, which fails on the high descriptors of a server with many clients."""
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    ready = dict(poll.poll(None if timeout_s is None else 1000 * max(timeout_s, 0)))
    return [file for file in files if file.fileno() in ready]


def tuned(connection: socket.socket) -> socket.socket:
    """Blocking. Over TCP, small writes leave at once, and a silent machine is soon given up."""
    connection.settimeout(None)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 4),
            (socket.TCP_KEEPINTVL, 2),
            (socket.TCP_KEEPCNT, 3),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, name, value)
    return connection


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
