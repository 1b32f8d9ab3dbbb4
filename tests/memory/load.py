"""Loads for real servers, and a watch on the memory that they take."""

import asyncio
import json
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import aiohttp
import psutil

from brim.memory.process import allow_open_files, tree_bytes
from tests.servers import server


@contextmanager
def peaks(measure=tree_bytes):
    """The largest size of each process tree that starts inside the block, by its first pid.

    PSS, the default, falls while other tests map the same libraries, so it suits only ceilings.
    """
    me, most, done = psutil.Process(), Counter(), threading.Event()
    others = set(me.children())

    def sample():
        while not done.wait(0.02):
            for child in set(me.children()) - others:
                with suppress(psutil.Error):
                    if child.cmdline() != me.cmdline():  # Until its exec it has our memory.
                        most[child.pid] = max(most[child.pid], measure(child.pid))

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield most
        finally:
            done.set()
        sampling.result()


def undivided_bytes(pid):
    """A server's PSS if no other process, such as this one, had the same libraries mapped."""
    anonymous, files, top = 0, Counter(), psutil.Process(pid)
    for mapped in (each for it in (top, *top.children(True)) for each in it.memory_maps()):
        anonymous += mapped.anonymous
        files[mapped.path] = max(files[mapped.path], mapped.rss - mapped.anonymous)
    return anonymous + files.total()


@contextmanager
def together(model, *flag_lists):
    """Servers that start at the same moment."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(flag_lists)) as pool:
            starts = [pool.submit(stack.enter_context, server(model, *f)) for f in flag_lists]
        yield [start.result() for start in starts]


def foretold(model, *flags):
    command = [sys.executable, "-m", "brim", "plan", model, "--json", *map(str, flags)]
    return json.loads(subprocess.check_output(command))


def prompt(seed, tokens, vocabulary=500):
    return random.Random(seed).choices(range(3, vocabulary), k=tokens)


def complete_all(running, bodies):
    """Sends every body at once, each on its own connection, with no retry. All must succeed."""
    allow_open_files(len(bodies) + 512)

    async def complete(session, body):
        async with session.post("/v1/completions", json={"ignore_eos": True} | body) as answer:
            assert answer.status == 200, await answer.text()
            return await answer.json()

    async def all_at_once():
        unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(running.url, **unlimited) as session:
            return await asyncio.gather(*(complete(session, body) for body in bodies))

    return asyncio.run(all_at_once())
