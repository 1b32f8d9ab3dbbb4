"""The paged cache, and what happens to a head's vector before it is stored or used.

A page holds 32 tokens of one head, laid out as weights so that attention is two tiled products:
a scale for each key and each value, two strips of keys (a column is a token), then strips of
values (a column is a dimension).
"""

from typing import Any

from numba import types

from brim.ops.buffers import Span
from brim.ops.cpu.arguments import Heads, Norm, Pages, Pointer
from brim.ops.cpu.calls import Remember
from brim.ops.cpu.formats import LANES, PANEL, UNBOUNDED, WIDE
from brim.ops.cpu.kernels.latents import rotate_pairs
from brim.ops.cpu.kernels.pointers import (
    cast,
    holds,
    inline,
    outline,
    prefetch,
    prefetch_to_write,
    reader,
    share,
)
from brim.ops.cpu.kernels.rounding import fit, gather, store_lines
from brim.ops.cpu.kernels.tiles import chunk_lines
from brim.ops.cpu.kernels.vectors import hadamard, keep_between, load, store
from brim.ops.cpu.layout import BLOCK_UNIT, PAGE_SCALES

PEAK, NORM = 32767, WIDE.norm
_BYTE_PEAK = 127
_SPAN_FIELDS = len(Span._fields)
_read_span = reader(Span, [types.int32] * _SPAN_FIELDS)


@inline
def span_at(spans: Pointer, index: int) -> Any:
    return _read_span(spans + index * _SPAN_FIELDS)


@inline
def page_offset(pages: Pages, block: int, page: int, head: int) -> int:
    return block * pages.block_cells + (head * pages.block_pages + page) * pages.page_cells


@inline
def strip_cells(pages: Pages, depth: int) -> int:
    return depth * int(chunk_lines(pages.cells))


@inline
def values_offset(pages: Pages) -> int:
    return PAGE_SCALES + 2 * strip_cells(pages, pages.key_width)


@outline
def prepare(out: Pointer, x: Pointer, row: int, heads: Heads, pages: Pages, norm: Norm) -> Any:
    """A query or key, normed and rotated, as floats. Returns a factor still to be applied."""
    half, angles = heads.half, heads.angles + row * heads.angles_pitch
    plain = out + heads.room_pitch // 2
    scale = gather(plain, x, heads.key_dim, pages.key_width, norm.gain, norm.epsilon)
    for i in range(0, pages.key_width, LANES):
        store(out + i, load(plain + i))
    if holds(pages.cells, "latent"):
        rotate_pairs(out + heads.value_dim, plain + heads.value_dim, angles, half, 1.0)
        return scale
    for i in range(0, half, LANES):
        cos, sin = load(angles + i), load(angles + half + i)
        low, high = load(plain + i), load(plain + half + i)
        for at, v in (out + i, low * cos - high * sin), (out + half + i, high * cos + low * sin):
            store(at, v if i + LANES <= half else keep_between(0, half - i, v, load(at)))
    if holds(pages.cells, "kv8"):  # keys have outliers, which eight bits cannot afford
        for i in range(0, pages.key_width, PANEL):
            left, right = load(out + i), load(out + i + LANES)
            store(out + i, hadamard(left + right))
            store(out + i + LANES, hadamard(left - right))
        scale /= PANEL**0.5
    return scale


@inline
def _put(strip: Pointer, column: int, depth: int, value: int) -> None:
    if holds(strip, "kv8"):
        cast(strip + (depth >> 2) * LANES + column, "i1")[(depth & 1) * 2 + (depth >> 1 & 1)] = (
            value
        )
    else:
        cast(strip + (depth >> 1) * LANES + column, "i2")[depth & 1] = value


@inline
def _store_value(page: Pointer, token: int, x: Pointer, room: Pointer, a: Remember) -> None:
    pages, rounded = a.pages, cast(room + a.heads.room_pitch // 2, "i2")
    norm = a.value_norm
    scale = gather(room, x, a.heads.value_dim, pages.value_width, norm.gain, norm.epsilon)
    peak = _BYTE_PEAK if holds(pages.cells, "kv8") else PEAK
    factor = fit(room, pages.value_width, peak, UNBOUNDED)
    store_lines(rounded, 1, room, pages.value_width, factor, 0)
    cast(page, "f4")[BLOCK_UNIT + token] = scale / factor
    for i in range(pages.value_width // LANES):
        strip = page + values_offset(pages) + i * strip_cells(pages, BLOCK_UNIT)
        for j in range(LANES):
            _put(strip, j, token, rounded[i * LANES + j])


@inline
def _prepare_latent(room: Pointer, x: Pointer, row: int, a: Remember) -> Any:
    """Like `prepare`, but only the first part is normed and only the rest is rotated."""
    heads, width = a.heads, a.pages.key_width
    scale = gather(room, x, heads.value_dim, width, a.norm.gain, a.norm.epsilon)
    angles = heads.angles + row * heads.angles_pitch
    rotate_pairs(room + heads.value_dim, x + heads.value_dim, angles, heads.half, 1 / scale)
    return scale


@inline
def _place(a: Remember, row: int, head: int) -> tuple[Pointer, int]:
    number, token = divmod(a.slots[row], BLOCK_UNIT)
    block, within = divmod(number, a.pages.block_pages)
    return a.pages.cells + page_offset(a.pages, block, within, head), token


@inline
def _prefetch_place(a: Remember, row: int, head: int) -> None:
    """A key is a column, so it touches every line of its strip."""
    heads = a.heads
    keys = heads.keys + row * heads.keys_pitch
    for i in range(0, heads.key_dim, LANES):
        prefetch(keys + head * heads.key_dim + i)
    for i in range(0, heads.value_dim, LANES):
        prefetch(keys + heads.kv_heads * heads.key_dim + head * heads.value_dim + i)
    for i in range(0, 2 * heads.half, LANES):
        prefetch(heads.angles + row * heads.angles_pitch + i)
    page, token = _place(a, row, head)
    cells = strip_cells(a.pages, a.pages.key_width)
    for i in range(0, cells, LANES):
        prefetch_to_write(page + PAGE_SCALES + token // LANES * cells + i)
    for i in range(0, PAGE_SCALES, LANES):
        prefetch_to_write(page + i)
    cells = strip_cells(a.pages, BLOCK_UNIT)
    line = token * cells // BLOCK_UNIT // LANES * LANES
    for i in range(values_offset(a.pages), a.pages.page_cells, cells):
        prefetch_to_write(page + i + line)


@inline
def remember(a: Remember, part: int, parts: int) -> None:
    """Store each row's keys and values in its slot."""
    heads, pages = a.heads, a.pages
    room = heads.room + part * heads.room_pitch
    rounded = cast(room + heads.room_pitch // 2, "i2")
    start, stop = share(a.count[0] * heads.kv_heads, part, parts)
    for item in range(start, stop):
        row, head = divmod(item, heads.kv_heads)
        if a.slots[row] < 0:
            continue
        page, token = _place(a, row, head)
        if item + 1 < stop:
            _prefetch_place(a, *divmod(item + 1, heads.kv_heads))
        keys = heads.keys + row * heads.keys_pitch

        if holds(pages.cells, "latent"):
            scale = _prepare_latent(room, keys, row, a)
            factor = fit(room, pages.key_width, PEAK, NORM)
            cast(page, "f4")[BLOCK_UNIT + token] = scale / factor
        else:
            values = keys + heads.kv_heads * heads.key_dim
            _store_value(page, token, values + head * heads.value_dim, room, a)
            scale = prepare(room, keys + head * heads.key_dim, row, heads, pages, a.norm)
            peak = _BYTE_PEAK if holds(pages.cells, "kv8") else PEAK
            factor = fit(room, pages.key_width, peak, NORM)
        store_lines(rounded, 1, room, pages.key_width, factor, 0)
        cast(page, "f4")[token] = scale / factor
        strip = page + PAGE_SCALES + token // LANES * strip_cells(pages, pages.key_width)
        if holds(strip, "kv8"):
            for i in range(pages.key_width):
                _put(strip, token % LANES, i, rounded[i])
        else:
            for i in range(pages.key_width // 2):
                strip[i * LANES + token % LANES] = cast(rounded, "i4")[i]
