"""The engine's client on a loop of its own, for callers that block.

The caller's thread may already run a loop, as a notebook's does.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Generic, TypeVar

import uvloop
from tqdm import tqdm

from brim.engine.messages import Command
from brim.errors import EngineError
from brim.frontend.client import EngineClient
from brim.frontend.door import Door
from brim.frontend.generation import Generation
from brim.frontend.params import Request
from brim.startup import Launch

T = TypeVar("T")


@dataclass(frozen=True)
class Errand(Generic[T]):
    request: Request
    result: Callable[[Generation], T]


class Background:
    """It owns the engine, which ends with `close` or when this is dropped."""

    def __init__(self, door: Door, started: Launch) -> None:
        self._engine = EngineClient(door, started.engine)
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=_serve, args=(self._loop, started), daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self._loop, self._engine, thread)
        try:
            self._wait(self._engine.connect())
        except BaseException:
            self.close()
            raise

    def send(self, command: Command) -> None:
        self._loop.call_soon_threadsafe(self._engine.send, command)

    def run(self, jobs: list[Errand[T]], use_tqdm: bool) -> list[T]:
        if not use_tqdm:
            return self._wait(_run_all(self._engine, jobs, lambda: None))
        with tqdm(total=len(jobs), desc="Running", unit="request") as bar:
            return self._wait(_run_all(self._engine, jobs, bar.update))

    def _wait(self, work: Coroutine[None, None, T]) -> T:
        if not self.close.alive:
            work.close()
            raise EngineError("This LLM has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C, so that the engine drops the work


def _serve(loop: asyncio.AbstractEventLoop, started: Launch) -> None:
    try:
        with asyncio.Runner(loop_factory=lambda: loop):  # which cancels what is left at the end
            loop.run_forever()
    finally:
        started.engine.close()


def _stop(loop: asyncio.AbstractEventLoop, engine: EngineClient, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(engine.stop, "This LLM has been closed.")
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join()


def _release(generation: Generation, task: object) -> None:
    generation.held.close()


async def _run_all(
    engine: EngineClient, jobs: list[Errand[T]], advance: Callable[[], object]
) -> list[T]:
    """Submit each job as memory allows, and gather the results in order."""
    results: dict[int, T] = {}

    async def collect(at: int, generation: Generation) -> None:
        await generation.finished()
        results[at] = jobs[at].result(generation)
        advance()

    try:
        async with asyncio.TaskGroup() as tasks:
            for at, job in enumerate(jobs):
                generation = await engine.start(job.request, monotonic())
                # A task that is cancelled before it begins runs no `finally` of its own.
                task = tasks.create_task(collect(at, generation))
                task.add_done_callback(partial(_release, generation))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[at] for at in range(len(jobs))]
