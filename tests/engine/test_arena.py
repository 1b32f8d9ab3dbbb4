from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from brim.ops.arena import lifetimes, place
from brim.ops.buffers import Limits
from brim.ops.cpu.layout import CpuLayout
from brim.ops.opset import operands
from brim.ops.parameters import Matrix, Part
from brim.ops.recorder import record

LIMITS = Limits(64, 8, 256, 5, 32, 16, 100)


class Web:
    """Each layer reads some earlier layer's output, and may add to another's."""

    vocab_size = 100
    tower = None

    def __init__(self, layers):
        self.layers = layers

    def body(self, ops, batch):
        made = [ops.embed(batch, Matrix((Part("table", 100),), 40))]
        for i, (source, width, residual) in enumerate(self.layers):
            x, onto = made[source % len(made)], None if residual is None else made[residual]
            weight = Matrix((Part(str(i), onto.width if onto else width),), x.width)
            made.append(ops.linear(x, weight, residual=onto))
        return made[-1]

    def head(self, ops, hidden, rows):
        return ops.linear(hidden, Matrix((Part("head", 100),), hidden.width), rows=rows)


layers = st.tuples(st.integers(0, 20), st.integers(1, 900), st.none() | st.integers(-1, 0))


@settings(derandomize=True, deadline=None)
@given(st.lists(layers, max_size=12))
def test_nothing_that_is_live_at_the_same_time_overlaps(layers):
    recording = record(Web(layers), LIMITS)
    arena, lives = place(recording, CpuLayout(2)), lifetimes(recording)
    ops = [op for program in recording.programs for op in program.ops]

    for time, op in enumerate(ops):
        assert all(time in lives.get(operand, [time]) for operand in operands(op))
        spans = [
            (at.offset_bytes, at.offset_bytes + at.tensor.size_bytes)
            for owner, places in arena.places.items()
            if time in lives.get(owner, [time])
            for at in places.values()
        ]
        assert all(a[1] <= b[0] or b[1] <= a[0] for a, b in combinations(spans, 2))
        assert max(stop for _, stop in spans) <= arena.size_bytes(1)


def test_the_hidden_states_outlast_every_tile_of_the_head():
    recording = record(Web([]), LIMITS)

    assert lifetimes(recording)[recording.body.ops[-1].out] == range(4)


def test_a_deeper_model_needs_no_more_workspace():
    shallow, deep = (
        place(record(Web([(-1, 300, None), (-1, 40, 0)] * depth), LIMITS), CpuLayout(2))
        for depth in (3, 30)
    )

    assert deep.workspace_bytes == shallow.workspace_bytes > 0
