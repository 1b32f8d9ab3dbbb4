from dataclasses import replace

import numpy as np
import pytest

from brim.ops.buffers import Buffer, Extent
from brim.ops.opset import Collective
from brim.ops.parameters import Constant, Matrix, Norm, Part, Vector
from tests.cuda.rig import ON_GPU, TOLERANCE, Rig, error, floats, step_inputs

RMS = Norm(Vector("gain", 150), 1e-6)
LAYER = Norm(Vector("gain", 150), 1e-6, Vector("shift", 150))


@pytest.mark.parametrize("norm", [None, RMS, LAYER])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gathered_rows_lie_end_to_end_and_missing_ones_are_zeros(norm, dtype):
    rig, source, rows = Rig(), Buffer(Extent.MASKS, 150), Buffer(Extent.TOKENS, 3, "int32")
    out = rig.ops.gather(source, rows, norm, width=500)
    rig.start([source, rows], [out], dtype)

    given = {source: floats(0, 9, 150) + 2, rows: np.int32([[8, 0, 0], [-1, 3, -7]])}
    got, expected = (results[out][:, :450] for results in rig.run(given))

    assert error(got, expected) < TOLERANCE[dtype]
    assert not got[1, :150].any()


def test_a_norm_alone_keeps_its_rows_in_place():
    rig, x = Rig(), Buffer(Extent.TOKENS, 150, "float32")
    out = rig.ops.norm(x, LAYER)
    rig.start([x], [out])
    got, expected = rig.run({x: floats(0, 5, 150) + 30})
    assert error(got[out], expected[out]) < TOLERANCE["float32"]


@pytest.mark.parametrize("width", [100, 150, 200])
def test_scattering_writes_what_fits_and_nothing_else(width):
    rig, rows = Rig(), Buffer(Extent.TOKENS, 1, "int32")
    x, out = Buffer(Extent.TOKENS, width), Buffer(Extent.MASKS, 150)
    rig.ops.scatter(x, rows, out)
    rig.start([x, rows, out], [out], "float16")
    got, expected = rig.run(
        {x: floats(0, 2, width), rows: np.int32([4, 1]), out: floats(1, 6, 150)}
    )
    assert (got[out] == expected[out]).all()


@pytest.mark.parametrize(
    ("width", "norm", "gate_width", "activation", "others"),
    [
        (1500, RMS, 1500, "silu", False),
        (150, LAYER, 0, None, True),
        (1100, None, 1, "sigmoid", True),
        (40, None, 40, None, False),
    ],
)
def test_a_blend_takes_any_of_its_operands(width, norm, gate_width, activation, others):
    rig, x, base = Rig(), Buffer(Extent.TOKENS, width), Buffer(Extent.TOKENS, width, "float32")
    gate = Buffer(Extent.TOKENS, gate_width or 1)
    more = {"base": base, "gain": Vector("last", width), "scale": 0.3} if others else {}
    more |= {"gate": gate, "activation": activation} if gate_width else {}
    out = rig.ops.blend(x, norm=norm, **more)
    rig.start([x, base, gate], [out], "bfloat16")
    got, expected = rig.run({b: floats(i, 3, b.width) for i, b in enumerate((x, base, gate))})
    assert error(got[out], expected[out]) < TOLERANCE["float32" if others else "bfloat16"]


def test_a_blend_centres_then_clips_and_keeps_a_nan():
    rig, x = Rig(), Buffer(Extent.TOKENS, 3, "float32")
    bounds = Constant((-0.5, -np.inf, 0.0)), Constant((0.5, 0.0, np.inf))
    out = rig.ops.blend(x, gain=Vector("gain", 3), scale=2.0)
    rig.ops.recorded[-1] = replace(rig.ops.recorded[-1], centre=Vector("centre", 3), bounds=bounds)
    rig.start([x], [out])
    values = floats(0, 20, 3)
    values[0] = np.nan
    got, expected = rig.run({x: values})
    np.testing.assert_allclose(got[out], expected[out], atol=1e-6)


def test_a_collective_sees_the_rows_in_use_between_graphs_and_nothing_of_the_warm_up():
    rig, seen = Rig(), []
    x = rig.ops.embed(rig.batch, Matrix((Part("table", 64),), 40))
    rig.ops.recorded.append(Collective("double", (x,)))
    out = rig.ops.linear(x, Matrix((Part("a", 24),), 40))

    def communicate(op, views):
        seen.append(tuple(views[0].shape))
        views[0] *= 2

    rig.start(rig.recording.body.inputs, [out], blocks=3, communicate=communicate)
    got, expected = rig.run(step_inputs(rig.recording, [([i + 5], 0, [i]) for i in range(3)]))
    idle, _ = rig.run({})

    assert error(got[out], expected[out]) < TOLERANCE["float32"]
    assert seen == [(3, 40), (3, 40), (0, 40), (0, 40)] and not len(idle[out])
    assert ON_GPU or rig.device.replays == 2
