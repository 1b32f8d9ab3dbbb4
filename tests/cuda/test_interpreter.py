"""The stand-in for a card refuses what would go wrong on one."""

import pytest
import triton.language as tl

from brim.ops.buffers import Buffer, Extent
from brim.ops.cuda.backend import BINDERS
from brim.ops.cuda.kernel import jit
from brim.ops.opset import Blend
from tests.cuda.rig import ON_GPU, Rig, floats


@jit
def _move(x, source, target):
    own = x + tl.program_id(0)
    tl.store(x + tl.program_id(0) * target, tl.load(own + source))


@pytest.mark.skipif(ON_GPU, reason="a card refuses nothing")
@pytest.mark.parametrize(
    ("source", "target", "words"),
    [(1, 1, "a racing read"), (2, 0, "two writers"), (1000, 1, "out of bounds")],
)
def test_a_faulty_kernel_is_caught(monkeypatch, source, target, words):
    def bind(op, binder):
        move = binder.kernel(_move, x=binder[op.x], source=source, target=target)
        return lambda work: move((2, 1, 1))

    monkeypatch.setitem(BINDERS, Blend, bind)
    rig, x = Rig(), Buffer(Extent.TOKENS, 4)
    rig.start([x], [rig.ops.blend(x)])
    with pytest.raises(AssertionError, match=words):
        rig.run({x: floats(0, 1, 4)})
