"""Mixed traffic on a small budget, with disconnects, slow clients, bad requests and preemption.

python -m benchmarks.soak [--minutes 30] [--clients 24] [MODEL and flags for brim serve]

A second server answers each request alone, with no prefix cache or drafts, and the answers must be
the same to the last bit. Memory must end flat and in budget, and every block free.
"""

import argparse
import asyncio
import json
import math
import random
import socket
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from functools import lru_cache
from typing import Any, NamedTuple

import aiohttp

from brim.memory.admission import MIB
from tests.memory.load import undivided_bytes
from tests.servers import Server, server

SMALL_SERVER = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    *("--device", "cpu", "--max-model-len", "1024", "--num-gpu-blocks-override", "32"),
]
PLAINLY = "--no-enable-prefix-caching", "--speculative-config=None"
WORDS = ["the", "a", "river", "engine", "measured", "slowly", "seven", "猫", "naïve", "😊"]
MIX = {"chat": 6, "short": 6, "schema": 2, "messages": 1, "responses": 1}
MIX |= {"long": 1, "wordy": 2, "many": 1, "scored": 1, "bad": 2}
MANNERS = {"prompt": 6, "slow": 2, "impatient": 1, "leaves": 1}
REPEATS, RECENT = 4, 64  # a request is sent about so often, while it is among the latest
# The fields that must match. Others name an answer, or count how a stream was cut.
COMPARED = {
    *("text", "content", "delta", "finish_reason", "stop_reason", "status", "message", "param"),
    *("tokens", "token", "logprob", "token_logprobs", "top_logprobs", "text_offset"),
    *("prompt_tokens", "completion_tokens", "output_tokens"),
}
DEADLINE_S = 600
PROBE_S = 5  # the supervisor's patience with /health
MOST_GROWTH = 0.005  # of the budget, from the run's third quarter to its last

Answer = tuple[int, dict[tuple[int, str], str]]  # a status, and each choice's compared fields


class Request(NamedTuple):
    route: str
    body: bytes
    status: int = 200


def make_request(number: int) -> Request:
    rng = random.Random(number)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, words)))

    def post(route: str, fields: dict[str, Any], status: int = 200) -> Request:
        return Request(f"/v1/{route}", json.dumps(fields).encode(), status)

    stream, tokens = {"stream": rng.random() < 0.5}, rng.randint(1, 48)
    chat = stream | {"max_tokens": tokens, "messages": [{"role": "user", "content": text(30)}]}
    plain = stream | {"max_tokens": tokens, "prompt": text(30), "seed": number, "logprobs": 1}
    match rng.choices(list(MIX), list(MIX.values()))[0]:
        case "chat":
            chat["messages"].insert(0, {"role": "system", "content": f"Be {number % 4}. " * 20})
            return post("chat/completions", chat | {"seed": number, "top_p": 0.9, "logprobs": True})
        case "messages":
            return post("messages", chat | {"temperature": 0})
        case "responses":
            asked = {"input": text(30), "max_output_tokens": tokens, "temperature": 0}
            return post("responses", stream | asked)
        case "schema":
            plain |= {"structured_outputs": {"json": {"type": "object", "required": [text(3)]}}}
        case "short":
            plain |= {"stop": [text(2)], "repetition_penalty": 1.1}
        case "long":
            plain |= {"prompt": text(450)}
        case "wordy":  # it outgrows the blocks that it started with, and so forces preemption
            plain |= {"n": 4, "max_tokens": 48 + 2 * tokens, "ignore_eos": True}
        case "many":
            plain |= {"n": rng.randint(2, 12), "logprobs": 5}
        case "scored":
            plain |= {"prompt": text(200), "echo": True, "logprobs": 20}
        case "bad":
            return rng.choice(
                [
                    post("completions", plain | {"prompt": "word " * 20_000}, 400),
                    post("completions", plain | {"prompt": "word " * 400_000}, 413),
                    post("completions", plain | {"logit_bias": {"999999": 5}}, 400),
                    post("completions", plain | {"guided_json": {"type": "strnig"}}, 400),
                    post("completions", plain | {"model": "another"}, 404),
                    Request("/v1/chat/completions", json.dumps(chat).encode()[:-9], 400),
                ]
            )
    return post("completions", plain)


def compared_fields(body: bytes) -> dict[tuple[int, str], str]:
    """Each field's values end to end, so that it does not matter where a stream was cut."""
    joined: defaultdict[tuple[int, str], str] = defaultdict(str)

    def gather(value: Any, index: int, name: str) -> None:
        if isinstance(value, list):
            for item in value:
                gather(item, index, name)
        elif isinstance(value, dict) and name != "top_logprobs":
            for key, inner in value.items():
                gather(inner, value.get("index", index), key)
        elif name in COMPARED and value not in (None, ""):
            joined[index, name] += str(value)

    events = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: {")]
    gather([json.loads(event) for event in events or [body]], 0, "")
    return joined


async def trickled(body: bytes) -> AsyncIterator[bytes]:
    for part in range(4):
        yield body[len(body) * part // 4 : len(body) * (part + 1) // 4]
        await asyncio.sleep(0.2)


async def ask(session: aiohttp.ClientSession, request: Request, manner: str) -> Answer | None:
    """None if the client leaves before the end."""
    data = trickled(request.body) if manner == "slow" else request.body
    headers = {"Content-Type": "application/json"}
    async with session.post(request.route, data=data, headers=headers) as answer:
        body, pauses = b"", 20 * (manner == "slow")
        async for piece in answer.content.iter_chunked(1024):
            if manner == "leaves":
                return answer.close()
            if (pauses := pauses - 1) >= 0:
                await asyncio.sleep(0.2)
            body += piece
    return answer.status, compared_fields(body)


def connect(to: Server) -> aiohttp.ClientSession:
    """With small buffers, so that the server notices a slow reader."""

    def small_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        made = socket.socket(*address[:3])
        made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        return made

    connector = aiohttp.TCPConnector(limit=0, socket_factory=small_socket)
    timeout = aiohttp.ClientTimeout(DEADLINE_S)
    return aiohttp.ClientSession(to.url, connector=connector, timeout=timeout, read_bufsize=1024)


class Crowd:
    def __init__(self, busy: aiohttp.ClientSession, quiet: aiohttp.ClientSession) -> None:
        self.outcomes: Counter[str] = Counter()
        self._busy, self._quiet = busy, quiet
        self._one_at_a_time = asyncio.Lock()
        self._alone = lru_cache(4 * RECENT)(lambda it: asyncio.create_task(self._ask_alone(it)))

    async def _ask_alone(self, request: Request) -> Answer | None:
        async with self._one_at_a_time:
            return await ask(self._quiet, request, "prompt")

    async def client(self, rng: random.Random, end_s: float) -> None:
        while time.monotonic() < end_s:
            number = self.outcomes.total() // REPEATS + rng.randrange(RECENT)
            try:
                outcome = await self._visit(make_request(number), rng)
            except (aiohttp.ClientError, TimeoutError, AssertionError) as error:
                print(f"Request {number}: {error!r}"[:2000], flush=True)
                outcome = "failed"
            self.outcomes[outcome] += 1

    async def _visit(self, request: Request, rng: random.Random) -> str:
        [manner] = rng.choices(list(MANNERS), list(MANNERS.values()))
        asking = asyncio.create_task(ask(self._busy, request, manner))
        await asyncio.wait([asking], timeout=rng.uniform(0, 3) if manner == "impatient" else None)
        if asking.cancel() or not asking.result():
            return "disconnected"
        (status, fields), (status_alone, alone) = asking.result(), await self._alone(request)
        assert status == status_alone == request.status, (status, status_alone, fields)
        assert fields and (status != 200 or (0, "message") not in fields), fields
        for key in sorted(fields.keys() | alone.keys()):
            assert fields[key] == alone[key], (key, fields[key], alone[key])
        return "answered" if status == 200 else "refused"


class Sample(NamedTuple):
    size_bytes: int
    heap_bytes: int  # the part that no file backs, which the kernel cannot reclaim to hide a leak
    health_s: float  # infinite unless the answer was 200

    @classmethod
    def of(cls, busy: Server) -> "Sample":
        held = (process.memory_info() for process in busy.tree())
        heap_bytes = sum(each.rss - each.shared for each in held)
        size_bytes, start_s = undivided_bytes(busy.process.pid), time.monotonic()
        healthy = busy.call("/health")[0] == 200
        return cls(size_bytes, heap_bytes, time.monotonic() - start_s if healthy else math.inf)


async def load(busy: Server, quiet: Server, minutes: float, clients: int) -> tuple[Counter, list]:
    """What became of the requests, and a sample of the busy server from each second."""
    end_s, samples = time.monotonic() + 60 * minutes, []
    async with connect(busy) as to_busy, connect(quiet) as to_quiet:
        crowd = Crowd(to_busy, to_quiet)
        done = asyncio.gather(*(crowd.client(random.Random(i), end_s) for i in range(clients)))
        while not done.done():
            samples.append(await asyncio.to_thread(Sample.of, busy))
            if len(samples) % 60 == 0:
                print(f"{samples[-1].size_bytes / MIB:.1f} MiB, {dict(crowd.outcomes)}", flush=True)
            await asyncio.wait([done], timeout=1)
        await done
    return crowd.outcomes, samples


def judge(busy: Server, outcomes: Counter, samples: list[Sample]) -> dict[str, bool]:
    """Each finding, and whether it is as it should be."""
    sizes, heaps, probes_s = zip(*samples, strict=True)
    time.sleep(2)  # the promise for a client that has left
    memory, preempted = busy.json("/memory"), busy.metric("vllm:num_preemptions_total")
    held = {name: memory["used"][name] for name in ("kv_blocks", "work_bytes", "body_bytes")}
    held |= {name: busy.metric(f"vllm:num_requests_{name}") for name in ("running", "waiting")}
    busy.process.terminate()
    status, budget, count = busy.wait(), memory["budget_bytes"], len(sizes)
    quarters = [statistics.median(heaps[count * i // 4 : count * (i + 1) // 4]) for i in range(4)]
    by_quarter = ", ".join(f"{size / MIB:.1f}" for size in quarters)
    tracebacks = busy.log.count("Traceback")
    return {
        f"requests: {dict(outcomes)}": outcomes["answered"] > 0 and not outcomes["failed"],
        f"preemptions: {preempted:.0f}": preempted > 0,
        f"/health: {statistics.median(probes_s) * 1000:.0f} ms in the middle, "
        f"{max(probes_s) * 1000:.0f} at worst": max(probes_s) <= PROBE_S,
        f"peak: {max(sizes) / MIB:.1f} MiB of {budget / MIB:.1f}": max(sizes) <= budget,
        f"heap MiB by quarter: {by_quarter}": quarters[3] - quarters[2] <= MOST_GROWTH * budget,
        f"still held: {held}": not any(held.values()),
        f"exit status {status}, {tracebacks} tracebacks": status == tracebacks == 0,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=24)
    given, flags = parser.parse_known_args()
    flags = flags or SMALL_SERVER
    with server(*flags) as busy, server(*flags, *PLAINLY) as quiet:
        findings = judge(busy, *asyncio.run(load(busy, quiet, given.minutes, given.clients)))
    lines = busy.log.splitlines()
    print(*(lines if "Traceback" in busy.log else ["The log ends:", *lines[-3:]]), sep="\n")
    for finding, passed in findings.items():
        print("ok    " if passed else "FAILED", finding)
    return 0 if all(findings.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
