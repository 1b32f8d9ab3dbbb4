"""What a server writes in its log: where it listens, and how busy it is."""

import asyncio
import json
import logging
import shlex
import socket
from collections import Counter
from time import monotonic

from aiohttp.http import HttpProcessingError

from brim.api.routes import Site
from brim.frontend.door import Door
from brim.frontend.metrics import Metrics

log = logging.getLogger("brim")


def is_our_fault(record: logging.LogRecord) -> bool:
    """A client's malformed HTTP is answered with a 400, and is not the operator's problem."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def announce(site: Site, listener: socket.socket, tls: bool) -> None:
    scheme, address = "https" if tls else "http", listener.getsockname()
    if listener.family == socket.AF_UNIX:
        where, curl = f"unix:{address}", ["--unix-socket", address]
        url = f"{scheme}://localhost"
    else:
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        where, curl = f"{scheme}://{host}:{address[1]}", []
        url = where.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")
    path, data = _example(site.door)
    key = ' -H "Authorization: Bearer $KEY"' if site.options.api_key else ""
    log.info("Serving %s at %s", site.model_names[0], where)
    log.info("Try: curl %s%s", shlex.join([*curl, url + path, *data]), key)


def _example(door: Door) -> tuple[str, list[str]]:
    """A route that this model serves, and curl's words for a body."""

    def posted(**body: object) -> list[str]:
        return ["-H", "Content-Type: application/json", "-d", json.dumps(body)]

    text = [0] if door.tokenizer.absent else "Hello"
    if door.task == "transcribe":
        return "/v1/audio/transcriptions", ["-F", "file=@speech.wav"]
    if door.task != "generate":
        return "/v1/embeddings" if door.task == "embed" else "/classify", posted(input=text)
    if door.templates or door.harmony:
        return "/v1/chat/completions", posted(messages=[{"role": "user", "content": "Hi!"}])
    return "/v1/completions", posted(prompt=text)


async def log_statistics(metrics: Metrics, interval_s: float) -> None:
    """One line in each interval that had work, even if no token came of it yet."""
    while True:
        before, start_s = Counter(metrics.counts), monotonic()
        await asyncio.sleep(interval_s)
        new, elapsed_s = Counter(metrics.counts) - before, monotonic() - start_s
        running = metrics.stats.running
        if not (new or running or metrics.waiting):
            continue
        parts = [
            f"{new['prompt_tokens'] / elapsed_s:,.0f} prompt and "
            f"{new['generation_tokens'] / elapsed_s:,.0f} output tokens/s",
            f"{running} running, {metrics.waiting} waiting",
            f"cache {metrics.cache_usage:.0%} used",
        ]
        if queries := new["prefix_cache_queries"]:
            parts.append(f"{new['prefix_cache_hits'] / queries:.0%} prefix hits")
        if preempted := new["num_preemptions"]:
            parts.append(f"{preempted} preempted")
        log.info("%s", "; ".join(parts))
