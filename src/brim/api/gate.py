"""Accepts connections, and bounds what they hold before a handler has charged for it.

Only so many connections get an HTTP handler. The next few thousand are parked: accepted but not
read, so that their requests wait in the kernel. Those after that are told to come back later.
"""

import asyncio
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from brim.frontend.pool import Pool
from brim.memory.admission import CONNECTION_BYTES, KIB, PARKED_BYTES, TLS_BYTES
from brim.memory.process import allow_open_files

MAX_HEAD_BYTES = 32 * KIB
SMALL_READ_BYTES = 2 * KIB  # uvloop's own reads are of 256 KiB, whoever is waiting for them
_PREPAID_BYTES = 3 * SMALL_READ_BYTES
_IDLE_S = 2.0  # how long an idle connection keeps its place while others are parked
_FIRST_REQUEST_S = 8.0  # more for a new one, whose client may be opening thousands
_OTHER_FILES = 128
_URGENT = b"GET ", b"POST /ping", b"POST /resume", b"POST /is_sca"


class Connection(asyncio.BufferedProtocol):
    """Stands between a socket and aiohttp, and reads no more than has been paid for."""

    __slots__ = (
        "_extra_bytes",
        "_gate",
        "_handler",
        "_unpaid_bytes",
        "expected_bytes",
        "idle_since",
        "refused",
        "transport",
    )

    def __init__(self, gate: "Gate", refused: bool) -> None:
        self._gate = gate
        self.refused = refused  # it came past the limit, and is here to be told so
        self.idle_since: float | None = None
        self.expected_bytes = 0  # of a body that has its memory
        self._unpaid_bytes: int | None = 0  # None while a refused body is being thrown away
        self._extra_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._handler = self._gate.new_handler()
        self._handler.connection_made(transport)
        # One piece of an answer at a time. Under TLS this may pause the handler at once.
        self.transport.set_write_buffer_limits(high=1, low=0)
        self.idle_since = self._gate.loop.time() + _FIRST_REQUEST_S

    def rest(self, discard: bool = False) -> None:
        """A request is over. With `discard`, its body was not wanted, and no request follows."""
        self.idle_since = self._gate.loop.time()
        self._gate.heads.give(self._extra_bytes)
        self.expected_bytes = self._extra_bytes = 0
        self._unpaid_bytes = None if discard else 0

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._gate.buffer[: max(self.expected_bytes, SMALL_READ_BYTES)]

    def buffer_updated(self, nbytes: int) -> None:
        if self.expected_bytes > 0:
            self.expected_bytes -= nbytes
        elif self._unpaid_bytes is not None:
            self._unpaid_bytes += nbytes
            if self._unpaid_bytes > MAX_HEAD_BYTES:
                return self._hang_up(b"431 Request Header Fields Too Large")
            # aiohttp keeps a header as bytes and as text, and gathers it in a third copy.
            if (more := 3 * (self._unpaid_bytes - _PREPAID_BYTES) - self._extra_bytes) > 0:
                if not self._gate.heads.try_take(more):
                    return self._hang_up(b"503 Service Unavailable\r\nRetry-After: 1")
                self._extra_bytes += more
        return self._handler.data_received(bytes(self._gate.buffer[:nbytes]))

    def _hang_up(self, status: bytes) -> None:
        if self.idle_since is not None:
            self.transport.write(
                b"HTTP/1.1 %b\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status
            )
        self.transport.close()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.rest()
        self._handler.connection_lost(exc)
        self._gate.closed(self)


class Gate:
    def __init__(self, size_bytes: int, tls: ssl.SSLContext | None) -> None:
        self.loop = asyncio.get_running_loop()
        self.buffer = memoryview(bytearray(64 * KIB))
        self.heads = Pool(size_bytes // 32)  # for request heads of unusual size
        self._tls = tls
        parked = size_bytes // 16 // PARKED_BYTES
        left = size_bytes - self.heads.size_bytes - parked * PARKED_BYTES
        handlers = left // (CONNECTION_BYTES + (TLS_BYTES if tls else 0))
        files = allow_open_files(handlers + parked + _OTHER_FILES) - _OTHER_FILES
        self._most_open = min(handlers, files // 2)
        self.most_parked = min(parked, files - self._most_open)
        self.slots = self._most_open - max(self._most_open // 32, 2)  # the rest: probes, refusals
        self.open: set[Connection] = set()
        self.parked: OrderedDict[socket.socket, None] = OrderedDict()
        self._listeners: Sequence[socket.socket] = ()
        self._accepting = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._sweeper: asyncio.TimerHandle | None = None

    def listen(
        self, listeners: Sequence[socket.socket], new_handler: Callable[[], asyncio.Protocol]
    ) -> None:
        self.new_handler = new_handler
        self._listeners = listeners
        for listener in listeners:
            listener.setblocking(False)
            listener.listen(65535)  # the kernel lowers this to its own limit
        self._set_accepting(True)

    def close(self) -> None:
        self._set_accepting(False)
        while self.parked:
            self._unpark(next(iter(self.parked))).close()
        for listener in self._listeners:
            listener.close()
        self._listeners = ()

    def _set_accepting(self, on: bool) -> None:
        if on != self._accepting:
            self._accepting = on
            for listener in self._listeners:
                if on:
                    self.loop.add_reader(listener.fileno(), self._accept, listener)
                else:
                    self.loop.remove_reader(listener.fileno())

    def _accept(self, listener: socket.socket) -> None:
        while len(self.parked) < self.most_parked or len(self.open) < self._most_open:
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # the machine is out of files or buffers
                self.loop.call_later(1, self._set_accepting, True)
                break
            if len(self.open) < self.slots:
                self._serve(client)
            elif len(self.parked) < self.most_parked:
                self._park(client)
            else:
                self._serve(client, refused=True)
        self._set_accepting(False)

    def _park(self, client: socket.socket) -> None:
        self.parked[client] = None
        self.loop.add_reader(client.fileno(), self._peek, client)
        if self._sweeper is None:
            self._sweep()

    def _unpark(self, client: socket.socket) -> socket.socket:
        del self.parked[client]
        self.loop.remove_reader(client.fileno())
        return client

    def _peek(self, client: socket.socket) -> None:
        """Probes and scrapes do not wait in line, nor does the request that would move it."""
        self.loop.remove_reader(client.fileno())
        with suppress(OSError):
            start = client.recv(12, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            if start.startswith(_URGENT):
                self.parked.move_to_end(client, last=False)
                if len(self.open) < self._most_open:
                    self._serve(self._unpark(client))

    def _sweep(self) -> None:
        self._sweeper = None
        if self.parked:
            then = self.loop.time() - _IDLE_S
            for connection in self.open:
                if connection.idle_since is not None and connection.idle_since < then:
                    connection.transport.abort()
            self._sweeper = self.loop.call_later(_IDLE_S / 2, self._sweep)

    def _serve(self, client: socket.socket, refused: bool = False) -> None:
        connection = Connection(self, refused)
        self.open.add(connection)
        task = self.loop.create_task(self._connect(connection, client))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self, connection: Connection, client: socket.socket) -> None:
        try:
            await self.loop.connect_accepted_socket(
                lambda: connection,
                client,
                ssl=self._tls,
                ssl_handshake_timeout=10 if self._tls else None,
            )
        except OSError:
            client.close()
            self.closed(connection)

    def closed(self, connection: Connection) -> None:
        self.open.discard(connection)
        while self.parked and len(self.open) < self.slots:
            self._serve(self._unpark(next(iter(self.parked))))
        self._set_accepting(True)
