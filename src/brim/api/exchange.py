"""One HTTP request's reading and writing, each with a bound on memory and a deadline."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, cast

from aiohttp import web

from brim.api import lazy
from brim.api.gate import Connection, Gate
from brim.api.routes import Json
from brim.errors import RequestError

if TYPE_CHECKING:
    from brim.api.split import Ticket

PEER_DEADLINE_S = 60  # to send a whole body, or to take the next piece of an answer
_PIECE_BYTES = 8192
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class HttpError(RequestError):
    """Refused before a route saw it. vLLM names these errors by their status's phrase."""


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


class Exchange:
    __slots__ = ("_gate", "connection", "headers", "request", "response", "ticket")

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

    async def read(self, most_bytes: int) -> bytearray | None:
        """The body, or None if it is longer than `most_bytes`."""
        request, body = self.request, bytearray()
        if request.content.is_eof():
            body += request.content.read_nowait()
            return body
        if request.headers.get("Expect", "").lower() == "100-continue":
            self.connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.connection.expected_bytes = request.content_length or 2 * most_bytes
        try:
            async with asyncio.timeout(PEER_DEADLINE_S):
                while piece := await request.content.readany():
                    body += piece
                    if len(body) > most_bytes:
                        return None
        except TimeoutError:
            raise HttpError(f"The body took over {PEER_DEADLINE_S} s to come.", None, 408) from None
        except web.RequestPayloadError as error:
            raise HttpError(f"The body could not be read: {error}") from None
        finally:
            self.connection.expected_bytes = 0
        return body

    def finish(self, response: web.StreamResponse) -> web.StreamResponse:
        response.headers.update(self.headers)
        if self._gate.parked or self.connection.refused or not self.request.content.is_eof():
            response.force_close()
        return response

    def small_json(self, body: bytes | bytearray, status: int = 200) -> web.StreamResponse:
        return self.finish(web.Response(body=body, status=status, content_type="application/json"))

    async def json(self, value: Any) -> web.StreamResponse:
        """`value` may hold `lazy` ones, or be `Raw`."""
        if isinstance(value, Raw):
            self.headers |= value.headers
            response = await self.begin(value.content_type)
            await self.send(value.pieces)
            return response
        pieces = lazy.pieces(value)
        start = bytearray()
        for piece in pieces:
            start += piece
            if len(start) >= _PIECE_BYTES:
                break
        else:
            return self.small_json(start)
        response = await self.begin("application/json")
        await self.send([start])
        del start
        await self.send(pieces)
        return response

    async def begin(self, content_type: str) -> web.StreamResponse:
        self.response = self.finish(web.StreamResponse(headers={"Content-Type": content_type}))
        await self.response.prepare(self.request)
        return self.response

    async def send(self, pieces: Iterable[bytes | bytearray]) -> None:
        """Write in lots of a few KiB, making the next only when the client has taken the last."""
        write, protocol = self.request.writer.write, self.request.protocol
        lot = bytearray()
        for piece in pieces:
            lot += piece
            if len(lot) >= _PIECE_BYTES:
                await write(lot, drain=False)  # type: ignore[call-arg]
                lot = bytearray()
                await (self._drain() if protocol.writing_paused else asyncio.sleep(0))
        if lot:
            await write(lot, drain=False)  # type: ignore[call-arg]
            if protocol.writing_paused:
                await self._drain()

    async def _drain(self) -> None:
        # Losing the connection cancels this handler, and so aborts its request.
        deadline = self._gate.loop.call_later(PEER_DEADLINE_S, self.connection.transport.abort)
        try:
            await self.request.writer.drain()
        finally:
            deadline.cancel()
