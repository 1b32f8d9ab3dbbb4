"""Runs a few ops on the CPU back end and on the reference, from the same random weights."""

import zlib

import numpy as np

from brim.ops.arena import place
from brim.ops.buffers import Limits, ceil_div
from brim.ops.cpu.backend import CpuBackend
from brim.ops.cpu.layout import CpuLayout
from brim.ops.parameters import Codes, Matrix, Part
from brim.ops.recorder import record
from tests.reference import ReferenceBackend

VOCAB, BLOCKS = 333, 48


def matrix(name, outputs, inputs, **options):
    return Matrix((Part(name, outputs),), inputs, **options)


class RandomSource:
    """Any codes at all, with scales that differ several times over, and some large columns."""

    def __init__(self, dtype=np.float32):
        self.dtype = dtype

    def _random(self, name):
        return np.random.default_rng(zlib.crc32(name.encode()))

    def vector(self, vector):
        return self._random(vector.name).uniform(0.5, 1.5, vector.size).astype(np.float32)

    def floats(self, matrix, part, start, stop):
        values = self._random(part.name).standard_normal((part.outputs, matrix.inputs), np.float32)
        values[:, ::37] *= 4
        values = values[start:stop] / np.float32(matrix.inputs**0.5)
        if self.dtype is np.uint16:
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(self.dtype)

    def codes(self, matrix, part, start, stop):
        form, random = matrix.form, self._random(part.name)
        levels = 16 if form.code in ("int4", "fp4") else 256
        groups = part.outputs, ceil_div(matrix.inputs, form.group or matrix.inputs)
        codes = random.integers(0, levels, (part.outputs, matrix.inputs)).astype(np.uint8)
        zeros = (
            random.integers(0, levels + 1, groups) if form.offsets else np.full(groups, levels // 2)
        )
        scales = random.uniform(0.3, 2, groups) * random.choice([-1, 1], groups) / levels
        if form.code == "fp8":
            codes[codes & 127 == 127], zeros = 0, zeros * 0
        if form.code == "fp4":
            zeros = zeros * 0
        rows = slice(start, stop)
        return Codes(codes[rows], scales[rows].astype(np.float32), zeros[rows].astype(np.int16))

    def order(self, matrix):
        return self._random("order").permutation(matrix.inputs).astype(np.int32)


class Rig:
    """`body(ops, batch)` is the model. Its head passes the hidden states through `head`."""

    vocab_size = VOCAB

    def __init__(
        self,
        body,
        threads=2,
        cache="auto",
        block_size=32,
        source=None,
        guard_bytes=0,
        inputs=(),
        **more,
    ):
        self.body = body
        self.limits = Limits(320, 6, 700, VOCAB, block_size, 8, VOCAB)
        self.recording = record(self, self.limits, inputs)
        self.hidden = self.recording.head.ops[0].x
        self.arena = place(self.recording, CpuLayout(threads, cache), guard_bytes)
        self.source = source or RandomSource()
        self.cpu = CpuBackend(self.recording, self.arena, BLOCKS, **more)
        self.cpu.load(self.source, lambda *_: None)
        # No op may depend on what the workspace or the cache held before.
        self.cpu.memory.bytes[self.arena.weights_bytes :] = 0xFF
        self._free = np.random.default_rng(0).permutation(BLOCKS).tolist()
        self._tables, self._lengths = {}, {}

    def head(self, ops, hidden, rows):
        return ops.linear(hidden, matrix("head", VOCAB, hidden.width), rows=rows, precise=True)

    def reference(self, source=None):
        backend = ReferenceBackend(self.recording, BLOCKS)
        backend.load(source or self.source)
        return backend

    def fork(self, name, parent, blocks):
        """Start a sequence with some of another's blocks."""
        self._tables[name] = self._tables[parent][:blocks]
        self._lengths[name] = blocks * self.limits.block_size

    def inputs(self, chunks):
        """The next step, from each sequence's name and new tokens."""
        size, batch = self.limits.block_size, self.recording.batch
        tokens, positions, slots, spans, tables = [], [], [], [], []
        for name, new in chunks.items():
            start, table = self._lengths.get(name, 0), self._tables.setdefault(name, [])
            stop = self._lengths[name] = start + len(new)
            table += [self._free.pop() for _ in range(ceil_div(stop, size) - len(table))]
            spans.append((len(tokens), len(new), stop, len(tables)))
            tokens += list(new)
            positions += range(start, stop)
            slots += [table[i // size] * size + i % size for i in range(start, stop)]
            tables += table
        buffers = batch.tokens, batch.positions, batch.slots, batch.spans, batch.tables
        values = tokens, positions, slots, spans, tables
        return {b: np.array(v, np.int32) for b, v in zip(buffers, values, strict=True)}

    def run(self, inputs):
        self.cpu.run(self.recording.body, inputs)
        self.cpu.rest()
        rows = len(inputs[self.recording.batch.tokens])
        return self.cpu.memory.view(self.hidden)[:rows, : self.hidden.width].copy()

    def worst_error(self, steps, reference=None):
        """Of any row in any step, relative to that row's size."""
        reference, errors = reference or self.reference(), []
        for chunks in steps:
            inputs = self.inputs(chunks)
            reference.run(self.recording.body, inputs)
            got, expected = self.run(inputs), reference[self.hidden]
            sizes = np.linalg.norm(expected, axis=1)
            errors.extend(np.linalg.norm(got - expected, axis=1) / np.maximum(sizes, sizes.mean()))
        return np.max(errors)


def words(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, count).tolist()
