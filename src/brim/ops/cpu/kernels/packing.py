"""Writes rows of a checkpoint's matrix into strips. `tiles._decode` is the inverse."""

import math
from typing import Any

from numba import types

from brim.ops.cpu.arguments import Destination, Pointer
from brim.ops.cpu.calls import PackCodes, PackFloats
from brim.ops.cpu.formats import E2M1_LEVELS, LANES, STEPS
from brim.ops.cpu.kernels.crosses import row_cross
from brim.ops.cpu.kernels.instructions import INPUT_OFFSET
from brim.ops.cpu.kernels.pointers import Ptr, Typed, cast, holds, i64, inline, intrinsic, share
from brim.ops.cpu.kernels.rounding import ROTATION_GAIN, fit, rotate, store_lines
from brim.ops.cpu.kernels.tiles import chunk_lines, header_lines, is_coded
from brim.ops.cpu.kernels.vectors import ints, load, read, splat, store, total, transposed, write


@inline
def _rows(to: Destination, part: int, parts: int) -> tuple[int, int]:
    """A share of the given rows in whole strips, so that threads write different lines."""
    start, stop = share((to.stop - to.start + LANES - 1) // LANES, part, parts)
    return start * LANES, min(stop * LANES, to.stop - to.start)


@inline
def _column(to: Destination, row: int) -> tuple[int, Pointer]:
    """The column that a given row becomes, and its first cell. The next is a line on."""
    row += to.start
    column = to.first + row + (row // LANES * LANES if to.gated else 0)
    return column, to.weight.cells + column // LANES * to.weight.strip_cells + column % LANES


@inline
def _widen(out: Pointer, row: Pointer, width: int, depth: int, spare: Pointer) -> None:
    """Never reads past the row, since the file's mapping may end there."""
    whole = width // LANES * LANES
    for i in range(0, whole, LANES):
        store(out + i, load(row + i))
    for i in range(whole, depth, LANES):
        for j in range(LANES):
            spare[j] = row[i + j] if i + j < width else 0
        store(out + i, load(spare))


@inline
def _ten_bits(cells: Pointer, values: Pointer, chunks: int) -> None:
    """Five steps take the top ten bits of five lanes, and three share what is left."""
    for chunk in range(chunks):
        for half in range(2):
            v, out = values + 2 * STEPS * chunk + half, cast(cells + 5 * LANES * chunk, "i2") + half
            for i in range(3):
                out[2 * LANES * i] = v[2 * i] << 6 | v[10 + 2 * i] >> 4 & 63
            out[6 * LANES] = v[6] << 6 | (v[14] & 3) << 4 | v[10] & 15
            out[8 * LANES] = v[8] << 6 | (v[14] & 12) << 2 | v[12] & 15


@intrinsic
def _transpose(_: Any, lines: Ptr) -> Typed:
    """16 lines of 16 cells, in place."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        places = [b.gep(args[0], [i64(i * LANES)]) for i in range(LANES)]
        rows = [read(b, at, ints) for at in places]
        for at, row in zip(places, transposed(b, rows), strict=True):
            write(b, at, row)

    return types.none(lines), emit


@inline
def _round_row(a: PackFloats, row: int, values: Pointer, out: Pointer, rows: int) -> None:
    """Writes its integers as `store_lines` does, and all else about its column in place."""
    r, spare = a.rounding, values + a.rounding.depth
    first = row * r.width
    if a.kind == 0:
        _widen(values, cast(a.values, "u2") + first, r.width, r.depth, cast(spare, "u2"))
    elif a.kind == 1:
        _widen(values, cast(a.values, "f2") + first, r.width, r.depth, cast(spare, "f2"))
    else:
        _widen(values, cast(a.values, "f4") + first, r.width, r.depth, spare)
    if r.rotated:
        rotate(values, r.depth)
    factor = fit(values, r.depth, r.peak, r.norm)
    column, cells = _column(a.to, row)
    a.to.weight.scales[column] = (1 / ROTATION_GAIN if r.rotated else 1.0) / factor
    if holds(cells, "w8"):
        store_lines(cast(out, "i1"), rows, values, r.depth, factor, 0)
        sums = splat(0)
        for i in range(0, r.depth, 64):
            for j in range(0, 64, LANES):
                sums += load(cast(out, "i1") + i * rows + j)
        cells[0] = -INPUT_OFFSET * int(total(sums))
    else:
        store_lines(cast(out, "i2"), rows, values, r.depth, factor, 0)
        a.to.weight.crosses[column] = row_cross(cast(out, "i2"), rows, r.depth)


@inline
def pack_floats(a: PackFloats, part: int, parts: int) -> None:
    """The rows of a whole strip are written a line at a time and transposed, others by the cell."""
    values = a.rounding.room + part * 2 * a.rounding.depth
    spare, lines = cast(values + a.rounding.depth, "i4"), a.to.weight.chunks * STEPS
    start, stop = _rows(a.to, part, parts)
    for row in range(start, stop):
        column, cells = _column(a.to, row)
        cells, lane = cells + header_lines(cells) * LANES, row % LANES
        whole = not is_coded(cells) and column % LANES == lane and row - lane + LANES <= stop
        out = cast(cells + (LANES - 1) * lane, "i4") if whole else spare
        _round_row(a, row, values, out, LANES if whole else 1)
        if is_coded(cells):
            _ten_bits(cells, cast(spare, "i2"), a.to.weight.chunks)
        elif not whole:
            for i in range(lines):
                cells[i * LANES] = spare[i]
        elif lane == LANES - 1:
            for i in range(0, lines, LANES):
                _transpose(cells + (i * LANES - lane))


@inline
def _shorten_floats(codes: Pointer, levels: Pointer, count: int) -> float:
    """Recode e4m3 as a signed mantissa and a shift, which span the top eight of its exponents.

    Smaller weights, under a hundredth of the group's largest, lose low bits. Fills `levels` with
    what the new codes decode to, and returns the old value of one level.
    """
    top = 1
    for i in range(count):
        top = max(top, codes[i] >> 3 & 15)
    for i in range(count):
        code = int(codes[i])
        exponent = code >> 3 & 15
        mantissa, shift = code & 7 | (8 if exponent else 0), top - max(exponent, 1)
        lost = max(shift - 7, 0)
        mantissa = (mantissa + (1 << lost >> 1)) >> lost
        mantissa = -mantissa if code & 128 else mantissa
        codes[i], levels[i] = mantissa << 3 | shift - lost, mantissa << 11 >> shift - lost
    return (1 << top) / (1 << 21)


@inline
def _write_codes(cells: Pointer, codes: Pointer, count: int, bits: int) -> None:
    """A cell's low half holds even inputs and its high half odd ones, from the low bits up."""
    fields = 16 // bits
    for i in range(count // (2 * fields)):
        cell = 0
        for j in range(2 * fields):
            cell |= int(codes[2 * fields * i + j]) << (j >> 1) * bits + (j & 1) * 16
        cells[i * LANES] = cell


@inline
def _pack_row(a: PackCodes, row: int, levels: Pointer, codes: Pointer, units: Pointer) -> None:
    """Decoding gives level * fraction, where a level fills 16 bits and a fraction is under 1."""
    r, weight = a.rounding, a.to.weight
    column, cells = _column(a.to, row)
    bits, group = 2 * chunk_lines(cells), weight.group_chunks * 2 * STEPS
    step = 1 << 15 - bits
    squares = largest_unit = 1e-30
    for first in range(0, r.depth, group):
        index, count = first // group, min(group, r.depth - first)
        at = row * a.groups + min(index, a.groups - 1)
        zero, given = int(a.zeros[at]), max(0, min(count, r.width - first))
        for i in range(given):
            codes[first + i] = a.codes[row * r.width + first + i]
        for i in range(given, count):
            codes[first + i] = 0  # what padding decodes to is multiplied by zero
        unit: Any = 1 / step
        if holds(cells, "f8"):
            unit = _shorten_floats(codes + first, levels, count)
        elif holds(cells, "e2m1"):
            unit = 1 / (16 << 8)
            for i in range(count):
                levels[i] = E2M1_LEVELS[codes[first + i] & 7] << 8  # only its square is used
        else:
            for i in range(count):
                levels[i] = (codes[first + i] - zero) * step if i < given else 0
        sums = splat(0)
        for i in range(0, count, LANES):
            sums += load(levels + i) * load(levels + i)
        units[index] = unit = unit * a.scales[at]
        squares += total(sums) * unit * unit
        largest_unit = max(largest_unit, abs(unit))
    factor = min(r.norm / math.sqrt(squares), r.peak / 32768 / largest_unit)
    weight.scales[column] = 1 / factor
    for first in range(0, r.depth, group):
        index, count = first // group, min(group, r.depth - first)
        zero = int(a.zeros[row * a.groups + min(index, a.groups - 1)])
        cells[0] = math.floor(units[index] * factor * 32768 + 0.5) & 0xFFFF | zero * step << 16
        _write_codes(cells + LANES, codes + first, count, bits)
        cells += (1 + weight.group_chunks * chunk_lines(cells)) * LANES


@inline
def pack_codes(a: PackCodes, part: int, parts: int) -> None:
    depth = a.rounding.depth
    room = a.rounding.room + part * 2 * depth
    start, stop = _rows(a.to, part, parts)
    for row in range(start, stop):
        _pack_row(a, row, room, cast(room + depth, "u1"), room + depth + depth // 4)
