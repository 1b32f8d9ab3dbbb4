import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.ops.buffers import Buffer, Extent, Routes
from brim.ops.opset import Experts, Routing
from brim.ops.parameters import Form, Matrix, Norm, Part, Stack, Vector
from tests.cuda.rig import TOLERANCE, RandomSource, Rig, error, floats
from tests.cuda.test_linear import FORMS


def stack(name, count, inputs, outputs, form=FORMS[0], gated=False, bias=False):
    def parts(i):
        return tuple(Part(f"{name}.{i}.{half}", outputs) for half in range(1 + gated))

    return Stack(tuple(Matrix(parts(i), inputs, bias, gated, form) for i in range(count)))


class Layer:
    """Experts `first` to `first + 2`, of `width` inputs and 40 hidden values."""

    def __init__(
        self, rows, chosen, form=FORMS[0], dtype="float16", *, first=0, gated=True, norm=False,
        accumulate=False, in_place=False, capability=86, width=140, bias=False, gate=None,
    ):  # fmt: skip
        self.rig, self.x = Rig(tokens=rows), Buffer(Extent.POOLED, width)
        shape = Extent.POOLED, chosen
        self.routes = Routes(Buffer(*shape, "int32"), Buffer(*shape, "float32"))
        self.out = self.x if in_place else Buffer(Extent.POOLED, width)
        self.up = stack("up", 3, width, 40, form, gated, bias)
        down = stack("down", 3, 40, width, form, bias=bias)
        gain = Norm(Vector("gain", width), 1e-6) if norm else None
        op = Experts(self.x, gain, self.routes, self.up, down, first, accumulate, self.out, gate)
        self.rig.ops.recorded.append(op)
        inputs = dict.fromkeys([self.x, self.out, *vars(self.routes).values()])
        self.rig.start(inputs, [self.out], dtype, capability=capability)

    def inputs(self, experts):
        experts, rows = np.int32(experts), len(experts)
        shares = np.random.default_rng(0).uniform(0.5, 1, experts.shape).astype(np.float32)
        given = {
            self.out: floats(1, rows, self.x.width) / 64,
            self.x: floats(0, rows, self.x.width),
        }
        return given | {self.routes.experts: experts, self.routes.weights: shares}

    def error(self, experts):
        got, expected = self.rig.run(self.inputs(experts))
        return error(got[self.out], expected[self.out])


def spread(rows, chosen, experts=3):
    return np.random.default_rng(rows).random((rows, experts)).argsort()[:, :chosen]


@pytest.mark.parametrize("form", FORMS, ids=lambda f: f"{f.code}-{f.group}")
def test_experts_multiply_in_every_form(form):
    assert Layer(9, 2, form, "float32", norm=True).error(spread(9, 2)) < TOLERANCE["float32"]


@pytest.mark.parametrize("rows", [17, 48, 129, 1100])
def test_all_rows_may_choose_one_expert_in_any_tiling(rows):
    assert Layer(rows, 1).error(np.full((rows, 1), 2)) < TOLERANCE["float16"]


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    rows=st.sampled_from([1, 16, 33]),
    chosen=st.sampled_from([3, 4]),
    dtype=st.sampled_from(list(TOLERANCE)),
    first=st.sampled_from([0, 1, 2]),
    options=st.fixed_dictionaries(
        dict.fromkeys(("gated", "norm", "accumulate", "in_place"), st.booleans())
    ),
)
def test_any_routes_to_a_share_of_the_experts_match(rows, chosen, dtype, first, options):
    layer = Layer(33, chosen, dtype=dtype, first=first, **options)
    assert layer.error(spread(rows, chosen, 5)) < TOLERANCE[dtype]


@pytest.mark.parametrize("gate", [None, "gelu_tanh", "clamped"])
def test_few_routes_split_their_inputs_and_add_each_bias_once(gate):
    layer = Layer(8, 2, dtype="float32", gated=bool(gate), width=2100, bias=True, gate=gate)
    assert layer.error(spread(3, 2)) < TOLERANCE["float32"]


def test_rows_that_go_nowhere_give_zeros_whatever_they_hold():
    layer = Layer(4, 2, first=3, norm=True, in_place=True)
    inputs = layer.inputs([[-1, -1], [3, 5], [2, 6]])
    inputs[layer.x][0] = inputs[layer.routes.weights][0] = np.nan
    got, expected = (results[layer.out] for results in layer.rig.run(inputs))
    assert not got[[0, 2]].any() and error(got[1], expected[1]) < TOLERANCE["float16"]


@pytest.mark.parametrize("group", [0, 128])
def test_experts_round_both_their_inputs_to_fp8_on_cards_that_can(group):
    layer = Layer(20, 2, Form("fp8", group, coarse_inputs=True), norm=True, capability=90)
    found = layer.error(spread(20, 2))
    assert found < 2**-3 and (found > TOLERANCE["float16"]) == (layer.rig.device.capability >= 89)


def test_a_reloaded_matrix_reaches_later_runs_only():
    class Doubled(RandomSource):
        def floats(self, *where):
            return 2 * super().floats(*where)

    layer = Layer(3, 1, gated=False, dtype="float32")
    backend, body, inputs = layer.rig.cuda, layer.rig.recording.body, layer.inputs([[0], [1], [2]])
    before = backend.run(body, inputs)
    backend.reload(layer.up, 1, Doubled())
    after = backend.run(body, inputs)
    assert (after()[layer.out] == before()[layer.out] * [[1], [2], [1]]).all()


@pytest.mark.parametrize(
    ("form", "rest", "rows"), [(FORMS[0], 6, 1), (FORMS[0], 0, 257), (FORMS[2], 16, 17)]
)
def test_each_head_takes_its_own_matrix_and_keeps_the_rest(form, rest, rows):
    rig, x = Rig(tokens=rows), Buffer(Extent.TOKENS, 3 * (96 + rest))
    out = rig.ops.per_head(x, stack("heads", 3, 96, 70, form))
    rig.start([x], [out], "bfloat16")
    got, expected = rig.run({x: floats(0, rows, x.width)})
    assert error(got[out], expected[out]) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (64, Routing(6)),
        (5, Routing(5, normalise=True, gains=Vector("gains", 5))),
        (160, Routing(6, groups=8, chosen_groups=3, scale=16.0)),
        (256, Routing(8, "sigmoid", Vector("bias", 256), 8, 4, 2, True, 2.5)),
        (15, Routing(4, "sigmoid", None, 3, 2, 2)),
    ],
)
def test_routes_match_through_ties_and_stay_in_range_for_nans(experts, routing):
    rig, logits = Rig(), Buffer(Extent.TOKENS, experts, "float32")
    routes = rig.ops.route(logits, routing)
    rig.start([logits], vars(routes).values())
    values = floats(0, 8, experts)
    values[0], values[1], values[2:4] = np.nan, 0, values[2:4].round()

    got, expected = rig.run({logits: values})

    assert (got[routes.experts][1:] == expected[routes.experts][1:]).all()
    assert error(got[routes.weights][1:], expected[routes.weights][1:]) < TOLERANCE["float32"]
    assert len(set(got[routes.experts][0]) & set(range(experts))) == routing.chosen
    assert np.isnan(got[routes.weights][0]).all()
