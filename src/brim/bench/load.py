"""Sends streamed requests on a schedule, and notes when each chunk arrives."""

import asyncio
import math
import random
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate

import aiohttp
import msgspec

from brim.bench.prompts import Prompt
from brim.config.declare import Json
from brim.errors import SetupError

PATIENCE_S = 6 * 3600  # for the next bytes of an answer, which may be behind the whole load


@dataclass
class Trace:
    """One request. Times are in seconds."""

    start: float = 0.0
    chunks: list[float] = field(default_factory=list)  # the arrival of each that has a choice
    texts: list[str] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    error: str = ""


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Json | str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


def body_of(prompt: Prompt, chat: bool, fields: Json) -> bytes:
    body: Json = {"stream": True, "stream_options": {"include_usage": True}}
    if chat:
        parts: list[Json] = [{"type": "text", "text": prompt.text}]
        parts += ({"type": "image_url", "image_url": {"url": url}} for url in prompt.pictures)
        body["messages"] = [{"role": "user", "content": parts}]
        body["max_completion_tokens"] = prompt.max_tokens
    else:
        body |= {"prompt": prompt.text, "max_tokens": prompt.max_tokens}
    return msgspec.json.encode(body | fields)


def arrivals(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. Gaps are gamma-distributed, then scaled to give the exact rate."""
    if math.isinf(rate):
        return [0.0] * count
    rng, even = random.Random(seed), math.isinf(burstiness)
    times = list(accumulate(1.0 if even else rng.gammavariate(burstiness, 1) for _ in range(count)))
    return [time / (times[-1] or 1) * count / rate for time in times]


def session(headers: dict[str, str]) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"} | headers,
        timeout=aiohttp.ClientTimeout(sock_connect=60, sock_read=PATIENCE_S),
        read_bufsize=1 << 20,  # a line may be twice this
    )


async def first_model(http: aiohttp.ClientSession, base_url: str) -> tuple[str, str]:
    """Its name, and where it was loaded from."""
    try:
        async with http.get(f"{base_url}/v1/models", raise_for_status=True) as answer:
            card = (await answer.json())["data"][0]
            return card["id"], card.get("root") or card["id"]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise SetupError(
            f"{base_url}/v1/models names no model ({error}). Check the address and OPENAI_API_KEY."
        ) from None


async def wait_for_server(http: aiohttp.ClientSession, base_url: str, patience_s: float) -> None:
    """Any answer will do: a server's port is silent until it can serve."""
    with suppress(TimeoutError):
        async with asyncio.timeout(patience_s):
            while True:
                with suppress(aiohttp.ClientError):
                    async with http.get(f"{base_url}/health"):
                        return
                await asyncio.sleep(0.2)
    raise SetupError(f"{base_url} did not answer in {patience_s:g} s.")


async def _follow(answer: aiohttp.ClientResponse, trace: Trace) -> str:
    """Reads a stream into `trace`, and returns what was wrong with it."""
    if answer.status != 200:
        return f"{answer.status} {(await answer.content.read(500)).decode(errors='replace')}"
    finished = False
    async for line in answer.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = _decode(line[5:])
        if chunk.error:
            return str(chunk.error)
        if chunk.choices:
            trace.chunks.append(time.perf_counter())
            choice = chunk.choices[0]
            trace.texts.append((choice.delta.content if choice.delta else choice.text) or "")
            finished = finished or bool(choice.finish_reason)
        if chunk.usage:
            trace.input_tokens = chunk.usage.prompt_tokens
            trace.output_tokens = chunk.usage.completion_tokens
    if not finished:
        return "The stream ended before the answer did."
    return "" if trace.input_tokens else "The stream had no usage, so its tokens are unknown."


async def send_all(
    http: aiohttp.ClientSession,
    url: str,
    bodies: Sequence[bytes],
    times: Sequence[float],
    concurrency: int | None,
    on_done: Callable[[], object],
) -> tuple[list[Trace], float]:
    """Also the run's length. A request's clock starts once `concurrency` lets it go."""
    seats, run = asyncio.Semaphore(concurrency or len(bodies)), secrets.token_hex(4)

    async def send(number: int) -> Trace:
        await asyncio.sleep(start + times[number] - time.perf_counter())
        async with seats:
            trace, name = Trace(time.perf_counter()), {"X-Request-Id": f"bench-{run}-{number}"}
            try:
                async with http.post(url, data=bodies[number], headers=name) as answer:
                    trace.error = await _follow(answer, trace)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                trace.error = str(error) or type(error).__name__
        on_done()
        return trace

    start = time.perf_counter()
    traces = await asyncio.gather(*map(send, range(len(bodies))))
    return traces, time.perf_counter() - start
