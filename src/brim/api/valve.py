"""Holds new requests back from the engine, and knows when it has finished the others."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager

from brim.frontend.client import EngineClient
from brim.frontend.generation import Generation
from brim.frontend.params import Request
from brim.frontend.tasks import Headcount


class Valve:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._closer = asyncio.Lock()
        self._open, self._inside = asyncio.Event(), Headcount()
        self._open.set()

    async def start(
        self, request: Request, arrival_s: float, charged: Callable[[], None]
    ) -> Generation:
        """`EngineClient.start`, once the valve is open."""
        while not self._open.is_set():
            await self._open.wait()
        with ExitStack() as held:
            held.enter_context(self._inside)
            generation = await self._engine.start(request, arrival_s, charged)
            generation.held.push(held.pop_all())
        return generation

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        async with self._closer:
            self._open.clear()
            try:
                yield
            finally:
                self._open.set()

    async def drained(self) -> None:
        await self._inside.nobody.wait()
