"""Linear layers: `stage` rounds the input rows once, and `multiply` streams the weights past."""

from typing import Any

from brim.ops.cpu.arguments import Pointer, Strips
from brim.ops.cpu.calls import Multiply, Stage
from brim.ops.cpu.formats import LANES, PANEL, STEPS
from brim.ops.cpu.kernels.activations import activate
from brim.ops.cpu.kernels.crosses import add_column_crosses, row_cross, uncross
from brim.ops.cpu.kernels.instructions import INPUT_OFFSET, STRIPS
from brim.ops.cpu.kernels.pointers import (
    cast,
    holds,
    inline,
    pasted,
    prefetch,
    prefetch_to_write,
    present,
    share,
    stack,
)
from brim.ops.cpu.kernels.rounding import ROTATION_GAIN, fit, rotate, store_lines, take_row
from brim.ops.cpu.kernels.tiles import (
    MEDIUM,
    TALL,
    Tile,
    chunk_lines,
    decode_chunk,
    header_lines,
    is_coded,
    sweep,
    tile_height,
    tiled,
)
from brim.ops.cpu.kernels.vectors import fma, load, maximum, minimum, splat, store

_TILE_FLOATS = TALL * PANEL
_BLOCK_ROWS = 264  # rows that stay near the core while the panels stream past
_DECODING_ROWS = 2 * MEDIUM
_NEAR_ROWS = 64
_SPLIT_ROWS = 96  # rows for each thread from which the work is split by rows, not by panels


@inline
def stage(a: Stage, part: int, parts: int) -> None:
    r, staged = a.rounding, a.out
    line = 64 if holds(staged.lines, "i1") else 32
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        values, out = r.room + part * 2 * r.depth, staged.lines + row * line
        x = a.x + (a.rows[row] if present(a.rows) else row) * a.x_pitch
        if row + 1 < stop:
            upcoming = a.x + (a.rows[row + 1] if present(a.rows) else row + 1) * a.x_pitch
            for i in range(0, r.depth, LANES):
                prefetch(upcoming + i)
            for i in range(0, r.depth, line):
                prefetch_to_write(out + line + i * staged.rows)
        scale = take_row(values, x, r.width, r.depth, a.norm)
        if present(a.order):
            order = a.order + (a.owners[row] * r.depth if present(a.owners) else 0)
            for i in range(r.depth):
                values[r.depth + i] = values[order[i]]
            values += r.depth
        if r.rotated:
            rotate(values, r.depth)
            scale /= ROTATION_GAIN
        factor = fit(values, r.depth, r.peak, r.norm)
        staged.scales[row] = scale / factor
        store_lines(out, staged.rows, values, r.depth, factor, INPUT_OFFSET * (line == 64))
        if line == 32:
            staged.crosses[row] = row_cross(out, staged.rows, r.depth)


@inline
def _sweep_groups(tile: Tile, w: Pointer, gap: int, turn: int, details: Any) -> Tile:
    staged, row, chunks, group, crosses, ahead, pace = details
    x, x_rows = staged.lines + row * LANES, staged.rows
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
    return uncross(tile, w, staged.crosses + row, crosses + turn * LANES)


_multiply_panel = tiled(_sweep_groups)


@inline
def _finish(a: Multiply, sums: Pointer, group: int, row: int, rows: int, column: int) -> None:
    """Scale a tile's sums and write them out."""
    scale, at = splat(a.scale), group * a.weight.columns + column
    left_scale = load(a.weight.scales + at) * scale
    right_scale = load(a.weight.scales + at + LANES) * scale
    left_bias = right_bias = splat(0)
    if present(a.bias):
        left_bias, right_bias = load(a.bias + at) * scale, load(a.bias + at + LANES) * scale
    first = column // 2 if a.gated else column
    for i in range(rows):
        row_scale, out = splat(a.x.scales[row + i]), a.out + (row + i) * a.out_pitch + first
        left = fma(load(sums + i * PANEL) * left_scale, row_scale, left_bias)
        right = fma(load(sums + i * PANEL + LANES) * right_scale, row_scale, right_bias)
        if present(a.addend):
            addend = a.addend + (row + i) * a.addend_pitch + first
            left = fma(load(addend), scale, left)
            right = fma(load(addend + (a.gated or LANES)), scale, right)
        limit = a.curve.limit
        if limit:
            left = minimum(splat(limit), left)
            right = minimum(splat(limit), maximum(splat(-limit), right)) + splat(1)
        if a.curve.x1:
            left = activate(left, a.curve)
        if a.gated:
            left = left * right
        else:
            if a.curve.x1:
                right = activate(right, a.curve)
            store(out + LANES, right + load(out + LANES) if a.accumulate else right)
        store(out, left + load(out) if a.accumulate else left)


@inline
def _decode_panel(out: Pointer, w: Pointer, weight: Strips) -> None:
    """As the crosses of its columns, then two `w16` strips."""
    for strip in range(2):
        crosses, to = out + strip * LANES, out + PANEL + strip * weight.chunks * STEPS * LANES
        store(cast(crosses, "f4"), splat(0))
        at = w + strip * weight.strip_cells
        for first in range(0, weight.chunks, weight.group_chunks):
            header, at = at, at + header_lines(w) * LANES
            for _ in range(min(weight.group_chunks, weight.chunks - first)):
                decode_chunk(to, at, header)
                add_column_crosses(crosses, to)
                at, to = at + chunk_lines(w) * LANES, to + STEPS * LANES


@pasted
def _multiply_rows(
    a: Multiply,
    group: int,
    rows: tuple[int, int],
    panels: tuple[int, int],
    following: Pointer,
    room: Pointer,
) -> None:
    """Each panel prefetches the next, evenly over its tiles, and the last `following`.

    A few rows decode their weights in registers. More decode each panel once, into `room`.
    """
    weight, sums, gap = a.weight, stack("f4", _TILE_FLOATS), a.weight.strip_cells
    cells = weight.cells + group * (weight.columns // LANES) * gap
    for block in range(rows[0], rows[1], _BLOCK_ROWS):
        end = min(block + _BLOCK_ROWS, rows[1])
        tiles = (end - block + TALL - 1) // TALL
        decoding = is_coded(cells) and end - block > _DECODING_ROWS
        swept = weight.chunks * STEPS * LANES if decoding else gap
        pace = (LANES * gap + tiles * swept - 1) // (tiles * swept)
        for panel in range(panels[0], panels[1]):
            w, row = cells + 2 * panel * gap, block
            crosses = weight.crosses + group * weight.columns + panel * PANEL
            ahead = following if panel == panels[1] - 1 else cast(w + 2 * gap, "i4")
            for i in range(0, PANEL, LANES):
                prefetch(crosses + i)
                prefetch(weight.scales + group * weight.columns + panel * PANEL + i)
            if decoding:
                _decode_panel(room, w, weight)
            while row < end:
                height = tile_height(end - row)
                if decoding:
                    details = a.x, row, weight.chunks, weight.chunks, room, ahead, pace
                    _multiply_panel(sums, height, cast(room + PANEL, "w16"), swept, details)
                else:
                    details = a.x, row, weight.chunks, weight.group_chunks, crosses, ahead, pace
                    _multiply_panel(sums, height, w, gap, details)
                _finish(a, sums, group, row, height, panel * PANEL)
                ahead += 2 * swept // LANES * pace
                row += height


@pasted
def multiply(a: Multiply, part: int, parts: int) -> None:
    """Splitting panels shares the memory traffic; splitting rows keeps them in one core's cache."""
    count, across, stacked = a.count[0], a.weight.columns // PANEL, present(a.starts)
    by_rows = not stacked and count >= _SPLIT_ROWS * parts
    rows = share(count, part, parts) if by_rows else (0, count)
    panels = (0, across) if by_rows else share(across, part, parts)
    if count <= _NEAR_ROWS:  # other cores staged them, and a tile would wait for each line in turn
        for line in range(a.weight.chunks // 2):
            for row in range(count):
                prefetch(a.x.lines + (line * a.x.rows + row) * LANES)
    group = 0
    while group < a.groups:
        following = a.following + (0 if by_rows else a.following_cells * part // parts)
        after = group + 1
        if stacked:
            rows = a.starts[group], a.starts[after]
            while after < a.groups and a.starts[after + 1] == rows[1]:
                after += 1
            if after < a.groups:
                skipped = 2 * (after * across + panels[0]) * a.weight.strip_cells
                following = cast(a.weight.cells + skipped, "i4")
        _multiply_rows(a, group, rows, panels, following, a.room + part * a.room_pitch)
        group = after
