"""What a JSON schema, the parser and each protocol cost, against plain chat on the same server.

python benchmarks/protocols.py [MODEL] [flags for `brim serve`]
"""

import asyncio
import statistics
import sys
import time
from pathlib import Path

import aiohttp
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.servers import server

TOKENS, ROUNDS = 96, 3
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "hobbies"],
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 50}  # so that no answer ends early
ASKED = [{"role": "user", "content": "Invent some people, in JSON."}]
PARSED = {"tools": [{"type": "function", "function": {"name": "f"}}]}
CASES = {
    "chat": ("/v1/chat/completions", {"messages": ASKED}),
    "chat, JSON schema": ("/v1/chat/completions", {"messages": ASKED, "guided_json": PEOPLE}),
    "chat, tools": ("/v1/chat/completions", {"messages": ASKED} | PARSED),
    "responses": ("/v1/responses", {"input": ASKED}),
    "messages": ("/v1/messages", {"messages": ASKED}),
}


async def run(running, path, fields, clients):
    """Tokens a second, and the front end's microseconds of processor for each."""
    body = fields | {"max_tokens": TOKENS, "ignore_eos": True, "stream": True, "temperature": 0.7}
    front = running.tree()[0]

    async def ask(session, seed):
        async with session.post(running.url + path, json=body | {"seed": seed}) as answer:
            answer.raise_for_status()
            await answer.read()

    async with aiohttp.ClientSession() as session:
        before = running.metric("vllm:generation_tokens_total")
        start, busy = time.perf_counter(), sum(front.cpu_times()[:2])
        await asyncio.gather(*(ask(session, seed) for seed in range(clients)))
        seconds, busy = time.perf_counter() - start, sum(front.cpu_times()[:2]) - busy
    tokens = running.metric("vllm:generation_tokens_total") - before
    assert tokens == clients * TOKENS
    return tokens / seconds, 1e6 * busy / tokens


def main():
    with server(*sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]) as running:
        for case in CASES.values():
            uvloop.run(run(running, *case, 1))
        print("| Clients | Request | Tokens/s | Of chat's | Front end, µs a token |")
        print("|---|---|---|---|---|")
        for clients in (1, 16):
            rounds = [
                [uvloop.run(run(running, *case, clients)) for case in CASES.values()]
                for _ in range(ROUNDS)
            ]
            speeds = [statistics.median(it[0] for it in case) for case in zip(*rounds, strict=True)]
            costs = [statistics.mean(it[1] for it in case) for case in zip(*rounds, strict=True)]
            for name, speed, cost in zip(CASES, speeds, costs, strict=True):
                print(
                    f"| {clients} | {name} | {speed:,.0f} | {speed / speeds[0]:.0%} | {cost:.0f} |"
                )


if __name__ == "__main__":
    main()
