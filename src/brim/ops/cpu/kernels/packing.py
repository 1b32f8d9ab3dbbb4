"""Writes rows of a checkpoint's matrix into strips. `tiles._decode` is the inverse."""

import math
from typing import Any

from brim.ops.cpu.arguments import Destination, Pointer
from brim.ops.cpu.calls import PackCodes, PackFloats
from brim.ops.cpu.formats import E2M1_LEVELS, LANES, STEPS
from brim.ops.cpu.kernels.crosses import row_cross
from brim.ops.cpu.kernels.instructions import INPUT_OFFSET
from brim.ops.cpu.kernels.pointers import cast, holds, inline, share
from brim.ops.cpu.kernels.rounding import ROTATION_GAIN, fit, rotate, store_lines
from brim.ops.cpu.kernels.tiles import chunk_lines
from brim.ops.cpu.kernels.vectors import load, splat, store, total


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


@inline
def pack_floats(a: PackFloats, part: int, parts: int) -> None:
    r = a.rounding
    values = r.room + part * 2 * r.depth
    spare = values + r.depth
    start, stop = _rows(a.to, part, parts)
    for row in range(start, stop):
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
            store_lines(cast(spare, "i1"), 1, values, r.depth, factor, 0)
            sums = splat(0)
            for i in range(0, r.depth, LANES):
                sums += load(cast(spare, "i1") + i)
            cells[0] = -INPUT_OFFSET * int(total(sums))
            cells += LANES
        else:
            store_lines(cast(spare, "i2"), 1, values, r.depth, factor, 0)
            a.to.weight.crosses[column] = row_cross(cast(spare, "i2"), 1, r.depth)
        if holds(cells, "w10"):
            _ten_bits(cells, cast(spare, "i2"), a.to.weight.chunks)
        else:
            for i in range(a.to.weight.chunks * STEPS):
                cells[i * LANES] = cast(spare, "i4")[i]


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
