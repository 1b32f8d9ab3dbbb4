from dataclasses import replace

import numpy as np
import pytest

from brim.ops.opset import Collective, Routing
from brim.ops.parameters import Form, Matrix, Norm, Part, Stack, Vector
from tests.cpu.rig import VOCAB, RandomSource, Rig, matrix, words

pytestmark = pytest.mark.usefixtures("level")
STEPS = [{rows: words(rows, rows)} for rows in (1, 2, 7, 40, 320)]
WIDTH, INNER, EXPERTS = 75, 40, 12
TOP_THREE = Routing(3)


def experts(routing=TOP_THREE, held=range(EXPERTS), form=None, gate=None):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, WIDTH), scale=5.0)
        logits = ops.embed(batch, matrix("logits", VOCAB, EXPERTS), scale=5.0)
        pairs = ((Part(f"gate{i}", INNER), Part(f"up{i}", INNER)) for i in held)
        options = {"form": form or Form(), "bias": gate == "clamped"}
        up = tuple(Matrix(pair, WIDTH, gated=True, **options) for pair in pairs)
        down = tuple(matrix(f"down{i}", WIDTH, INNER, **options) for i in held)
        norm = Norm(Vector("gain", WIDTH), 1e-5)
        ops.experts(x, ops.route(logits, routing), Stack(up), Stack(down), norm=norm, residual=x)
        ops.recorded[-1] = replace(ops.recorded[-1], first=held.start, gate=gate)
        return x

    return body


@pytest.mark.parametrize(
    "routing",
    [
        Routing(1),
        Routing(4, normalise=True, gains=Vector("gains", EXPERTS)),
        Routing(3, groups=4, chosen_groups=2, scale=16.0),
        Routing(4, "sigmoid", Vector("bias", EXPERTS), 3, 2, 2, normalise=True, scale=2.5),
    ],
    ids=["one", "normalised", "grouped", "biased"],
)
def test_each_router_chooses_and_weighs_as_the_reference(routing):
    assert Rig(experts(routing)).worst_error(STEPS) < 2**-9


def test_experts_may_have_biases_and_a_clamped_gate():
    class Large(RandomSource):
        def floats(self, matrix, part, start, stop):
            return super().floats(matrix, part, start, stop) * 4

    assert Rig(experts(gate="clamped"), source=Large()).worst_error(STEPS) < 2**-9


def test_a_rank_computes_only_the_experts_that_it_holds():
    assert Rig(experts(held=range(5, 9))).worst_error(STEPS) < 2**-9


def test_a_full_step_may_choose_the_same_experts():
    assert Rig(experts()).worst_error([{0: [7] * 320}]) < 2**-9


def test_each_expert_has_its_own_order_of_inputs():
    class Shuffled(RandomSource):
        def order(self, matrix):
            return self._random(matrix.parts[0].name).permutation(matrix.inputs).astype(np.int32)

    rig = Rig(experts(form=Form("int4", 32, shuffled=True)), source=Shuffled())

    assert rig.worst_error(STEPS) < 2**-8


def test_a_rows_bits_do_not_depend_on_who_shares_its_experts():
    alone, crowded = Rig(experts(), threads=1), Rig(experts(), threads=3)

    row = alone.run(alone.inputs({0: [9]}))[0]

    assert np.array_equal(crowded.run(crowded.inputs({0: [*words(200), 9]}))[-1], row)


def test_one_matrix_of_a_stack_can_be_replaced():
    class Zeros(RandomSource):
        def floats(self, matrix, part, start, stop):
            return super().floats(matrix, part, start, stop) * 0

    rig, without = Rig(experts()), Rig(experts(held=range(1, EXPERTS)))

    rig.cpu.reload(rig.recording.body.ops[-1].down, 0, Zeros())

    inputs = {0: words(50)}
    assert np.array_equal(rig.run(rig.inputs(inputs)), without.run(without.inputs(inputs)))


@pytest.mark.parametrize(("inputs", "outputs", "rest"), [(128, 512, 64), (21, 9, 0), (8, 40, 6)])
def test_each_head_has_a_matrix_of_its_own(inputs, outputs, rest):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, 5 * (inputs + rest)))
        return ops.per_head(x, Stack(tuple(matrix(f"h{i}", outputs, inputs) for i in range(5))))

    assert Rig(body).worst_error(STEPS) < 2**-9


def test_a_collective_changes_rows_in_place_between_two_ops():
    def body(ops, batch, exchanges):
        x = ops.embed(batch, matrix("table", VOCAB, WIDTH), scale=4.0 ** (1 - exchanges))
        ops.recorded += [Collective("double", (x,)) for _ in range(2 * exchanges)]
        return ops.linear(x, matrix("next", 20, WIDTH))

    def communicate(op, views):
        assert (op.kind, views[0].shape) == ("double", (3, WIDTH))
        views[0][:] *= 2

    rig = Rig(lambda *args: body(*args, 1), communicate=communicate)
    plain = Rig(lambda *args: body(*args, 0))

    inputs = {0: words(3)}
    assert np.array_equal(rig.run(rig.inputs(inputs)), plain.run(plain.inputs(inputs)))
