"""Linear layers: `stage` rounds the input rows once, and `multiply` streams the weights past."""

from typing import Any

from brim.ops.cpu.calls import Multiply, Pointer, Stage
from brim.ops.cpu.formats import LANES, PANEL
from brim.ops.cpu.kernels.instructions import INPUT_OFFSET
from brim.ops.cpu.kernels.pointers import (
    cast,
    holds,
    inline,
    prefetch,
    prefetch_to_write,
    present,
    share,
    stack,
)
from brim.ops.cpu.kernels.rounding import ROTATION_GAIN, fit, gather, rotate, store_lines
from brim.ops.cpu.kernels.tiles import (
    STRIPS,
    TALL,
    Tile,
    chunk_lines,
    header_lines,
    sweep,
    tile_height,
    tiled,
)
from brim.ops.cpu.kernels.vectors import LOG2_E, Vector, exp2, fma, load, maximum, splat, store

_TILE_FLOATS = TALL * PANEL
_BLOCK_ROWS = 264  # rows that stay near the core while the panels stream past
_SPLIT_ROWS = 96  # rows for each thread from which the work is split by rows, not by panels


@inline
def stage(a: Stage, part: int, parts: int) -> None:
    r = a.rounding
    line = 64 if holds(a.staged, "i1") else 32
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        values, out = r.room + part * 2 * r.depth, a.staged + row * line
        x = a.x + (a.rows[row] if present(a.rows) else row) * a.x_pitch
        if row + 1 < stop:
            for i in range(0, r.depth, LANES):
                prefetch(x + a.x_pitch + i)
            for i in range(0, r.depth, line):
                prefetch_to_write(out + line + i * a.staged_rows)
        scale = gather(values, x, r.width, r.depth, a.gain, a.epsilon)
        if present(a.order):
            for i in range(r.depth):
                values[r.depth + i] = values[a.order[i] if i < r.width else i]
            values += r.depth
        if r.rotated:
            rotate(values, r.depth)
            scale /= ROTATION_GAIN
        factor = fit(values, r.depth, r.peak, r.norm)
        a.scales[row] = scale / factor
        store_lines(out, a.staged_rows, values, r.depth, factor, INPUT_OFFSET * (line == 64))


@inline
def _sweep_groups(tile: Tile, w: Pointer, gap: int, turn: int, details: Any) -> Tile:
    x, x_rows, chunks, group, ahead, pace = details
    lines = header_lines(w) + group * chunk_lines(w)
    ahead += turn * (gap // LANES) * pace
    for first in range(0, chunks, group):
        if header_lines(w):
            prefetch(ahead)
            prefetch(ahead + (STRIPS - 1) * pace)
        start = ahead + STRIPS * header_lines(w) * pace
        tile = sweep(tile, x, x_rows, w, gap, first, min(first + group, chunks), start, pace)
        w += lines * LANES
        ahead += STRIPS * lines * pace
    return tile


_multiply_panel = tiled(_sweep_groups)


@inline
def _silu(x: Vector) -> Vector:
    return x / (splat(1) + exp2(maximum(x, splat(-80)) * splat(-LOG2_E)))


@inline
def _finish(a: Multiply, sums: Pointer, row: int, rows: int, column: int) -> None:
    """Scale a tile's sums and write them out."""
    scale = splat(a.scale)
    left_scale = load(a.weight.scales + column) * scale
    right_scale = load(a.weight.scales + column + LANES) * scale
    left_bias = right_bias = splat(0)
    if present(a.bias):
        left_bias, right_bias = load(a.bias + column) * scale, load(a.bias + column + LANES) * scale
    for i in range(rows):
        row_scale, out = splat(a.scales[row + i]), a.out + (row + i) * a.out_pitch
        left = fma(load(sums + i * PANEL) * left_scale, row_scale, left_bias)
        right = fma(load(sums + i * PANEL + LANES) * right_scale, row_scale, right_bias)
        if a.gated:
            out += column // 2
            left = _silu(left) * right
        else:
            out += column
            store(out + LANES, right + load(out + LANES) if a.accumulate else right)
        store(out, left + load(out) if a.accumulate else left)


@inline
def multiply(a: Multiply, part: int, parts: int) -> None:
    """Each panel prefetches the next, evenly over its tiles, and the last the next matrix."""
    weight, count = a.weight, a.count[0]
    sums, gap, panels = stack("f4", _TILE_FLOATS), weight.strip_cells, weight.columns // PANEL
    # Splitting panels shares the memory traffic; splitting rows keeps them in one core's cache.
    by_rows = count >= _SPLIT_ROWS * parts
    first_row, last_row = share(count, part, parts) if by_rows else (0, count)
    start, stop = (0, panels) if by_rows else share(panels, part, parts)
    following = a.following + (0 if by_rows else a.following_cells * part // parts)
    for block in range(first_row, last_row, _BLOCK_ROWS):
        end = min(block + _BLOCK_ROWS, last_row)
        tiles = (end - block + TALL - 1) // TALL
        pace = (LANES + tiles - 1) // tiles
        for panel in range(start, stop):
            w, row = weight.cells + 2 * panel * gap, block
            ahead = following if panel == stop - 1 else cast(w + 2 * gap, "i4")
            while row < end:
                rows, x = tile_height(end - row), a.staged + row * LANES
                details = x, a.staged_rows, weight.chunks, weight.group_chunks, ahead, pace
                _multiply_panel(sums, rows, w, gap, details)
                _finish(a, sums, row, rows, panel * PANEL)
                ahead += 2 * gap // LANES * pace
                row += rows
