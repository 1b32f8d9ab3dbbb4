"""Register tiles: some rows of inputs times one panel of weights, in any packed format."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.formats import E2M1_LEVELS, FORMATS, LANES, PANEL, STEPS
from brim.ops.cpu.kernels.crosses import is_crossed
from brim.ops.cpu.kernels.instructions import (
    AVX512,
    STRIPS,
    dot_bytes,
    dot_shorts,
    look_up_high_bytes,
    scale_shorts,
    shorts,
)
from brim.ops.cpu.kernels.pointers import (
    Ptr,
    Typed,
    hint,
    i32,
    i64,
    inline,
    intrinsic,
    opaque,
    outline,
)
from brim.ops.cpu.kernels.vectors import Vec, broadcast, ints, read, shuffle, write
from brim.ops.cpu.layout import TALLEST

Tile: TypeAlias = Any
TALL, MEDIUM, SHORT = (TALLEST, 8, 4) if AVX512 else (6, 4, 2)  # the heights that a tile may have


class Ahead(NamedTuple):
    """What a sweep prefetches, in bytes. It moves on by `pace` for each line of a strip."""

    at: Pointer
    gap: int  # from the first strip's places to the second's
    pace: int


def _decode(b: Any, format: str, line: Callable[[int], Any], header: Any, step: int) -> Any:
    """One step of a strip's chunk, as 16-bit lanes. `packing.py` has the inverse."""
    if format in ("w16", "w8", "kv16", "latent"):
        return line(step)
    if format == "w10":
        if step < 5:
            return b.ashr(line(step), shorts(6))
        high = b.ashr(b.shl(line(step - 5), shorts(10)), shorts(6))
        if step < 7:
            return b.or_(high, b.and_(line(step - 2), shorts(15)))
        low = b.and_(b.lshr(line(3), shorts(4)), shorts(3))
        return b.or_(b.or_(high, low), b.and_(b.lshr(line(4), shorts(2)), shorts(12)))
    bits = 4 if format in ("q4", "e2m1") else 8
    index, field = divmod(step, 16 // bits)
    topmost = b.shl(line(index), shorts(16 - bits * (field + 1)))
    if format == "kv8":
        return b.ashr(topmost, shorts(8))
    scales, zeros = (shuffle(b, [i & ~1 | half for i in range(PANEL)], header) for half in (0, 1))
    if format == "e2m1":
        levels = [*E2M1_LEVELS, *(-level for level in E2M1_LEVELS)]
        code = b.and_(b.lshr(topmost, shorts(4)), shorts(15 << 8))
        return scale_shorts(b, look_up_high_bytes(b, levels, code), scales)
    if format == "f8":  # five bits of signed mantissa, then three of shift
        shift = b.and_(b.lshr(line(index), shorts(8 * field)), shorts(7))
        return scale_shorts(b, b.ashr(b.and_(topmost, shorts(-2048)), shift), scales)
    gap = 15 - bits * (field + 1)  # the code goes just under the sign bit
    moved = b.shl(line(index), shorts(gap)) if gap >= 0 else b.lshr(line(index), shorts(1))
    code = b.and_(moved, shorts((1 << 15) - (1 << 15 - bits)))
    return scale_shorts(b, b.sub(code, zeros), scales)


@intrinsic
def chunk_lines(_: Any, w: Ptr) -> Typed:
    return types.int64(w), lambda *_: i64(FORMATS[w.kind].chunk_lines)


@intrinsic
def header_lines(_: Any, w: Ptr) -> Typed:
    return types.int64(w), lambda *_: i64(FORMATS[w.kind].header_lines)


@intrinsic
def is_coded(_: Any, w: Ptr) -> Typed:
    return types.boolean(w), lambda *_: ir.IntType(1)(FORMATS[w.kind].coded)


@intrinsic
def decode_chunk(_: Any, out: Ptr, w: Ptr, header: Ptr) -> Typed:
    """Write one chunk of a strip as `w16`."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        lines = [_line(b, args[1], i) for i in range(FORMATS[w.kind].chunk_lines)]
        head = read(b, args[2], shorts)
        for step in range(STEPS):
            decoded = _decode(b, w.kind, lines.__getitem__, head, step)
            write(b, b.gep(args[0], [i64(step * LANES)]), decoded)

    return types.none(out, w, header), emit


def _line(b: Any, chunk: Any, index: int) -> Any:
    return read(b, b.gep(chunk, [i64(index * LANES)]), shorts)


def _strips(b: Any, pointer: Any, gap: Any) -> list[Any]:
    return [b.gep(pointer, [b.mul(gap, i64(strip))]) for strip in range(STRIPS)]


@intrinsic
def _begin(_: Any, rows: Any, w: Ptr, gap: Any) -> Typed:
    """A tile of zeros. For `w8` it starts from the header, which cancels the inputs' offset."""
    tile = types.UniTuple(Vec("i4"), STRIPS * rows.literal_value)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if w.kind != "w8":
            return context.get_constant_null(tile)
        starts = [read(b, strip, ints) for strip in _strips(b, args[1], args[2])]
        return cgutils.pack_array(b, starts * rows.literal_value)

    return tile(rows, w, types.int64), emit


@intrinsic
def _accumulate(
    _: Any, tile: Any, x: Ptr, w: Ptr, header: Ptr, gap: Any, at: Ptr, apart: Any, pace: Any
) -> Typed:
    """Multiply one chunk into the tile. The rows of `x` are a line apart.

    Its prefetches are spread over the steps, which is faster than one burst.
    """
    dot, rows = dot_bytes if w.kind == "w8" else dot_shorts, len(tile) // STRIPS

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        before = cgutils.unpack_tuple(b, args[0])
        # One row is too short a chain to hide the multiply's latency, so chunks start afresh.
        sums = [ints(0)] * STRIPS if rows == 1 else before
        strips = _strips(b, args[2], args[4])
        headers = [read(b, strip, shorts) for strip in _strips(b, args[3], args[4])]
        lines = [partial(_line, b, strip) for strip in strips]

        def plus(weight: Any, cell: Any) -> Any:
            return b.bitcast(b.add(weight, b.bitcast(cell, shorts)), ints)

        ahead, fetched = args[5], 0
        together, due = 2 if is_crossed(w, 1) else 1, FORMATS[w.kind].chunk_lines / STEPS / rows
        for first in range(0, STEPS, together):
            steps = range(first, first + together)
            weights = [
                [_decode(b, w.kind, line, header, step) for step in steps]
                for line, header in zip(lines, headers, strict=True)
            ]
            for row in range(rows):
                while fetched < round(due * (first * rows + (row + 1) * together)):
                    for strip in _strips(b, ahead, args[6]):
                        hint(b, strip)
                    ahead, fetched = opaque(b, b.gep(ahead, [args[7]]), "r"), fetched + 1
                at = (b.gep(args[1], [i64(row * LANES + step)]) for step in steps)
                cells = [broadcast(b, read(b, cell, i32)) for cell in at]
                for i, own in enumerate(weights, start=row * STRIPS):
                    if is_crossed(w, row):
                        sums[i] = dot(b, sums[i], plus(own[1], cells[0]), plus(own[0], cells[1]))
                        continue
                    for weight, cell in zip(own, cells, strict=True):
                        sums[i] = dot(b, sums[i], b.bitcast(weight, ints), cell)
        return cgutils.pack_array(b, list(map(b.add, before, sums)) if rows == 1 else sums)

    return tile(tile, x, w, header, types.int64, at, types.int64, types.int64), emit


def _sum_at(b: Any, spilled: Any, i: int) -> Any:
    return b.gep(spilled, [i64(i // STRIPS * PANEL + i % STRIPS * LANES)])


@intrinsic
def _spill(_: Any, tile: Any, out: Ptr) -> Typed:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        for i, sums in enumerate(cgutils.unpack_tuple(b, args[0])):
            write(b, _sum_at(b, args[1], i), sums)

    return types.none(tile, out), emit


@intrinsic
def resume(_: Any, tile: Any, spilled: Ptr) -> Typed:
    """The sums that a tile of this shape was left with."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(
            b, [read(b, _sum_at(b, args[1], i), ints) for i in range(len(tile))]
        )

    return tile(tile, spilled), emit


@inline
def in_one_stream(at: Pointer, lines: int, pace: int) -> Ahead:
    """Both strips' prefetches in order of address, which is the fastest way to read memory."""
    return Ahead(at, pace, 2 * pace) if STRIPS == 2 else Ahead(at, lines * pace, pace)


@inline
def sweep(
    tile: Tile,
    x: Pointer,
    x_rows: int,
    header: Pointer,
    w: Pointer,
    gap: int,
    first: int,
    last: int,
    ahead: Ahead,
) -> Tile:
    """Multiply chunks `first` to `last` of the staged `x` by those of one group, from `w` on."""
    at = ahead.at
    for chunk in range(first, last):
        cells = x + (chunk >> 1) * x_rows * LANES + (chunk & 1) * STEPS
        tile = _accumulate(tile, cells, w, header, gap, at, ahead.gap, ahead.pace)
        w += chunk_lines(w) * LANES
        at += chunk_lines(w) * ahead.pace
    return tile


@inline
def tile_height(rows: int) -> int:
    """How many of the remaining rows the next tile takes. Two equal tiles beat tall and short."""
    return min(rows, MEDIUM if TALL < rows <= 2 * MEDIUM else TALL)


def tiled(fill: Callable[..., Tile]) -> Callable[..., None]:
    """Makes a function that writes up to `TALL` rows of `PANEL` sums.

    `fill(tile, w, gap, turn, details)` sweeps strips into a tile of any height. Where a tile is
    one strip wide, it is called for `turn` 0 and 1.
    """

    def multiply(out: Pointer, rows: int, w: Pointer, gap: int, details: Any) -> None:
        for turn in range(2 // STRIPS):
            at, to = w + turn * gap, out + turn * LANES
            if rows > MEDIUM:
                _spill(fill(_begin(TALL, at, gap), at, gap, turn, details), to)
            elif rows > SHORT:
                _spill(fill(_begin(MEDIUM, at, gap), at, gap, turn, details), to)
            elif rows > 1:
                _spill(fill(_begin(SHORT, at, gap), at, gap, turn, details), to)
            else:
                _spill(fill(_begin(1, at, gap), at, gap, turn, details), to)

    return outline(multiply)
