"""The terms that complete Winograd's identity, for the processors on which it pays."""

from typing import Any

from numba import types
from numba.core import cgutils

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.formats import LANES, PANEL, STEPS
from brim.ops.cpu.kernels.instructions import SPARE_ADDERS, STRIPS, dot_shorts
from brim.ops.cpu.kernels.pointers import Ptr, Typed, call, i32, i64, inline, intrinsic
from brim.ops.cpu.kernels.vectors import Vec, broadcast, ints, read, shuffle, write

_SUMS = Vec("i4")


def is_crossed(w: Ptr, row: int) -> bool:
    """Two rows in three use the identity, which makes as many additions as multiplies."""
    return SPARE_ADDERS and w.kind == "w16" and row % 3 != 0


@intrinsic
def _zeros(_: Any) -> Typed:
    return _SUMS(), lambda *_: ints(0)


@intrinsic
def _add_along(_: Any, sums: Vec, line: Ptr) -> Typed:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        cells = read(b, args[1], ints)
        following = shuffle(b, [LANES if i % 2 else i + 1 for i in range(LANES)], cells, ints(0))
        return dot_shorts(b, args[0], cells, following)

    return sums(sums, line), emit


@intrinsic
def _total(_: Any, sums: Vec) -> Typed:
    name = "llvm.vector.reduce.add.v16i32"
    return types.int32(sums), lambda c, b, s, args: call(b, name, i32, args[0])


@inline
def row_cross(lines: Pointer, rows: int, width: int) -> Any:
    """Of one row of 16-bit integers, as `store_lines` wrote it."""
    sums = _zeros()
    for i in range(0, width if SPARE_ADDERS else 0, PANEL):
        sums = _add_along(sums, lines + i * rows)
    return _total(sums)


@intrinsic
def add_column_crosses(_: Any, crosses: Ptr, chunk: Ptr) -> Typed:
    """For the 16 columns of a `w16` chunk."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        lines = [
            read(b, b.gep(args[1], [i64(i * LANES)]), ints) for i in range(STEPS * SPARE_ADDERS)
        ]
        sums = ints(0)
        for even, odd in zip(lines[::2], lines[1::2], strict=True):
            sums = dot_shorts(b, sums, even, odd)
        write(b, args[0], b.add(read(b, args[0], ints), sums))

    return types.none(crosses, chunk), emit


@intrinsic
def uncross(_: Any, tile: Any, w: Ptr, of_rows: Ptr, of_columns: Ptr) -> Typed:
    """Complete a tile's sums."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        sums = cgutils.unpack_tuple(b, args[0])
        for i in range(len(sums)):
            row, strip = divmod(i, STRIPS)
            if is_crossed(w, row):
                across = broadcast(b, read(b, b.gep(args[2], [i64(row)]), i32))
                down = read(b, b.gep(args[3], [i64(strip * LANES)]), ints)
                sums[i] = b.sub(sums[i], b.add(across, down))
        return cgutils.pack_array(b, sums)

    return tile(tile, w, of_rows, of_columns), emit
