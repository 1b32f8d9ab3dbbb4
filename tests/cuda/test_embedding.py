import numpy as np
import pytest

from brim.ops.buffers import Buffer, Extent
from brim.ops.parameters import Constant, Form, Matrix, Part
from tests.cuda.rig import TOLERANCE, Rig, error, floats, step_inputs


@pytest.mark.parametrize(
    "form", [Form(), Form("int8"), Form("fp8", 128), Form("int4", 32, True, True)], ids=str
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_come_from_the_table_or_from_those_supplied(form, dtype):
    rig, supplied = Rig(), Buffer(Extent.MASKS, 150)
    out = rig.ops.embed(rig.batch, Matrix((Part("table", 64),), 150, form=form), 2.5, supplied)
    rig.start([*rig.recording.body.inputs, supplied], [out], dtype, blocks=2)
    inputs = step_inputs(rig.recording, [([0, 63, 64, 5, 66, 5, 9, 8, 7], 0, [1])])
    inputs[rig.batch.slots][3] = -1

    got, expected = rig.run(inputs | {supplied: floats(0, 3, 150)})

    assert error(got[out], expected[out]) < TOLERANCE[dtype]


@pytest.mark.parametrize("half", [3, 64, 96])
def test_angles_are_right_far_into_a_context(half):
    rig = Rig()
    frequencies = Constant(tuple(np.float32(1e6 ** -(np.arange(half) / half)).tolist()))
    out = rig.ops.angles(rig.batch.positions, frequencies, 1.2)
    rig.start([rig.batch.positions], [out])

    got, expected = rig.run({rig.batch.positions: np.int32([0, 1, 1000, 131071, 1_000_000])})

    assert error(got[out], expected[out]) < 1e-6
