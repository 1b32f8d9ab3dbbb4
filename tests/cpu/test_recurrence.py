from dataclasses import replace

import numpy as np
import pytest

from brim.ops.buffers import Buffer, Extent
from brim.ops.parameters import Vector
from tests.cpu.rig import VOCAB, Rig, matrix, words

pytestmark = pytest.mark.usefixtures("level")
RAGGED = [{0: words(70), 1: words(1, 1)}, {1: words(2, 2), 2: words(9, 3), 0: words(1, 4)}]


class Stateful(Rig):
    """Sequence i moves its state between rows i and i + 3, as if to a snapshot and back."""

    def __init__(self, key_heads, key_dim, heads, value_dim, threads=2):
        self.states, self._rows = Buffer(Extent.SEQUENCES, 2, "int32"), {}
        width = 2 * key_heads * key_dim + heads * value_dim

        def body(ops, batch):
            batch = replace(batch, states=self.states)
            x = ops.embed(batch, matrix("table", VOCAB, width), scale=width**0.5 / 2)
            return ops.delta(
                ops.convolve(x, batch, Vector("kernel", 4 * width)),
                ops.linear(x, matrix("gates", 2 * heads, width), scale=4.0, precise=True),
                batch,
                key_heads=key_heads,
                key_dim=key_dim,
                rate=Vector("rate", heads),
                bias=Vector("bias", heads),
            )

        super().__init__(body, threads, inputs=(self.states,))

    def inputs(self, chunks):
        rows = []
        for i in chunks:
            start = self._rows.get(i, -1)
            self._rows[i] = i + 3 if start == i else i
            rows.append((start, self._rows[i]))
        return super().inputs(chunks) | {self.states: np.array(rows, np.int32)}


@pytest.mark.parametrize("sizes", [(2, 128, 4, 128), (1, 7, 3, 37)], ids=str)
def test_convolution_and_the_delta_rule_match_the_reference(sizes):
    assert Stateful(*sizes).worst_error(RAGGED) < 2**-9


def test_chunks_and_threads_do_not_change_the_bits():
    whole, pieces = Stateful(1, 7, 3, 37, threads=1), Stateful(1, 7, 3, 37, threads=3)
    tokens = words(40)

    rows = [pieces.run(pieces.inputs({0: tokens[i : i + 2]})) for i in range(0, 40, 2)]

    assert np.array_equal(np.vstack(rows), whole.run(whole.inputs({0: tokens})))
