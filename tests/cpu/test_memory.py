import numpy as np
import pytest

from brim.engine.core import Engine
from brim.engine.messages import Sampling, Submit
from brim.ops.buffers import Buffer, KVCache
from brim.ops.cpu.threads import Table
from brim.ops.opset import Routing, operands
from brim.ops.parameters import Constant, Form, Matrix, Norm, Part, Stack, Vector
from tests.cpu.rig import BLOCKS, VOCAB, Rig, matrix, words


def odd_layer(form):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, 75))
        angles = ops.angles(batch.positions, Constant((1.0, 0.1, 0.01)))
        qkv = ops.linear(x, matrix("qkv", 170, 75, form=form), norm=Norm(Vector("gain", 75), 1e-5))
        y = ops.attention(qkv, batch, KVCache(2, 18, 13), heads=6, scale=1.0, angles=angles)
        pair = Matrix((Part("gate", 75), Part("up", 75)), 78, gated=True, form=form)
        x = ops.linear(y, pair, residual=x)
        routes = ops.route(ops.linear(x, matrix("router", 3, 75), precise=True), Routing(2))
        up = Stack(tuple(matrix(f"up{i}", 9, 75, form=form) for i in range(3)))
        down = Stack(tuple(matrix(f"down{i}", 75, 9, form=form) for i in range(3)))
        x = ops.experts(x, routes, up, down, residual=x)
        x = ops.per_head(x, Stack(tuple(matrix(f"head{i}", 17, 21) for i in range(3))))
        return ops.norm(x, Norm(Vector("last", 63), 1e-5, Vector("shift", 63)))

    return body


class Watched:
    """Runs one op at a time, and checks that it changed no byte but those of its own tensors."""

    steps_in_flight = 1

    def __init__(self, rig):
        self.rig, self.rest, self.ops_run = rig, rig.cpu.rest, 0
        rig.cpu.pool.run, self._run = self._run_each_op, rig.cpu.pool.run

    def run(self, program, inputs):
        self.program = program
        return self.rig.cpu.run(program, inputs)

    def _run_each_op(self, table):
        cpu, arena = self.rig.cpu, self.rig.arena
        for op in self.program.ops:
            before = cpu.memory.bytes.copy()
            self._run(Table(cpu.library, cpu.calls[op]))
            changed = before != cpu.memory.bytes
            for owner in op, *operands(op):
                for at in arena.places[owner].values():
                    start, size = at.offset_bytes, at.tensor.size_bytes
                    if start >= arena.size_bytes(0):
                        for block in range(BLOCKS):
                            changed[start + block * arena.block_bytes :][:size] = False
                    elif owner is op or isinstance(owner, Buffer):
                        changed[start : start + size] = False
            assert not changed.any(), f"{type(op).__name__} wrote to {np.flatnonzero(changed)[:4]}"
            self.ops_run += 1


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize(
    ("form", "cache"),
    [
        (Form(), "auto"),
        (Form("int8", on_load=True), "int8"),
        (Form("int4", 32, shuffled=True), "auto"),
    ],
    ids=["16 bits", "8 bits", "4 bits"],
)
def test_no_op_writes_outside_its_planned_bytes_at_the_limits(form, cache):
    rig = Rig(odd_layer(form), threads=3, cache=cache, guard_bytes=256)
    watched = Watched(rig)
    engine = Engine(watched, rig.recording, BLOCKS)
    everything = Sampling(
        max_tokens=2,
        top_k=VOCAB - 1,
        top_p=0.999,
        repetition_penalty=1.2,
        logit_bias=dict.fromkeys(range(VOCAB), 1.0),
        allowed_token_ids=list(range(VOCAB)),
        logprobs=VOCAB,
    )
    scored = Sampling(max_tokens=1, prompt_logprobs=VOCAB)
    engine.submit(Submit(0, np.int32(words(698)).tobytes(), everything, n=6))
    engine.submit(Submit(1, np.int32(words(30)).tobytes(), scored))

    finishes = []
    while engine.busy:
        finishes += [output.finish for output in engine.step().outputs if output.finish]

    assert finishes == ["length"] * 7
    assert watched.ops_run > 50
