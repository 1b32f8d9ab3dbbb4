"""One HTTP request's reading and writing, each with a bound on memory and a deadline."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

from aiohttp import web

from brim.api import lazy
from brim.api.bodies import PEER_DEADLINE_S, HttpError, read_body
from brim.api.gate import Connection, Gate
from brim.api.routes import Json, Reply
from brim.errors import EngineError, RequestError
from brim.frontend.generation import Choice, Generation

if TYPE_CHECKING:
    from brim.api.split import Ticket

_LOT_BYTES = 8192  # written at a time
_WHOLE_BYTES = 16384  # a shorter answer is sent with its length, in one write
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


@dataclass(frozen=True)
class Raw:
    """An answer that is not JSON."""

    content_type: str
    pieces: Iterable[bytes]
    headers: dict[str, str] = field(default_factory=dict)


def describe(error: Exception) -> tuple[int, Json]:
    """The status and body for an error."""
    status, param = (error.status, error.param) if isinstance(error, RequestError) else (500, None)
    kind = HTTPStatus(status).phrase
    if not isinstance(error, HttpError):
        kind = _ERROR_TYPES.get(status, kind)
    message = str(error)[:2000].encode(errors="replace").decode()
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


def _lot(pieces: Iterator[bytes], enough_bytes: int = _LOT_BYTES) -> bytes:
    """The next few KiB. If it is shorter than `enough_bytes`, there is no more."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= enough_bytes:
            break
    return b"".join(taken)


class Exchange:
    __slots__ = ("_chunked", "_gate", "connection", "headers", "request", "response", "ticket")

    def __init__(self, request: web.BaseRequest, gate: Gate) -> None:
        if request.transport is None:
            raise asyncio.CancelledError
        self.request = request
        self.connection = cast(Connection, request.transport.get_protocol())
        self.connection.idle_since = None
        self.headers: dict[str, str] = {}  # for the response
        self.response: web.StreamResponse | None = None  # once its head has been sent
        self.ticket: Ticket | None = None  # its part in a split deployment
        self._gate = gate
        self._chunked = False

    async def read(self, most_bytes: int, remedy: str = "") -> bytearray:
        self.connection.expected_bytes = self.request.content_length or 2 * most_bytes
        try:
            return await read_body(self.request, most_bytes, remedy)
        finally:
            self.connection.expected_bytes = 0

    def finish(self, response: web.StreamResponse) -> web.StreamResponse:
        response.headers.update(self.headers)
        if self._gate.parked or self.connection.refused or not self.request.content.is_eof():
            response.force_close()
        return response

    def small_json(self, body: bytes, status: int = 200) -> web.StreamResponse:
        return self.finish(web.Response(body=body, status=status, content_type="application/json"))

    async def json(self, value: Any) -> web.StreamResponse:
        """`value` may hold `lazy` ones, or be `Raw`."""
        if isinstance(value, Raw):
            self.headers |= value.headers
            content_type, pieces = value.content_type, iter(value.pieces)
        else:
            content_type, pieces = "application/json", lazy.pieces(value)
            if len(start := _lot(pieces, _WHOLE_BYTES)) < _WHOLE_BYTES:
                return self.small_json(start)
            pieces = chain(iter([start]), pieces)  # `iter`, so that it is dropped once written
            del start
        response = await self.begin(content_type)
        await self._end(iter(()) if self.request.method == "HEAD" else pieces)
        return response

    async def stream(self, reply: Reply, generation: Generation) -> web.StreamResponse:
        """Events are written as their tokens come. This task wakes only if a write must wait."""
        protocol, unsent = self.request.protocol, iter(list[bytes]())

        def relay(changed: Iterable[Choice]) -> bool:
            nonlocal unsent
            unsent = reply.events(changed)
            self._write(lot := _lot(unsent))
            return len(lot) < _LOT_BYTES and not protocol.writing_paused

        self.headers["Cache-Control"] = "no-cache"
        response = await self.begin("text/event-stream; charset=utf-8")
        try:
            while True:
                await generation.follow(relay)
                await self.send(unsent)
                if not generation.unfinished:
                    break
            await generation.finished()
            last = reply.events(generation.take_changes()), reply.last_events(generation)
            await self._end(chain(*last))
        except (EngineError, RequestError) as error:
            await self._end(chain(unsent, reply.error_events(describe(error)[1])))
        return response

    async def begin(self, content_type: str) -> web.StreamResponse:
        self.response = self.finish(web.StreamResponse(headers={"Content-Type": content_type}))
        await self.response.prepare(self.request)
        self._chunked = "Transfer-Encoding" in self.response.headers  # HTTP/1.0 has no chunks
        return self.response

    async def send(self, pieces: Iterable[bytes]) -> None:
        self._write(await self._all_but_the_last_lot(iter(pieces)))
        await self._taken()

    async def _end(self, pieces: Iterator[bytes]) -> None:
        """The last lot and the answer's end go in one write."""
        assert self.response is not None
        await self._in_time(self.response.write_eof(await self._all_but_the_last_lot(pieces)))

    async def _all_but_the_last_lot(self, pieces: Iterator[bytes]) -> bytes:
        """Each lot is made only when the client has taken the one before."""
        await self._taken()
        while len(lot := _lot(pieces)) >= _LOT_BYTES:
            self._write(lot)
            del lot
            await asyncio.sleep(0)
            await self._taken()
        return lot

    def _write(self, lot: bytes) -> None:
        """aiohttp's own writer would need a task to call it."""
        transport = self.connection.transport
        if transport.is_closing():
            raise ConnectionResetError
        if lot:
            transport.write(b"%x\r\n%b\r\n" % (len(lot), lot) if self._chunked else lot)

    async def _taken(self) -> None:
        if self.request.protocol.writing_paused:
            await self._in_time(self.request.writer.drain())

    async def _in_time(self, writing: Awaitable[None]) -> None:
        # Losing the connection cancels this handler, and so aborts its request.
        deadline = self._gate.loop.call_later(PEER_DEADLINE_S, self.connection.transport.abort)
        try:
            await writing
        finally:
            deadline.cancel()
