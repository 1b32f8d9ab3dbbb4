"""Where a CPU step's time goes: each kernel's share, against this machine's measured limits.

    python benchmarks/roofline.py MODEL [--quantization int8] [--shapes 1x128 16x160 ...]

A shape is SEQUENCESxCONTEXT, for decoding. With +N, each sequence prefills N more tokens instead;
with =N, their first N tokens are the same.
The weights are random, so only the model's config.json is needed.
"""

import argparse
import re
import time
from collections import defaultdict
from functools import partial
from statistics import median

import numpy as np

from brim.engine.build import build
from brim.engine.core import Engine
from brim.engine.messages import Blueprint, Sampling, Submit
from brim.memory.machine import usable_threads
from brim.ops.buffers import Extent, Limits
from brim.ops.cpu import calls
from brim.ops.cpu.backend import CpuBackend
from brim.ops.cpu.formats import FORMATS
from brim.ops.cpu.layout import BLOCK_UNIT, DEFAULT_BATCHED_TOKENS, TILE_ROWS
from brim.ops.cpu.threads import Table
from brim.weights.files import ModelFiles
from brim.weights.source import open_source

REPEATS, BLOCKS = 7, 2048


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def multiplies(call):
    inputs = call.weight.chunks * FORMATS[call.weight.cells.format].chunk_inputs
    return int(call.count[0]) * call.weight.columns * inputs


def time_calls(backend, chosen):
    table = Table(backend.library, chosen)
    return median(seconds(lambda: backend.pool.run(table)) for _ in range(REPEATS))


def kind_of(call):
    stacked = isinstance(call, calls.Multiply) and call.starts.size
    return "Stacked" if stacked else type(call).__name__


def dense_products(backend):
    return [call for op in backend.calls.values() for call in op if kind_of(call) == "Multiply"]


def limits_of(backend):
    """Bytes and multiplies a second: one row through every matrix, and many through a small one."""
    products = dense_products(backend)
    idle = [call._replace(count=np.ones(1, np.int64)) for call in products]
    read_rate = sum(call.weight.cells.cells.nbytes for call in idle) / time_calls(backend, idle)
    busy = products[0]._replace(
        count=np.array([192]), weight=products[0].weight._replace(columns=256)
    )
    return read_rate, 200 * multiplies(busy) / time_calls(backend, [busy] * 200)


def profile(backend, recording, shape):
    """Runs a real step of that shape, then replays its calls in order, timing each."""
    sequences, context, mark, extra = re.fullmatch(r"(\d+)x(\d+)([+=]?)(\d*)", shape).groups()
    context, new = int(context), int(extra) if mark == "+" else 1
    size = int(sequences), context + new
    prompts = np.random.default_rng(0).integers(0, recording.limits.vocab_size, size, np.int32)
    if mark == "=":
        prompts[:, : int(extra)] = prompts[0, : int(extra)]
    engine = Engine(backend, recording, BLOCKS)
    for i, prompt in enumerate(prompts):  # fills the prefix cache
        engine.submit(Submit(i, prompt[: max(1, context)].tobytes(), Sampling(max_tokens=1)))
    while engine.busy:
        engine.step()
    for i, prompt in enumerate(prompts):
        engine.submit(Submit(i, prompt.tobytes(), Sampling(max_tokens=64, temperature=0)))
    steps = [seconds(engine.step) for _ in range(1 if new > 1 else 12)]
    step_s = median(steps[-REPEATS:])

    ordered = [call for op in backend.calls.values() for call in op]
    tables = [Table(backend.library, [call]) for call in ordered]
    rounds = [[seconds(partial(backend.pool.run, t)) for t in tables] for _ in range(REPEATS)]
    times, entering_s = defaultdict(float), time_calls(backend, [])
    for call, spent in zip(ordered, np.median(rounds, axis=0), strict=True):
        times[kind_of(call)] += max(0, spent - entering_s)
    return step_s, time_calls(backend, ordered), times


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--shapes", nargs="+", default=["1x96", "16x160", "64x64", "1x1024+512"])
    args = parser.parse_args()

    config = ModelFiles(args.model).json("config.json")
    limits = Limits(
        DEFAULT_BATCHED_TOKENS, 128, 8192, 0, BLOCK_UNIT, TILE_ROWS, config["vocab_size"]
    )
    blueprint = Blueprint(config, limits, quantization=args.quantization, threads=usable_threads())
    recording, arena = build(blueprint)
    backend = CpuBackend(recording, arena, BLOCKS)
    backend.load(open_source(None, config), lambda *_: None)

    read_rate, multiply_rate = limits_of(backend)
    print(f"limits: {read_rate / 1e9:.1f} GB/s, {multiply_rate / 1e9:.0f} GMAC/s")
    for shape in args.shapes:
        step_s, whole_s, times = profile(backend, recording, shape)
        floor_s = sum(
            max(call.weight.cells.cells.nbytes / read_rate, multiplies(call) / multiply_rate)
            for call in dense_products(backend)
        )
        rows = backend.memory.counts[Extent.TOKENS][0]
        print(
            f"\n{shape}: {rows} rows, {step_s * 1e3:.2f} ms a step, {whole_s * 1e3:.2f} in kernels"
        )
        for name, spent in sorted(times.items(), key=lambda item: -item[1]):
            share = f"  {floor_s / spent:.0%} of its limit" if name == "Multiply" else ""
            print(f"  {name:9} {spent * 1e3:8.2f} ms{share}")


if __name__ == "__main__":
    main()
