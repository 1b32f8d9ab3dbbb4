"""Reads parameters into the arena, a few rows at a time, packing matrices on the way."""

from collections.abc import Callable, Iterator

import numpy as np

from brim.ops.cpu.arguments import Destination, Rounding
from brim.ops.cpu.calls import FLOAT_KINDS, Call, PackCodes, PackFloats
from brim.ops.cpu.formats import LANES, packing_of
from brim.ops.cpu.memory import Memory
from brim.ops.parameters import Array, Codes, Constant, Matrix, Parameter, Source, Stack, Vector

_PIECE_WEIGHTS = 1 << 21  # at most 8 MiB of a checkpoint is mapped at once
_PACKED_FROM_FLOATS = ("w16", "w10", "w8")


class Loader:
    def __init__(self, memory: Memory, threads: int, run: Callable[[Call], None]) -> None:
        self._memory, self._run = memory, run
        self.parameters = [owner for owner in memory.arena.places if isinstance(owner, Parameter)]
        self._weights = [weight for weight in self.parameters if isinstance(weight, Matrix | Stack)]
        deepest = max((packing_of(w.matrices[0]).depth for w in self._weights), default=0)
        self._room = np.zeros((threads, 2 * deepest), np.float32)

    def examples(self) -> Iterator[Call]:
        """A call of each kernel that loading will need, so that they can be compiled first."""
        floats = np.zeros((0, 0), np.float32)
        codes = Codes(floats.view(np.uint8), floats, floats.view(np.int16))
        for weight in {weight.matrices[0].form: weight for weight in self._weights}.values():
            matrix, to = weight.matrices[0], Destination(self._memory.strips(weight), 0, 0, 0, 0)
            yield self._pack(matrix, floats if _from_floats(matrix) else codes, to)

    def load(self, parameter: Parameter, source: Source) -> None:
        if isinstance(parameter, Constant):
            self._memory.view(parameter)[: len(parameter.values)] = parameter.values
        elif isinstance(parameter, Vector):
            self._memory.view(parameter)[: parameter.size] = source.vector(parameter)
        else:
            for index in range(len(parameter.matrices)):
                self.load_matrix(parameter, index, source)

    def load_matrix(self, weight: Matrix | Stack, index: int, source: Source) -> None:
        matrix, strips = weight.matrices[index], self._memory.strips(weight, index)
        read = source.floats if _from_floats(matrix) else source.codes
        first, step = 0, max(1, _PIECE_WEIGHTS // matrix.inputs // LANES) * LANES
        for part in matrix.parts:
            for start in range(0, part.outputs, step):
                to = Destination(
                    strips, first, matrix.gated, start, min(start + step, part.outputs)
                )
                self._run(self._pack(matrix, read(matrix, part, start, to.stop), to))
            if matrix.bias:
                rows = np.arange(part.outputs)
                columns = first + rows + (rows // LANES * LANES if matrix.gated else 0)
                bias = source.vector(part.bias)
                self._memory.view(weight, "bias")[index, columns] = bias
            first += LANES if matrix.gated else part.outputs
        if matrix.form.shuffled or packing_of(matrix).padded:
            order = self._memory.view(weight, "order")[index]
            order[:] = len(order) - 1  # if there is padding, this input is a zero
            inputs = source.order(matrix) if matrix.form.shuffled else range(matrix.inputs)
            order[_places(matrix)] = inputs

    def _pack(self, matrix: Matrix, rows: "Array | Codes", to: Destination) -> Call:
        packing = packing_of(matrix)
        bounds, rotated = packing.format.weights, packing.format.rotated
        rounding = Rounding(
            matrix.inputs, packing.depth, bounds.peak, bounds.norm, rotated, self._room
        )
        if isinstance(rows, Codes):
            codes, scales, zeros = map(np.ascontiguousarray, (rows.codes, rows.scales, rows.zeros))
            if packing.padded and codes.size:  # by repeating a code, which meets a zero
                nearest = np.searchsorted(_places(matrix), range(packing.depth), "right") - 1
                codes, rounding = codes.take(nearest, 1), rounding._replace(width=packing.depth)
            return PackCodes(codes, scales, zeros, scales.shape[1], rounding, to)
        return PackFloats(rows.view(np.uint8), FLOAT_KINDS.index(rows.dtype.name), rounding, to)


def _places(matrix: Matrix) -> Array:
    """Where each column of the codes lies in a packed row."""
    packing, columns = packing_of(matrix), np.arange(matrix.inputs)
    if not packing.padded:
        return columns
    group, within = np.divmod(columns, matrix.form.group)
    return np.asarray(group * packing.group_chunks * packing.format.chunk_inputs + within)


def _from_floats(matrix: Matrix) -> bool:
    return packing_of(matrix).format.name in _PACKED_FROM_FLOATS
