"""Ways of waiting that asyncio lacks."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")


class Headcount:
    """How many are inside a `with` block."""

    def __init__(self) -> None:
        self.count = 0
        self.nobody = asyncio.Event()
        self.nobody.set()

    def __enter__(self) -> None:
        self.count += 1
        self.nobody.clear()

    def __exit__(self, *exception: object) -> None:
        self.count -= 1
        if not self.count:
            self.nobody.set()


async def first(*waits: Awaitable[object], timeout_s: float | None = None) -> None:
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()


async def in_thread(threads: Executor, work: Callable[[], T]) -> T:
    """A thread cannot be stopped, so a task that is cancelled keeps its charges until it ends."""
    started = threads.submit(work)
    result = asyncio.wrap_future(started)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        started.cancel()
        await asyncio.gather(result, return_exceptions=True)
        raise
    finally:
        del started, result  # or an error's traceback would keep all that `work` held
