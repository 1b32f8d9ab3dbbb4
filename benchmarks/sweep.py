"""Times every feature, small and ten times larger, through HTTP and `LLM`.

    python benchmarks/sweep.py [WORD ...] [--via HTTP] [--rounds 3] [--cpu-time]

Words choose the cases whose names hold them. Each time is the best of the rounds. Models with
random weights stand in where the real one would be slow, and the table says which. It needs Linux,
the tests' libraries, and two SmolLM2s, SmolVLM and two MiniLMs from the Hub (4.5 GB).

    Growth     the large time over the small one, with a ! if that is a quarter over Needs
    Needs      how much more work the large job is. Batching can make Growth far less
    Of plain   the large time over that of the same job without the feature
    Front end  the processor time of the server, router or caller, less any engine's, when large
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from pathlib import Path

import aiohttp
import psutil
import uvloop
from sweep_cases import LOADED, all_cases, prompt_of, write_adapter

from brim import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from tests.servers import server

ENOUGH_S = 1.5  # no further round starts once a size has had this long
WIDTHS = 34, 21, 22, 4, 8, 8, 6, 5, 8, 9
NAMES = "Case", "Model", "Sizes", "Via"
FIGURES = "Small ms", "Large ms", "Growth", "Needs", "Of plain", "Front end"


def processor_s(pid):
    """From Linux's clock for a process, which is finer than the ticks that psutil reads."""
    return time.clock_gettime(~pid << 3 | 2)


class Http:
    def __init__(self, running):
        self.url, self.pid = running.url, running.process.pid

    def prepare(self, requests, in_turn):
        bodies = [(self.url + path, json.dumps(body).encode()) for path, body in requests]
        return lambda: uvloop.run(self._send(bodies, in_turn))

    async def _send(self, bodies, in_turn):
        async def post(url, body):
            async with session.post(url, data=body) as answer:
                data = await answer.read()
                assert answer.ok and b'{"error"' not in data, data[-500:]

        connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
            for together in [[it] for it in bodies] if in_turn else [bodies]:
                await asyncio.gather(*(post(*it) for it in together))


class Offline:
    """Makes the calls that mean the same as the HTTP requests."""

    def __init__(self, llm, adapters):
        self._llm, self._adapters, self.pid = llm, adapters, os.getpid()

    def prepare(self, requests, in_turn):
        llm, bodies = self._llm, [dict(body) for _, body in requests]
        if "input" in bodies[0]:
            return lambda: [llm.embed(body["input"], use_tqdm=False) for body in bodies]
        if "queries" in bodies[0]:
            return lambda: [llm.score(**body, use_tqdm=False) for body in bodies]
        key, call = ("prompt", llm.generate) if "prompt" in bodies[0] else ("messages", llm.chat)
        prompts = [body.pop(key) for body in bodies]
        adapters = [self._adapters.get(body.pop("model", None)) for body in bodies]
        for body in bodies:
            del body["stream"]
            if "structured_outputs" in body:
                body["structured_outputs"] = StructuredOutputsParams(**body["structured_outputs"])
        params = [SamplingParams(**body) for body in bodies]
        return lambda: call(prompts, params, use_tqdm=False, lora_request=adapters)


class Sweep:
    def __init__(self, folder, rounds, cpu_time):
        self._folder, self._rounds, self._cpu_time = folder, rounds, cpu_time
        self._large_s = {}
        self._written = cache(self._write)

    def _write(self, writer):
        writer(folder := self._folder / writer.__name__)
        return str(folder)

    @contextmanager
    def started(self, model, via):
        source = model.source if isinstance(model.source, str) else self._written(model.source)
        options = {"device": "cpu"} | model.options
        paths = {f"adapter{at}": self._written(write_adapter) for at in range(model.adapters)}
        if via == "LLM":
            adapters = {name: LoRARequest(name, 1, path) for name, path in paths.items()}
            with LLM(source, **options) as llm:
                yield Offline(llm, adapters)
            return
        flags = ["--lora-modules", *map("=".join, paths.items())] if paths else []
        for name, value in options.items():
            flags.append("--" + name.replace("_", "-"))
            if value is not True:
                flags.append(value if isinstance(value, str) else json.dumps(value))
        with server(source, *flags, split=model.split) as running:
            yield Http(running)

    def _measure(self, way, case, size):
        """The best time, and the front end's part in it."""
        pids = [way.pid, *(it.pid for it in psutil.Process(way.pid).children(recursive=True))]
        clock = (lambda: sum(map(processor_s, pids))) if self._cpu_time else time.perf_counter
        rounds, run = [], None
        while len(rounds) < self._rounds and sum(took for took, _ in rounds) < ENOUGH_S:
            if not (run and case.prime):
                run = way.prepare(case.requests(size), case.in_turn)
            if case.prime and not rounds:
                run()
            start, front = clock(), processor_s(way.pid)
            run()
            rounds.append((clock() - start, processor_s(way.pid) - front))
        return min(rounds)

    def run(self, model, cases, via):
        if not (cases := [case for case in cases if case.offline or via == "HTTP"]):
            return
        with self.started(model, via) as way:
            for case in cases:
                small_s, _ = self._measure(way, case, case.size)
                large_s, front_s = self._measure(way, case, 10 * case.size)
                self._large_s[case, via] = large_s
                plain_s = self._large_s.get((case.beside, via))
                names = case.name, model.label, f"{case.size:,}-{10 * case.size:,} {case.unit}", via
                more = f"{large_s / plain_s:.2f}" if plain_s else "", f"{1e3 * front_s:,.1f} ms"
                show(*names, *growth(small_s, large_s, case.needs), *more)

    def load(self, via):
        def first_token_s(model):
            start = time.perf_counter()
            with self.started(model, via) as way:
                way.prepare(prompt_of(8), False)()
                return time.perf_counter() - start

        names = "loading, to the first token", "SmolLM2", "135M-1.7B weights", via
        show(*names, *growth(*map(first_token_s, LOADED), 12.7), "", "")


def growth(small_s, large_s, needs):
    mark = "!" if large_s / small_s > 1.25 * needs else ""
    times = f"{1e3 * small_s:,.1f}", f"{1e3 * large_s:,.1f}"
    return *times, f"{mark}{large_s / small_s:.1f}", f"{needs:.0f}"


def show(*cells):
    places = enumerate(zip(cells, WIDTHS, strict=True))
    padded = (f"{cell:{'<' if at < len(NAMES) else '>'}{width}}" for at, (cell, width) in places)
    print("|", " | ".join(padded), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--via", nargs="+", choices=["HTTP", "LLM"], default=["HTTP", "LLM"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cpu-time", action="store_true", help="count brim's processor time, on a busy machine"
    )
    given = parser.parse_args()

    def wanted(name):
        return any(word.lower() in name.lower() for word in given.words)

    random.seed(0)
    cases = all_cases()
    chosen = {it for case in cases if wanted(case.name) for it in (case, case.beside)}
    show(*NAMES, *FIGURES)
    show(*("-" * width for width in WIDTHS))
    with tempfile.TemporaryDirectory() as folder:
        sweep = Sweep(Path(folder), given.rounds, given.cpu_time)
        for model, group in groupby(filter(chosen.__contains__, cases), lambda case: case.model):
            same_model = list(group)
            for via in given.via:
                sweep.run(model, same_model, via)
        for via in given.via if wanted("loading") else ():
            sweep.load(via)


if __name__ == "__main__":
    main()
