"""What a split deployment costs and gives, on one machine.

python benchmarks/split.py rate     how fast a cache moves, beside a bare socket
python benchmarks/split.py first    the first request beside the second, at each log level
python benchmarks/split.py gaps     the gaps between tokens while long prompts arrive
"""

import argparse
import asyncio
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from itertools import pairwise

import aiohttp
import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIM = sys.executable, "-m", "brim"


@contextmanager
def running(*words):
    """Yields the URLs of the command, and of any servers that it starts."""
    command = [*BRIM, words[0], "--port", "0", *map(str, words[1:])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            urls = []
            for line in process.stderr:
                urls += re.findall(r"Serving .* at (\S+)", line)
                if urls and (words[0] == "serve" or "as the router" in line):
                    break
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield urls[::-1]
        finally:
            process.terminate()
            process.wait()


async def stream(session, url, prompt_tokens, max_tokens):
    """When each token came, counted from the request."""
    prompt = random.choices(range(100, 400), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    start = time.perf_counter()
    async with session.post(url + "/v1/completions", json=body) as answer:
        answer.raise_for_status()
        return [time.perf_counter() - start async for line in answer.content if line[6:7] == b"{"]


async def metric(session, urls, name):
    texts = [await (await session.get(url + "/metrics")).text() for url in urls]
    return sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)$", "\n".join(texts), re.M)))


def bare_rate(size_bytes):
    """Between two processes' memory, on the cores that the servers have."""
    cores = sorted(os.sched_getaffinity(0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (child := os.fork()):
            os.sched_setaffinity(0, cores[: max(1, len(cores) // 2)])
            data = np.ones(size_bytes, np.uint8)
            with listener.accept()[0] as connection:
                connection.sendall(data)
            os._exit(0)
        data = np.ones(size_bytes, np.uint8)
        time.sleep(0.2)
        os.sched_setaffinity(0, cores[len(cores) // 2 :])
        start = time.perf_counter()
        with socket.create_connection(listener.getsockname()) as connection:
            assert connection.recv_into(data, 0, socket.MSG_WAITALL) == size_bytes
        seconds = time.perf_counter() - start
    os.sched_setaffinity(0, cores)
    os.waitpid(child, 0)
    return size_bytes / seconds


async def rate(session, model, tokens):
    # Without prefix caching the same blocks are used again, so their pages are not new.
    with running("router", "--serve", model, "--no-enable-prefix-caching") as (router, *servers):
        ours, bare, before = [], [], np.zeros(2)
        for _ in range(12):
            await stream(session, router, tokens, 1)
            names = "nixl_bytes_transferred_sum", "nixl_xfer_time_seconds_sum"
            after = np.array([await metric(session, servers, name) for name in names])
            (size_bytes, seconds), before = after - before, after
            ours.append(size_bytes / seconds)
            bare.append(bare_rate(int(size_bytes)))
    first, ours, bare = ours[0], statistics.median(ours[1:]), statistics.median(bare[1:])
    print(
        f"{size_bytes / 1e6:.0f} MB a pull: {ours / 1e9:.2f} GB/s, a bare socket {bare / 1e9:.2f}, "
        f"{ours / bare:.0%} of it. Into untouched memory {first / 1e9:.2f} GB/s."
    )


async def first(session, model, tokens):
    for level in "debug", "info", "warning", "error", "critical":
        with running("router", "--serve", model, "--log-level", level) as (url, *_):
            times = [(await stream(session, url, tokens, 4))[-1] for _ in range(2)]
        print(f"{level:<9} first {times[0] * 1e3:.0f} ms, second {times[1] * 1e3:.0f} ms")


async def gaps(session, model, tokens):
    for name, words in ("single", ["serve"]), ("split", ["router", "--serve"]):
        with running(*words, model) as (url, *_):
            await stream(session, url, tokens, 2)

            async def later(delay_s, url=url):
                await asyncio.sleep(delay_s)
                return (await stream(session, url, tokens, 1))[0]

            readers = asyncio.gather(*(stream(session, url, 32, 400) for _ in range(4)))
            waits = await asyncio.gather(*(later(1 + 2 * i) for i in range(3)))
            between = [b - a for times in await readers for a, b in pairwise(times)]
        marks = np.percentile(between, [50, 99, 100]) * 1e3
        figures = dict(zip(("median_ms", "p99_ms", "longest_ms"), marks.round(1), strict=True))
        print(name, json.dumps(figures | {"long_prompt_ms": round(statistics.median(waits) * 1e3)}))


async def main():
    tasks = {"rate": (rate, 1024), "first": (first, 128), "gaps": (gaps, 1024)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompt-tokens", type=int)
    options = parser.parse_args()
    task, tokens = tasks[options.task]
    async with aiohttp.ClientSession() as session:
        await task(session, options.model, options.prompt_tokens or tokens)


if __name__ == "__main__":
    asyncio.run(main())
