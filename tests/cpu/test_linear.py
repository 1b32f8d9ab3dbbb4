import numpy as np
import pytest

from brim.ops.buffers import Buffer, Extent
from brim.ops.parameters import Form, Matrix, Norm, Part, Vector
from tests.cpu.rig import VOCAB, RandomSource, Rig, matrix, words

pytestmark = pytest.mark.usefixtures("level")
EVERY_TILE_HEIGHT = [{rows: words(rows, rows)} for rows in (1, 2, 3, 5, 7, 9, 13, 17, 300)]
BFLOAT16_STEP = 2**-8
ON_LOAD = {"int8": 0.02, "int10": 0.004}


def mlp(width, inner, form):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, width), scale=3.0)
        gate_up = Matrix((Part("gate", inner), Part("up", inner)), width, True, True, form)
        y = ops.linear(x, gate_up, norm=Norm(Vector("gain", width), 1e-5))
        return ops.linear(y, matrix("down", width, inner, form=form), scale=0.5, residual=x)

    return body


def stacked(width, form, first=50):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, width))
        return ops.linear(x, Matrix((Part("a", first), Part("b", 21)), width, form=form))

    return body


@pytest.mark.parametrize("dtype", [np.uint16, np.float16, np.float32])
@pytest.mark.parametrize(("width", "inner"), [(64, 128), (1176, 3420), (7, 45)])
def test_any_shape_and_checkpoint_type_is_finer_than_bfloat16(width, inner, dtype):
    rig = Rig(mlp(width, inner, Form()), source=RandomSource(dtype))

    assert rig.worst_error(EVERY_TILE_HEIGHT) < BFLOAT16_STEP / 2


@pytest.mark.parametrize(
    "form",
    [
        Form("int4", 32, offsets=True),
        Form("int4", 128, shuffled=True),
        Form("int8", 48, offsets=True, shuffled=True),
        Form("int4", 8, offsets=True),
        Form("int8", 20, offsets=True, shuffled=True),
        Form("int8"),
        Form("fp8"),
        Form("fp8", 128),
        Form("fp4", 32),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [256, 200])
def test_a_checkpoints_codes_are_multiplied_as_their_float_values(form, width):
    assert Rig(stacked(width, form)).worst_error(EVERY_TILE_HEIGHT) < BFLOAT16_STEP / 2
    assert Rig(mlp(width, 90, form)).worst_error(EVERY_TILE_HEIGHT) < BFLOAT16_STEP


def unrounded(rig):
    """The reference, with the floats that a matrix was rounded from on loading."""
    exact, weight = rig.reference(), rig.recording.body.ops[-1].weight
    if weight.form.on_load:
        floats = [rig.source.floats(weight, part, 0, part.outputs) for part in weight.parts]
        exact.weights[weight] = np.vstack(floats)
    return exact


@pytest.mark.parametrize(
    ("form", "width"),
    [
        (Form("int4", 32, offsets=True), 200),
        (Form("int10", on_load=True), 200),
        (Form(), 4200),
        (Form("int4", 48, offsets=True), 16500),
        (Form("int8"), 8300),
        (Form("int10", on_load=True), 6700),
        (Form("int8", on_load=True), 8300),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_however_its_panels_are_cut_and_decoded(form, width):
    rig, tokens = Rig(stacked(width, form, 300)), words(300)
    bound = ON_LOAD[form.code] if form.on_load else BFLOAT16_STEP / 2

    alone = np.vstack([rig.run(rig.inputs({0: [token]})) for token in tokens[:40]])

    for rows in 15, 40, 300:
        assert np.array_equal(rig.run(rig.inputs({rows: tokens[:rows]}))[:40], alone[:rows])
    assert rig.worst_error([{"all": tokens}], unrounded(rig)) < bound


@pytest.mark.parametrize(("code", "bound"), ON_LOAD.items())
def test_rounding_on_load_costs_what_its_bits_suggest(code, bound):
    rig = Rig(stacked(200, Form(code, on_load=True)))

    assert rig.worst_error(EVERY_TILE_HEIGHT, unrounded(rig)) < bound


def test_the_largest_possible_sums_do_not_overflow():
    class Parallel(RandomSource):
        def floats(self, matrix, part, start, stop):
            return np.full((stop - start, matrix.inputs), -3, np.float32)

    for form in Form(), Form("int10", on_load=True):
        assert Rig(stacked(16384, form), source=Parallel()).worst_error([{0: [1]}]) < 0.004


def test_embedding_rows_may_be_supplied_from_outside():
    supplied = Buffer(Extent.TOKENS, 40)
    rig = Rig(lambda ops, batch: ops.embed(batch, matrix("table", VOCAB, 40), 2.0, supplied))
    rig.cpu.memory.view(supplied)[:2, :40] = rows = np.arange(80).reshape(2, 40)

    out = rig.run(rig.inputs({0: [VOCAB + 1, 5, VOCAB]}))

    assert (out[[2, 0]] == rows).all()
    table = rig.recording.body.ops[0].table
    assert out[1] == pytest.approx(2 * rig.source.floats(table, table.parts[0], 5, 6)[0], abs=1e-3)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "tanh"])
def test_layer_norm_and_each_activation_match_the_reference(activation):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, 75), scale=20.0)
        norm = Norm(Vector("gain", 75), 1e-5, Vector("shift", 75))
        weight = matrix("up", 41, 75, bias=True)
        return ops.linear(x, weight, norm=norm, scale=3.0, activation=activation)

    assert Rig(body).worst_error(EVERY_TILE_HEIGHT) < BFLOAT16_STEP / 8


@pytest.mark.parametrize("gated", [False, True])
def test_an_addend_comes_before_the_gate(gated):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, 75), scale=5.0)
        pair = Matrix((Part("gate", 45), Part("up", 45)), 75, gated=gated)
        return ops.linear(x, pair, scale=2.0, addend=ops.linear(x, matrix("extra", 90, 75)))

    assert Rig(body).worst_error(EVERY_TILE_HEIGHT) < BFLOAT16_STEP / 2


@pytest.mark.parametrize("shift", [None, Vector("shift", 75)], ids=["rms", "layer"])
def test_rows_are_added_normed_and_gathered(shift):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, 75))
        x = ops.add_rows(x, matrix("places", 300, 75), batch.positions)
        x = ops.norm(x, Norm(Vector("gain", 75), 1e-5, shift))
        return ops.gather(x, batch.positions)

    assert Rig(body).worst_error(EVERY_TILE_HEIGHT) < BFLOAT16_STEP / 8


@pytest.mark.parametrize(("run", "gates", "activation"), [(75, 1, "sigmoid"), (15, 75, "silu")])
def test_a_blend_norms_gates_adds_and_scales(run, gates, activation):
    def body(ops, batch):
        x = ops.embed(batch, matrix("table", VOCAB, 75), scale=9.0)
        return ops.blend(
            ops.embed(batch, matrix("other", VOCAB, 75)),
            norm=Norm(Vector("norm", run), 1e-5),
            gate=ops.linear(x, matrix("gate", gates, 75)),
            activation=activation,
            base=ops.blend(x, scale=0.5),
            gain=Vector("gain", 75),
        )

    assert Rig(body).worst_error(EVERY_TILE_HEIGHT) < BFLOAT16_STEP / 2
