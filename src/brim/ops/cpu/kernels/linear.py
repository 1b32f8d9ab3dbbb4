"""Streams a matrix past staged rows, a panel at a time.

A deep panel would push itself and the rows out of the core's cache, so it is taken in slabs. Its
sums wait as integers in between, so their bits are the same however it is cut.
"""

from typing import Any

from brim.ops.cpu.arguments import Pointer, Strips
from brim.ops.cpu.calls import Multiply
from brim.ops.cpu.formats import LANES, LINE_BYTES, PANEL, STEPS
from brim.ops.cpu.kernels.activations import activate
from brim.ops.cpu.kernels.crosses import add_column_crosses, uncross
from brim.ops.cpu.kernels.instructions import STRIPS
from brim.ops.cpu.kernels.pointers import cast, inline, pasted, prefetch, present, share, stack
from brim.ops.cpu.kernels.tiles import (
    MEDIUM,
    TALL,
    Ahead,
    Tile,
    chunk_lines,
    decode_chunk,
    header_lines,
    in_one_stream,
    is_coded,
    resume,
    sweep,
    tile_height,
    tiled,
)
from brim.ops.cpu.kernels.vectors import fma, load, maximum, minimum, splat, store
from brim.ops.cpu.layout import BLOCK_ROWS, SLAB_CELLS, SLAB_PANELS, UNFINISHED

_CHUNK_CELLS = STEPS * LANES  # once decoded
_ONE_TILE = (1 + TALL) * PANEL  # laid out as `UNFINISHED` is
_FEW_ROWS = 2 * MEDIUM
_NEAR_ROWS = 64
_SPLIT_ROWS = 96  # rows for each thread from which the work is split by rows, not by panels


@inline
def _locate(w: Pointer, size: int, group: int, chunk: int) -> tuple[Pointer, Pointer]:
    """In a strip whose groups have `size` chunks, a group's header and one of its chunks."""
    header = w + group * (header_lines(w) + size * chunk_lines(w)) * LANES
    return header, w + ((group + 1) * header_lines(w) + chunk * chunk_lines(w)) * LANES


@inline
def _sweep_groups(tile: Tile, w: Pointer, gap: int, turn: int, details: Any) -> Tile:
    """Chunks `begin` to `end`. The first slab has no `earlier`, and only the last `crosses`."""
    staged, row, begin, end, size, earlier, crosses, ahead = details
    x, at = staged.lines + row * LANES, ahead.at + turn * ahead.gap
    if present(earlier):
        tile = resume(tile, earlier + turn * LANES)
    group = begin // size if begin else 0
    while begin < end:
        stop = min((group + 1) * size, end)
        if header_lines(w):
            prefetch(at)
            prefetch(at + (STRIPS - 1) * ahead.gap)
            at += ahead.pace
        header, lines = _locate(w, size, group, begin)
        rest = Ahead(at, ahead.gap, ahead.pace)
        tile = sweep(tile, x, staged.rows, header, lines, gap, begin, stop, rest)
        at += (stop - begin) * chunk_lines(w) * ahead.pace
        begin, group = stop, group + 1
    if present(crosses):
        tile = uncross(tile, w, staged.crosses + row, crosses + turn * LANES)
    return tile


_multiply_slab = tiled(_sweep_groups)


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
def _decode_slab(
    out: Pointer, crosses: Pointer, w: Pointer, weight: Strips, begin: int, end: int
) -> None:
    """As two `w16` strips. The crosses of their columns add up over the slabs."""
    size = weight.group_chunks
    for own in crosses, crosses + LANES:
        if not begin:
            store(cast(own, "f4"), splat(0))
        group = begin // size
        for chunk in range(begin, end):
            group += chunk == (group + 1) * size
            header, lines = _locate(w, size, group, chunk)
            decode_chunk(out, lines, header)
            add_column_crosses(own, out)
            out += _CHUNK_CELLS
        w += weight.strip_cells


@pasted
def _multiply_block(
    a: Multiply,
    group: int,
    rows: tuple[int, int],
    panels: tuple[int, int],
    then: Pointer,
    part: int,
) -> None:
    """Each slab prefetches the next, evenly over its tiles, and the last what is read `then`.

    A few rows decode their weights in registers. Many decode each slab once.
    """
    weight, chunks, gap, none = a.weight, a.weight.chunks, a.weight.strip_cells, cast(0, "i4")
    cells, tile = weight.cells + group * (weight.columns // LANES) * gap, stack("i4", _ONE_TILE)
    many, tiles = rows[1] - rows[0] > _FEW_ROWS, (rows[1] - rows[0] + TALL - 1) // TALL
    decoding, decoded = is_coded(cells) and many, a.decoded + part * a.decoded_pitch
    swept = chunks * (_CHUNK_CELLS if decoding else chunk_lines(cells) * LANES)
    slabs = (swept - 1) // (SLAB_CELLS if many else 2 * SLAB_CELLS) + 1
    slab, together = (chunks - 1) // slabs + 1, SLAB_PANELS if many else 1
    lines = (swept if decoding else gap) // LANES // slabs
    pace = (LINE_BYTES * (gap // LANES // slabs) - 1) // (tiles * lines) + 1
    after, resumes = panels[0], 0
    while after < panels[1]:
        panel, begin, end = after, resumes, min(resumes + slab, chunks)
        place, w = (panel - panels[0]) & (together - 1), cells + 2 * panel * gap
        if place + 1 < together and panel + 1 < panels[1]:
            after += 1
        else:
            after, resumes = (panel - place, end) if end < chunks else (panel + 1, 0)
        at, step = cast(cells + 2 * after * gap, "u1"), 2 * lines * pace
        ahead = in_one_stream(at if after < panels[1] else cast(then, "u1"), lines, pace)
        if slabs > 1 and after < panels[1]:
            ahead, step = Ahead(at + 4 * gap * resumes // chunks, 4 * gap, pace), lines * pace
        room = a.sums + (part * SLAB_PANELS + place) * UNFINISHED if slabs > 1 else tile
        column, sums, row = group * weight.columns + panel * PANEL, room + PANEL, rows[0]
        for i in range(0, PANEL, LANES):
            prefetch(weight.crosses + column + i)
            prefetch(weight.scales + column + i)
        if decoding:
            _decode_slab(decoded, room, w, weight, begin, end)
        crosses = none if end < chunks else room if decoding else weight.crosses + column
        while row < rows[1]:
            height, earlier = tile_height(rows[1] - row), sums if begin else none
            size = chunks if decoding else weight.group_chunks
            details = a.x, row, begin, end, size, earlier, crosses, ahead
            if decoding:
                plain = cast(decoded + -begin * _CHUNK_CELLS, "w16")
                _multiply_slab(sums, height, plain, (end - begin) * _CHUNK_CELLS, details)
            else:
                _multiply_slab(sums, height, w, gap, details)
            if end == chunks:
                _finish(a, sums, group, row, height, panel * PANEL)
            ahead, row = Ahead(ahead.at + step, ahead.gap, ahead.pace), row + height
            sums += TALL * PANEL if slabs > 1 else 0


@pasted
def multiply(a: Multiply, part: int, parts: int) -> None:
    """Splitting panels shares the memory traffic; splitting rows keeps them in one core's cache."""
    count, across, stacked = a.count[0], a.weight.columns // PANEL, present(a.starts)
    by_rows = not stacked and count >= _SPLIT_ROWS * parts
    rows = share(count, part, parts) if by_rows else (0, count)
    panels = (0, across) if by_rows else share(across, part, parts)
    most = BLOCK_ROWS // 2 if by_rows else BLOCK_ROWS  # few threads leave bandwidth to spare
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
        blocks = (rows[1] - rows[0] + most - 1) // most
        for block in range(blocks):
            start, stop = share(rows[1] - rows[0], block, blocks)
            _multiply_block(a, group, (rows[0] + start, rows[0] + stop), panels, following, part)
        group = after
