"""Holds new requests back from the engine, and knows when it has finished the others."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from brim.frontend.client import EngineClient
from brim.frontend.generation import Generation
from brim.frontend.params import Request


class Valve:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._closer = asyncio.Lock()
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()
        self._inside = 0

    async def start(
        self, request: Request, arrival_s: float, charged: Callable[[], None]
    ) -> Generation:
        """`EngineClient.start`, once the valve is open."""
        while not self._open.is_set():
            await self._open.wait()
        self._inside += 1
        self._empty.clear()
        try:
            generation = await self._engine.start(request, arrival_s, charged)
        except BaseException:
            self._leave()
            raise
        generation.held.callback(self._leave)
        return generation

    def _leave(self) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        async with self._closer:
            self._open.clear()
            try:
                yield
            finally:
                self._open.set()

    async def drained(self) -> None:
        await self._empty.wait()
