from dataclasses import replace

import numpy as np
import pytest

from brim.ops.buffers import Buffer, Extent, Span
from brim.ops.parameters import Vector
from tests.cuda.rig import TOLERANCE, Rig, error, floats

# For each span: its rows, the state that it reads, and the one that it writes. The steps with
# single rows are padded graphs, whose padding must leave state 0 alone.
STEPS = [
    [(37, -1, 0), (1, -1, 3), (2, -1, 7)],
    [(1, 0, 0), (1, 3, 3), (1, 7, 7)],
    [(16, 7, 1), (2, 7, 2), (17, 3, 3)],
    [(1, 0, 0), (1, 1, 1), (1, 2, 2)],
]


def worst_error(record, inputs, dtype):
    """`inputs` gives each buffer a function of a seed and a number of rows."""
    rig = Rig(tokens=40)
    batch = replace(rig.batch, states=Buffer(Extent.SEQUENCES, 2, "int32"))
    out = record(rig.ops, batch)
    rig.start([*inputs, batch.spans, batch.states], [out], dtype)
    errors = []
    for seed, step in enumerate(STEPS):
        counts = np.array(step)[:, 0]
        spans = [Span(counts[:i].sum(), rows, 99, 0) for i, rows in enumerate(counts)]
        given = {buffer: make(seed, counts.sum()) for buffer, make in inputs.items()}
        given |= {batch.spans: np.int32(spans), batch.states: np.int32(step)[:, 1:]}
        got, expected = rig.run(given)
        errors.append(error(got[out], expected[out]))
    return np.max(errors)


def noise(buffer):
    return {buffer: lambda seed, rows: floats(seed, rows, buffer.width)}


@pytest.mark.parametrize(("taps", "dtype"), [(4, "bfloat16"), (2, "float32"), (5, "float32")])
def test_a_convolution_carries_on_from_its_state(taps, dtype):
    x, kernel = Buffer(Extent.TOKENS, 150), Vector("kernel", 150 * taps)
    found = worst_error(lambda ops, batch: ops.convolve(x, batch, kernel), noise(x), dtype)
    assert found < TOLERANCE[dtype]


def delta_error(key_heads, key_dim, heads, value_dim, dtype, change=lambda qkv, gates: None):
    qkv = Buffer(Extent.TOKENS, 2 * key_heads * key_dim + heads * value_dim)
    gates = Buffer(Extent.TOKENS, 2 * heads, "float32")
    vectors = {name: Vector(name, heads) for name in ("rate", "bias")}

    def record(ops, batch):
        return ops.delta(qkv, gates, batch, key_heads=key_heads, key_dim=key_dim, **vectors)

    def both(seed, rows):
        values = floats(seed, rows, qkv.width), floats(seed + 9, rows, gates.width)
        change(*values)
        return values

    inputs = {qkv: lambda *step: both(*step)[0], gates: lambda *step: both(*step)[1]}
    return worst_error(record, inputs, dtype)


@pytest.mark.parametrize("shape", [(2, 20, 4, 40, "float32"), (1, 128, 1, 128, "bfloat16")])
def test_the_delta_rule_in_chunks_equals_it_row_by_row(shape):
    assert delta_error(*shape) < TOLERANCE[shape[-1]]


def test_the_delta_rule_is_stable_when_every_key_is_the_same_and_nothing_fades():
    def repeat(qkv, gates):
        qkv[:, :32], gates[:] = 1, (20, -40)

    assert delta_error(1, 16, 1, 16, "float32", repeat) < TOLERANCE["float32"]
