"""Reads parameters into the arena, a few rows at a time, packing matrices on the way."""

from collections.abc import Callable, Iterator

import numpy as np

from brim.ops.cpu.calls import FLOAT_KINDS, Call, Destination, PackCodes, PackFloats, Rounding
from brim.ops.cpu.formats import LANES, packing_of
from brim.ops.cpu.memory import Memory
from brim.ops.parameters import Array, Codes, Constant, Matrix, Parameter, Part, Source, Vector

_PIECE_WEIGHTS = 1 << 21  # at most 8 MiB of a checkpoint is mapped at once
_PACKED_FROM_FLOATS = ("w16", "w10", "w8")


class Loader:
    def __init__(self, memory: Memory, threads: int) -> None:
        self._memory = memory
        self.parameters = [owner for owner in memory.arena.places if isinstance(owner, Parameter)]
        self._matrices = [matrix for matrix in self.parameters if isinstance(matrix, Matrix)]
        deepest = max((packing_of(matrix).depth for matrix in self._matrices), default=0)
        self._room = np.zeros((threads, 2 * deepest), np.float32)

    def examples(self) -> Iterator[Call]:
        """A call of each kernel that loading will need, so that they can be compiled first."""
        floats = np.zeros((0, 0), np.float32)
        codes = Codes(floats.view(np.uint8), floats, floats.view(np.int16))
        for matrix in {matrix.form: matrix for matrix in self._matrices}.values():
            yield self._pack(matrix, floats if _from_floats(matrix) else codes, 0, 0, 0)

    def load(self, parameter: Parameter, source: Source, run: Callable[[Call], None]) -> None:
        view = self._memory.view
        if isinstance(parameter, Constant):
            view(parameter)[: len(parameter.values)] = parameter.values
        elif isinstance(parameter, Vector):
            view(parameter)[: parameter.size] = source.vector(parameter)
        else:
            first = 0
            for part in parameter.parts:
                self._load_part(parameter, part, first, source, run)
                first += LANES if parameter.gated else part.outputs
            if parameter.form.shuffled:
                view(parameter, "order")[:] = source.order(parameter)

    def _load_part(
        self, matrix: Matrix, part: Part, first: int, source: Source, run: Callable[[Call], None]
    ) -> None:
        read = source.floats if _from_floats(matrix) else source.codes
        step = max(1, _PIECE_WEIGHTS // matrix.inputs // LANES) * LANES
        for start in range(0, part.outputs, step):
            stop = min(start + step, part.outputs)
            run(self._pack(matrix, read(matrix, part, start, stop), first, start, stop))
        if matrix.bias:
            rows = np.arange(part.outputs)
            columns = first + rows + (rows // LANES * LANES if matrix.gated else 0)
            bias = source.vector(Vector(f"{part.name}.bias", part.outputs))
            self._memory.view(matrix, "bias")[columns] = bias

    def _pack(
        self, matrix: Matrix, rows: "Array | Codes", first: int, start: int, stop: int
    ) -> Call:
        packing = packing_of(matrix)
        bounds, rotated = packing.format.weights, packing.format.rotated
        rounding = Rounding(
            matrix.inputs, packing.depth, bounds.peak, bounds.norm, rotated, self._room
        )
        to = Destination(self._memory.strips(matrix), first, matrix.gated, start, stop)
        if isinstance(rows, Codes):
            codes, scales, zeros = map(np.ascontiguousarray, (rows.codes, rows.scales, rows.zeros))
            return PackCodes(codes, scales, zeros, scales.shape[1], rounding, to)
        return PackFloats(rows.view(np.uint8), FLOAT_KINDS.index(rows.dtype.name), rounding, to)


def _from_floats(matrix: Matrix) -> bool:
    return packing_of(matrix).format.name in _PACKED_FROM_FLOATS
