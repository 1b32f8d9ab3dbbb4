"""A long mixed load with disconnects: memory must stay flat and in budget, and blocks be freed.

python benchmarks/soak.py [--minutes 10] [MODEL] [flags for brim serve]
"""

import argparse
import asyncio
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter

import aiohttp

from brim.memory.machine import tree_bytes
from brim.memory.plan import MIB

DEFAULT_SERVER = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    *("--device", "cpu", "--memory-budget", "640MiB", "--max-model-len", "2048"),
]
WORDS = ["the", "a", "river", "engine", "measured", "slowly", "seven", "猫", "naïve", "😊"]
MIX = {"chat": 6, "short": 6, "schema": 2, "messages": 1, "responses": 1}
MIX |= {"long": 1, "many": 1, "scored": 1, "bad": 1}
GAUGES = "vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting"
FAULT = re.compile(rb'"error": ?\{|event: error')
MOST_GROWTH = 0.01  # of the budget, from the run's third quarter to its last


def make_request(rng: random.Random) -> tuple[str, dict, int]:
    """A route, a body and the status that it should get."""

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, words)))

    body = {"max_tokens": rng.randint(1, 48), "stream": rng.random() < 0.5}
    match rng.choices(list(MIX), list(MIX.values()))[0]:
        case "chat":
            system = {"role": "system", "content": f"Persona {rng.randrange(4)}. " * 30}
            messages = [system, {"role": "user", "content": text(30)}]
            return "chat/completions", body | {"messages": messages, "top_p": 0.9}, 200
        case "schema":
            schema = {"type": "object", "required": [text(3)]}
            body |= {"prompt": text(30), "structured_outputs": {"json": schema}}
        case "messages":
            return "messages", body | {"messages": [{"role": "user", "content": text(30)}]}, 200
        case "responses":
            asked = {"input": text(30), "max_output_tokens": body.pop("max_tokens")}
            return "responses", body | asked, 200
        case "short":
            body |= {"prompt": text(30), "stop": [text(2)], "repetition_penalty": 1.1}
        case "long":
            body |= {"prompt": text(700)}
        case "many":
            body |= {"prompt": text(30), "n": rng.randint(2, 12), "logprobs": 5}
        case "scored":
            body |= {"prompt": text(200), "echo": True, "logprobs": 20, "stream": False}
        case _:
            words, status = rng.choice([(20_000, 400), (400_000, 413)])  # a context; a body
            return "completions", body | {"prompt": "word " * words}, status
    return "completions", body, 200


async def client(session: aiohttp.ClientSession, seed: int, end: float, seen: Counter) -> None:
    rng = random.Random(seed)
    while time.monotonic() < end:
        route, body, status = make_request(rng)
        patience_s = rng.uniform(0, 3) if rng.random() < 0.3 else None
        try:
            async with asyncio.timeout(patience_s), session.post(f"/v1/{route}", json=body) as got:
                answer = await got.read()
        except TimeoutError:
            seen["failed" if patience_s is None else "disconnected"] += 1
        except aiohttp.ClientError as error:
            print(route, repr(error), flush=True)
            seen["failed"] += 1
        else:
            right = got.status == status and (status != 200 or not FAULT.search(answer))
            if not right:
                print(route, got.status, answer[-300:], flush=True)
            seen["failed" if not right else "answered" if status == 200 else "refused"] += 1


async def held(session: aiohttp.ClientSession) -> list[float]:
    async with session.get("/metrics") as got:
        lines = (await got.text()).splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(GAUGES)]


async def soak(server: subprocess.Popen, port: int, minutes: float, clients: int) -> bool:
    samples = []

    async def watch() -> None:
        while True:
            samples.append(tree_bytes(server.pid))
            await asyncio.sleep(0.25)

    watching = asyncio.create_task(watch())
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        while True:
            try:
                async with session.get("/memory") as got:
                    budget = (await got.json())["budget_bytes"]
                break
            except aiohttp.ClientConnectionError:
                if server.poll() is not None:
                    return False
                await asyncio.sleep(0.1)
        first, seen, end = len(samples), Counter(), time.monotonic() + 60 * minutes
        await asyncio.gather(*(client(session, seed, end, seen) for seed in range(clients)))
        await asyncio.sleep(2)
        left = await held(session)
    watching.cancel()

    loaded = samples[first:]
    quarters = [
        statistics.median(loaded[len(loaded) * i // 4 : len(loaded) * (i + 1) // 4])
        for i in range(4)
    ]
    by_quarter = ", ".join(f"{size / MIB:.1f}" for size in quarters)
    checks = {
        f"requests: {dict(seen)}": seen["answered"] and not seen["failed"],
        f"peak {max(samples) / MIB:.1f} MiB of {budget / MIB:.1f}": max(samples) <= budget,
        f"MiB by quarter: {by_quarter}": quarters[3] - quarters[2] <= MOST_GROWTH * budget,
        f"blocks and requests still held: {left}": left and not any(left),
    }
    for finding, passed in checks.items():
        print("ok    " if passed else "FAILED", finding)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=32)
    given, flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "brim", "serve", *(flags or DEFAULT_SERVER), f"--port={port}"]
    with subprocess.Popen(command) as server:
        try:
            return 0 if asyncio.run(soak(server, port, given.minutes, given.clients)) else 1
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
