"""Runs the same ops on the CUDA back end and on the reference. BRIM_TEST_GPU=1 uses a real card."""

import gc
import os
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from brim.ops.arena import place
from brim.ops.buffers import Buffer, Extent, Limits, Span, ceil_div
from brim.ops.cuda.backend import CudaBackend
from brim.ops.cuda.device import Gpu
from brim.ops.cuda.layout import NIBBLES, CudaLayout
from brim.ops.parameters import Codes
from brim.ops.program import Ops, Program
from brim.ops.recorder import record
from tests.cuda.interpreter import Interpreter
from tests.reference import ReferenceBackend

ON_GPU = os.environ.get("BRIM_TEST_GPU") == "1"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: make test-gpu")
# For one op, relative to a row's norm: a few roundings to the type.
TOLERANCE = {"float32": 2e-5, "float16": 1.5e-3, "bfloat16": 1.2e-2}


def cuda_backend(
    recording, blocks, source, layout, eager=False, capability=90, cold=False, **options
):
    """Loaded, with its device. `capability`, and `cold` for no warm-up, are the interpreter's."""
    arena = place(recording, layout, guard_bytes=64)
    if ON_GPU:
        gc.collect()  # an earlier test's graphs must not be destroyed during a capture
    device = Gpu() if ON_GPU else Interpreter(arena, recording.limits, capability)
    backend = CudaBackend(recording, arena, blocks, eager, device, **options)
    device.skipping = cold
    backend.load(source, lambda done, total: None)
    device.skipping = False
    return backend, device


def floats(seed, *shape):
    """Normal values that every float type holds exactly."""
    values = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))
    return values.bfloat16().half().float().numpy()


class RandomSource:
    """Seeded by each tensor's name. Scales are exact in float16, as a checkpoint's are."""

    def vector(self, vector):
        return floats(zlib.crc32(vector.name.encode()), vector.size)

    def floats(self, matrix, part, start, stop):
        return floats(zlib.crc32(part.name.encode()), part.outputs, matrix.inputs)[start:stop] / 16

    def codes(self, matrix, part, start, stop):
        form, random = matrix.form, np.random.default_rng(zlib.crc32(part.name.encode()))
        top = 16 if form.code in NIBBLES else 256
        groups = part.outputs, ceil_div(matrix.inputs, form.group or matrix.inputs)
        codes = random.integers(0, top, (part.outputs, matrix.inputs), np.uint8)
        scales = (random.uniform(0.1, 0.3, groups) / top).astype(np.float16).astype(np.float32)
        zeros = np.full(groups, 0 if form.code.startswith("fp") else top // 2, np.int16)
        if form.offsets:
            zeros = random.integers(0, top + 1, groups, np.int16)
        if form.code == "fp4":
            scales = np.float32(2.0 ** random.integers(-7, -4, groups))
        if form.code == "fp8":
            codes[codes & 0x7F == 0x7F] = 0  # NaN
        return Codes(codes[start:stop], scales[start:stop], zeros[start:stop])

    def order(self, matrix):
        return np.random.default_rng(0).permutation(matrix.inputs).astype(np.int32)


class _NoModel:
    tower = None

    def __init__(self, vocab_size):
        self.vocab_size = vocab_size

    def body(self, ops, batch):
        return None

    def head(self, ops, hidden, rows):
        return Buffer(Extent.OUTPUTS, self.vocab_size, "float32")


class Rig:
    """Record into `ops`, then `start`. The head is `Sample` and `Score` on `logits`, an input."""

    def __init__(self, tokens=32, sequences=8, length=512, block_size=16, vocab_size=64):
        limits = Limits(tokens, sequences, length, 20, block_size, 32, vocab_size)
        self.recording = record(_NoModel(vocab_size), limits)
        self.ops, self.batch, self.source = Ops(), self.recording.batch, RandomSource()
        self.logits = self.recording.head.ops[0].logits

    def start(self, inputs, results, dtype="float32", kv="auto", blocks=1, **options):
        head = replace(self.recording.head, inputs=(*self.recording.head.inputs, self.logits))
        body = Program(tuple(self.ops.recorded), tuple(inputs), tuple(results))
        self.recording = recording = replace(self.recording, body=body, head=head)
        self.cuda, self.device = cuda_backend(
            recording, blocks, self.source, CudaLayout(dtype, kv), cold=True, **options
        )
        self.reference = ReferenceBackend(recording, blocks, options.get("communicate"))
        self.reference.load(self.source)

    def run(self, inputs, program="body"):
        """The back end's results, then the reference's."""
        program = getattr(self.recording, program)
        return self.cuda.run(program, inputs)(), self.reference.run(program, inputs)()


def step_inputs(recording, sequences):
    """From (new tokens, tokens before them, block table) for each sequence."""
    batch, size = recording.batch, recording.limits.block_size
    tokens, positions, slots, spans, tables = [], [], [], [], []
    for new, before, table in sequences:
        at = range(before, before + len(new))
        spans.append(Span(len(tokens), len(new), at.stop, len(tables)))
        tokens += list(new)
        positions += at
        slots += [table[i // size] * size + i % size for i in at]
        tables += list(table)
    buffers = batch.tokens, batch.positions, batch.slots, batch.spans, batch.tables
    columns = tokens, positions, slots, spans, tables
    return {buffer: np.array(x, np.int32) for buffer, x in zip(buffers, columns, strict=True)}


def draw_rows(draws):
    def bits(name, value):
        kind = type(draws[0]._field_defaults[name])
        return np.array(value, kind).view(np.int64)

    return np.array([[bits(*field) for field in draw._asdict().items()] for draw in draws])


def error(got, expected):
    """That of the worst row, relative to its norm. NaN if either has one."""
    assert got.shape == expected.shape
    return np.max(np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
