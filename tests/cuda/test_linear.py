from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.ops.buffers import Buffer, Extent
from brim.ops.opset import Activation
from brim.ops.parameters import Form, Matrix, Norm, Part, Vector
from tests.cuda.rig import TOLERANCE, RandomSource, Rig, error, floats

FORMS = [
    Form(),
    Form("int4", 128, offsets=True),
    Form("int4", 32, offsets=True, shuffled=True),
    Form("int4", 24),
    Form("int4", offsets=True),
    Form("int8"),
    Form("int8", 64, offsets=True),
    Form("int8", 256, coarse_inputs=True),
    Form("fp8"),
    Form("fp8", 128),
    Form("fp4", 32),
]
FLAGS = "bias", "gated", "norm", "centred", "added", "residual", "picked", "precise"


def linear_error(
    form, dtype, counts, inputs, outputs, *, bias=False, gated=False, norm=False, residual=False,
    picked=False, precise=False, scale=1.0, capability=90, centred=False, added=False,
    activation=None,
):  # fmt: skip
    rig = Rig(tokens=max(counts))
    x, picks = Buffer(Extent.TOKENS, inputs), Buffer(Extent.TOKENS, 1, "int32")
    parts = Part("a", outputs), Part("b", outputs if gated else 3)
    width = outputs if gated else outputs + 3
    earlier = Buffer(Extent.TOKENS, width, "float32" if precise else "activation")
    matrix, shift = Matrix(parts, inputs, bias, gated, form), Vector("shift", inputs)
    addend = Buffer(Extent.TOKENS, matrix.outputs)
    out = rig.ops.linear(
        x,
        matrix,
        rows=picks if picked else None,
        norm=Norm(Vector("gain", inputs), 1e-5, shift if centred else None) if norm else None,
        scale=scale,
        activation=activation,
        addend=addend if added else None,
        residual=earlier if residual else None,
        precise=precise,
    )
    rig.start([x, picks, earlier, addend], [out], dtype, capability=capability)
    errors = []
    for rows in counts:
        order = np.random.default_rng(rows).integers(0, rows, rows, np.int32)
        given = {x: floats(rows, rows, inputs), picks: order, earlier: floats(1, rows, width)}
        got, expected = rig.run(given | {addend: floats(2, rows, addend.width)})
        errors.append(error(got[out], expected[out]))
    return np.max(errors)


@pytest.mark.parametrize("form", FORMS, ids=lambda f: f"{f.code}-{f.group}")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_form_multiplies_at_the_edges_of_every_tiling(form, dtype):
    assert linear_error(form, dtype, [1, 17, 257], 523, 62, bias=True) < TOLERANCE[dtype]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(list(TOLERANCE)),
    rows=st.sampled_from([1, 16, 33, 257]),
    inputs=st.sampled_from([40, 64, 129, 600]),
    outputs=st.sampled_from([29, 61, 70]),
    scale=st.sampled_from([1.0, 0.3]),
    options=st.fixed_dictionaries(
        dict.fromkeys(FLAGS, st.booleans()) | {"activation": st.sampled_from([None, "gelu_tanh"])}
    ),
)
def test_any_mix_of_arguments_matches(form, dtype, rows, inputs, outputs, scale, options):
    rows = min(rows, 33) if dtype == "float32" else rows  # it has one tiling
    found = linear_error(form, dtype, [rows], inputs, outputs, scale=scale, **options)
    assert found < TOLERANCE[dtype]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("residual", [False, True])
def test_every_call_of_cublas_matches(bias, gated, residual):
    options = {"bias": bias, "gated": gated, "residual": residual, "scale": 0.5}
    assert linear_error(Form(), "bfloat16", [1, 9], 72, 45, **options) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("activation", get_args(Activation))
def test_each_activation_follows_the_bias_the_addend_and_the_scale(activation):
    options = dict.fromkeys(("bias", "added", "norm", "centred", "residual"), True)
    found = linear_error(Form(), "float32", [3], 200, 45, scale=2, activation=activation, **options)
    assert found < TOLERANCE["float32"]


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("capability", [86, 89])
def test_fp8_inputs_are_rounded_as_torch_rounds_them_on_cards_that_can(group, capability):
    rig, x = Rig(tokens=260), Buffer(Extent.TOKENS, 600)
    matrix = Matrix((Part("a", 70),), 600, form=Form("fp8", group, coarse_inputs=True))
    out = rig.ops.linear(x, matrix)
    rig.start([x], [out], "float16", capability=capability)
    read = RandomSource().codes(matrix, matrix.parts[0], 0, 70)
    weight = torch.from_numpy(read.codes).view(torch.float8_e4m3fn).float().numpy()
    weight *= np.repeat(read.scales, group or 600, axis=1)[:, :600]

    for rows in 1, 20, 260:
        values = seen = floats(rows, rows, 600)
        values[:, 0], values[:, 1:50] = 7.0, values[:, 1:50] / 4096  # a scale of 1/64; subnormals
        values[:] = values.astype(np.float16)
        if rig.device.capability >= 89:
            seen = torch.from_numpy(values * 64).to(torch.float8_e4m3fn).float().numpy() / 64
        got = rig.cuda.run(rig.recording.body, {x: values})()[out]
        assert error(got, seen @ weight.T) < TOLERANCE["float16"]
