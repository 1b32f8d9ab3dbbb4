"""Where a CPU step's time goes: each kernel's share, against this machine's measured limits.

    python benchmarks/roofline.py MODEL [--quantization int8] [--shapes 1x128 16x160 ...]

A shape is SEQUENCESxCONTEXT, for decoding. With +N, each sequence prefills N more tokens instead;
with =N, their first N tokens are the same. The last lines give the most tokens a second that the
limits allow in each of the peers' workloads, for a dense model.
The weights are random, so only the model's config.json is needed.
"""

import argparse
import re
import time
from collections import defaultdict
from functools import partial
from statistics import median

import machine
import numpy as np
from peers.workloads import WORKLOADS

from brim.engine.build import build
from brim.engine.core import Engine
from brim.engine.messages import Blueprint, Sampling, Submit
from brim.memory.machine import usable_threads
from brim.ops.buffers import Extent, Limits, Span
from brim.ops.cpu import calls
from brim.ops.cpu.backend import CpuBackend
from brim.ops.cpu.formats import FORMATS
from brim.ops.cpu.layout import BLOCK_UNIT, DEFAULT_BATCHED_TOKENS, TILE_ROWS
from brim.ops.cpu.threads import Table
from brim.weights.files import ModelFiles
from brim.weights.source import open_source

REPEATS, BLOCKS = 7, 2048
SHAPES = ["1x96", "16x160", "64x64", "8x1070=1024", "1x1024+512"]


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def product_work(call, rates, rows, matrices=1):
    """Seconds of reading, and of multiplying."""
    weight, format = call.weight, FORMATS[call.weight.cells.format]
    multiplies = rows * weight.columns * weight.chunks * format.chunk_inputs
    read = matrices * weight.cells.cells.nbytes * (rows > 0)
    return np.array([read / rates.read, multiplies / rates.products(format.name)])


def attention_work(call, rates, keys, pairs):
    """The same, for distinct keys and for pairs of a token and a key that it sees."""
    heads, key_bytes = call.heads, call.pages.page_cells * 4 / BLOCK_UNIT
    multiplies = pairs * heads.heads * (heads.key_dim + heads.value_dim)
    return np.array([keys * heads.kv_heads * key_bytes / rates.read, multiplies / rates.shorts])


def work_done(call, rates):
    """By a call that has just run. The small kernels count as overhead, with no work."""
    if isinstance(call, calls.Multiply):
        used = np.count_nonzero(np.diff(call.starts[: call.groups + 1])) if call.starts.size else 1
        return product_work(call, rates, call.count[0], used)
    if not isinstance(call, calls.Attend) or call.merging:
        return np.zeros(2)
    filled, pairs = {}, 0
    for span in map(Span._make, call.spans[: call.count[0]].tolist()):
        pairs += np.minimum(np.arange(span.length - span.rows, span.length) + 1, call.window).sum()
        for key in range(max(0, span.length - span.rows - call.window), span.length, BLOCK_UNIT):
            block = call.tables[span.table + key // BLOCK_UNIT, 0]
            filled[block] = min(BLOCK_UNIT, span.length - key)
    return attention_work(call, rates, sum(filled.values()), pairs)


def calls_of(backend, program):
    return [call for op in program.ops for call in backend.calls[op]]


def best_rate(backend, recording, rates, workload):
    """Prompts first and then decoding, each as fast as the slower of reading and multiplying."""

    def phase(rows, outputs, keys, pairs):
        work = np.zeros(2)
        for op in *recording.body.ops, *recording.head.ops:
            for call in backend.calls[op]:
                if isinstance(call, calls.Multiply):
                    every = op.out.rows is Extent.TOKENS
                    work += product_work(call, rates, rows if every else outputs)
                elif isinstance(call, calls.Attend) and call.merging:
                    share = 1 if op.batch.spans is recording.batch.spans else outputs / rows
                    work += attention_work(call, rates, keys, pairs * share)
        return work.max()

    clients, prefix, prompt = workload.clients, workload.prefix, workload.prompt
    wave = phase(clients * prompt, clients, 0, clients * prompt * (prefix + prompt / 2))
    for own in range(prompt + 1, prompt + workload.output):
        wave += phase(clients, clients, prefix + clients * own, clients * (prefix + own))
    whole = wave * workload.requests / clients
    if prefix:
        whole += phase(prefix, 0, 0, prefix**2 / 2)
    return workload.requests * workload.output / whole


def take_step(backend, recording, shape):
    """Leaves the back end as a real step of that shape does, and returns its time in Python."""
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
    run, inside, outside = backend.pool.run, [], []
    backend.pool.run = lambda table: inside.append(seconds(partial(run, table)))
    for _ in range(1 if new > 1 else 12):
        inside.clear()
        outside.append(seconds(engine.step) - sum(inside))
    backend.pool.run = run
    return median(outside[-REPEATS:])


def profile(backend, recording, rates):
    """Replays a step's calls in order. Returns each kernel's seconds, and its limit's."""
    ordered = calls_of(backend, recording.body) + calls_of(backend, recording.head)
    runs = [partial(backend.pool.run, Table(backend.library, [call])) for call in ordered]
    whole = partial(backend.pool.run, Table(backend.library, ordered))
    nothing = partial(backend.pool.run, Table(backend.library, []))
    whole_s, entering_s = (median(seconds(run) for _ in range(REPEATS)) for run in (whole, nothing))
    rounds = [[seconds(run) - entering_s for run in runs] for _ in range(REPEATS)]
    kernels = defaultdict(lambda: np.zeros(2))
    for call, run, spent in zip(ordered, runs, np.median(rounds, axis=0), strict=True):
        run()
        kernels[type(call).__name__] += max(spent, 0), work_done(call, rates).max()
    return whole_s, kernels


def line(name, spent, limit=0):
    share = f"  {limit / spent:4.0%} of its limit" if limit else ""
    print(f"  {name:9} {spent * 1e3:8.2f} ms{share}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--shapes", nargs="*", default=SHAPES)
    args = parser.parse_args()

    config = ModelFiles(args.model).json("config.json")
    limits = Limits(
        DEFAULT_BATCHED_TOKENS, 128, 8192, 0, BLOCK_UNIT, TILE_ROWS, config["vocab_size"]
    )
    blueprint = Blueprint(config, limits, quantization=args.quantization, threads=usable_threads())
    recording, arena = build(blueprint)
    backend = CpuBackend(recording, arena, BLOCKS)
    backend.load(open_source(None, config), lambda *_: None)

    def measure(title):  # again for each shape, as a virtual machine's limits wander
        backend.rest()
        rates = machine.measure(backend.memory.bytes[: arena.weights_bytes])
        multiplies = f"{rates.shorts / 1e9:.0f} and {rates.bytes / 1e9:.0f} billion multiplies"
        print(f"{title}: {rates.read / 1e9:.1f} GB/s, {multiplies} a second at 16 and 8 bits")
        return rates

    for shape in args.shapes:
        outside_s = take_step(backend, recording, shape)
        whole_s, kernels = profile(backend, recording, measure(shape))
        for name, (spent, limit) in sorted(kernels.items(), key=lambda item: -item[1][0]):
            line(name, spent, limit)
        line("outside", outside_s)
        line("step", whole_s + outside_s, sum(kernels.values())[1])
    rates = measure("workloads")
    for name, workload in WORKLOADS.items():
        print(f"  {name:9} {best_rate(backend, recording, rates, workload):8.1f} tokens/s at most")


if __name__ == "__main__":
    main()
