import numpy as np
import pytest

from brim.ops.buffers import Buffer, Extent
from brim.ops.parameters import Constant, Matrix, Part
from tests.cuda.rig import TOLERANCE, Rig, error, floats, step_inputs


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_come_from_the_table_or_from_those_supplied(dtype):
    rig, supplied = Rig(), Buffer(Extent.MASKS, 150)
    out = rig.ops.embed(rig.batch, Matrix((Part("table", 64),), 150), 2.5, supplied)
    rig.start([*rig.recording.body.inputs, supplied], [out], dtype, blocks=2)
    inputs = step_inputs(rig.recording, [([0, 63, 64, 5, 66, 5, 9, 8, 7], 0, [1])])
    inputs[rig.batch.slots][3] = -1

    got, expected = rig.run(inputs | {supplied: floats(0, 3, 150)})

    assert error(got[out], expected[out]) < TOLERANCE[dtype]


def test_with_no_rows_supplied_an_id_past_the_table_is_token_zero():
    rig = Rig()
    out = rig.ops.embed(rig.batch, Matrix((Part("table", 64),), 150))
    rig.start(rig.recording.body.inputs, [out])
    got = rig.run(step_inputs(rig.recording, [([0, 64, 900], 0, [0])]))[0][out]
    assert got.any() and (got == got[0]).all()


def test_rows_of_a_table_are_added_by_one_column_of_ids():
    rig, x, ids = Rig(), Buffer(Extent.TOKENS, 150), Buffer(Extent.TOKENS, 3, "int32")
    rig.ops.add_rows(x, Matrix((Part("table", 40),), 150), ids, 1)
    rig.start([x, ids], [x], "float16")

    got, expected = rig.run(
        {x: floats(0, 11, 150), ids: np.arange(33, dtype=np.int32).reshape(11, 3)}
    )

    assert error(got[x], expected[x]) < TOLERANCE["float16"]


@pytest.mark.parametrize("axes", [None, Constant((0.0, 2.0, 2.0, 1.0, 0.0))])
def test_each_frequency_takes_its_own_axis_of_the_positions(axes):
    rig, positions = Rig(), Buffer(Extent.TOKENS, 3, "int32")
    out = rig.ops.angles(positions, Constant((1.0, 0.5, 0.3, 0.2, 0.1)), axes=axes)
    rig.start([positions], [out])

    got, expected = rig.run({positions: np.int32([[1, 20, 300], [7, 5, 2]])})

    assert error(got[out], expected[out]) < 1e-6


@pytest.mark.parametrize("half", [3, 64, 96])
def test_angles_are_right_far_into_a_context(half):
    rig = Rig()
    frequencies = Constant(tuple(np.float32(1e6 ** -(np.arange(half) / half)).tolist()))
    out = rig.ops.angles(rig.batch.positions, frequencies, 1.2)
    rig.start([rig.batch.positions], [out])

    got, expected = rig.run({rig.batch.positions: np.int32([0, 1, 1000, 131071, 1_000_000])})

    assert error(got[out], expected[out]) < 1e-6
