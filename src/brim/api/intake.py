"""From a request's body to its place in the engine, through the pools that bound its memory."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from aiohttp import web

from brim.api.bodies import HttpError, decoded, naming_the_field, too_large
from brim.api.exchange import Exchange
from brim.api.forms import form_fields
from brim.api.gate import SMALL_READ_BYTES
from brim.api.routes import Headers, Post, Reply, Site
from brim.frontend.generation import Generation
from brim.frontend.params import Request
from brim.frontend.pool import Charge, Pool
from brim.memory.admission import parsing_bytes, without_files
from brim.memory.process import return_large_blocks

_INLINE_BODY_BYTES = 8192  # about 2 ms of tokenizing; longer bodies go to a thread
_UPLOAD_BYTES = 64 << 10
_REMEDY = " Send less at once, or raise --memory-budget."
# Trying a new grammar may block for a third of a second, however short the body.
_GRAMMAR = re.compile(
    rb'schema"|"guided_|"structur|"strict"|"tool_choice"|"format"|(?<!encoding)_format"'
)

Start = Callable[[Request, float, Callable[[], None]], Awaitable[Generation]]


class Intake:
    """`start` is `EngineClient.start`, or something that calls it."""

    def __init__(self, site: Site, start: Start) -> None:
        self._site = site
        self._shares = site.door.shares
        self._start = start
        self.bodies = Pool(self._shares.bodies)
        self._uploads = Pool(self._shares.uploads)
        # Whoever holds this may hold a tokenized request that has no memory yet.
        self._turn = Pool(1)
        self._thread = ThreadPoolExecutor(1, "brim-door")
        if self._shares.files:
            return_large_blocks()

    async def convert(self, exchange: Exchange, route: Post) -> web.StreamResponse:
        """A route that needs no engine. Its answer is at most a token id for each byte of text."""
        length = self._body_bytes(exchange, route)
        with await self._charge(length, length + 4 * min(length, self._shares.max_text_bytes)):
            body = await exchange.read(self._shares.max_body_bytes, _REMEDY)
            answer = await self._parse(route, body, exchange.request.headers)
            return await exchange.json(await answer if inspect.isawaitable(answer) else answer)

    async def admit(
        self, exchange: Exchange, route: Post, arrival_s: float
    ) -> tuple[Reply, Generation]:
        """The body's charge also covers the files that it brought, until they are decoded."""
        length = self._body_bytes(exchange, route)
        with await self._charge(length, length * 9 // 8) as charge:
            body = await exchange.read(self._shares.max_body_bytes, _REMEDY)
            charge.lower_to(len(body) * 9 // 8)  # a bytearray has room to grow
            if exchange.ticket:
                exchange.ticket.read_body(body)
            with await self._turn.charge(1) as turn:
                reply: Reply = await self._parse(route, body, exchange.request.headers)
                if exchange.ticket:
                    reply.request = exchange.ticket.apply(reply.request)
                generation = await self._start(reply.request, arrival_s, turn.release)
        reply.request = generation.request
        return reply, generation

    async def _charge(self, length: int, count: int) -> Charge:
        """Photographs wait in a line of their own, so that text does not wait behind them."""
        pool = self.bodies
        if length > _UPLOAD_BYTES and min(count, pool.size_bytes) <= self._uploads.size_bytes:
            pool = self._uploads
        # Only `convert` can ask for more, and its body is gone before its ids are made.
        return await pool.charge(min(count, pool.size_bytes))

    def _body_bytes(self, exchange: Exchange, route: Post) -> int:
        """The most that the body can add to what its connection has been charged."""
        request, most = exchange.request, self._shares.max_body_bytes
        kind = "multipart/form-data" if route.form else "application/json"
        if request.content_type != kind:
            raise HttpError(f"The Content-Type must be {kind}.")
        length = most if request.content_length is None else request.content_length
        if length > most:
            raise too_large(most, _REMEDY)
        return 0 if length <= SMALL_READ_BYTES or request.content.is_eof() else length

    async def _parse(self, route: Post, body: bytearray, headers: Headers) -> Any:
        if len(body) <= _INLINE_BODY_BYTES and not _GRAMMAR.search(body):
            return self._call(route, body, headers)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._call, route, body, headers)

    def _call(self, route: Post, body: bytearray, headers: Headers) -> Any:
        if len(body) > _INLINE_BODY_BYTES and not route.form:
            needed = parsing_bytes(without_files(body) if self._shares.files else body)
            if needed > (most := self._shares.parsing):
                why = f"This body could take {needed:,} bytes to parse, and the limit is {most:,}."
                raise HttpError(why + _REMEDY, status=413)
        try:
            if route.form:
                with naming_the_field():
                    given = form_fields(body, headers["Content-Type"])
                    fields: Any = msgspec.convert(given, route.body, strict=False)
            else:
                fields = decoded(body, route.body)
        finally:
            body.clear()
        return route.handle(self._site, fields, headers)
