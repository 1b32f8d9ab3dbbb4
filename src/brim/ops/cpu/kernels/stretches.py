"""Attention of some query rows to one stretch of keys, and the merging of such partial results.

A partial result is a row of floats: the weighted sum of the values, a vector whose lanes add up to
the sum of the weights, and a vector of the power of two that both are relative to.
"""

from typing import Any, NamedTuple

import numpy as np

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.calls import Attend
from brim.ops.cpu.formats import LANES, LINE_BYTES, PANEL
from brim.ops.cpu.kernels.latents import lay_out_values
from brim.ops.cpu.kernels.pages import PEAK, strip_cells, values_offset
from brim.ops.cpu.kernels.pointers import cast, holds, inline, outline, pasted, prefetch, stack
from brim.ops.cpu.kernels.tiles import TALL, Tile, in_one_stream, sweep, tiled
from brim.ops.cpu.kernels.vectors import (
    fma,
    keep_between,
    largest,
    load,
    maximum,
    power_of_two,
    rough_exp2,
    splat,
    store,
    store_pair,
    total,
)
from brim.ops.cpu.layout import BLOCK_UNIT, PAGE_SCALES, RUN_ROWS, STRETCH

PAGES = STRETCH // BLOCK_UNIT
_LOWEST = -1e30
_TILE = TALL * PANEL  # scores are [page][row][token], and weights the same in 16 bits
_SCORES = PAGES * _TILE


class Rows(NamedTuple):
    """A run's queries, and a number for each."""

    queries: Pointer
    scale: Pointer  # turns a product of rounded vectors into a score, in powers of two
    first: Pointer  # the keys that it sees
    last: Pointer
    table: Pointer  # where its blocks are listed
    out: Pointer  # where its result goes


class Stretch(NamedTuple):
    begin: int  # the first key of its first page
    pages: int
    offsets: Pointer
    upcoming: Pointer  # those of the pages that will be read next
    laid_out: Pointer  # room for a latent cache's values


@inline
def _sweep_pages(tile: Tile, w: Pointer, gap: int, turn: int, details: Any) -> Tile:
    """Sum over `count` pages, each `chunks` deep, prefetching the same part of other pages."""
    x, x_rows, chunks, offsets, count, ahead, ahead_offsets = details
    for i in range(count):
        stream = in_one_stream(cast(ahead + ahead_offsets[i] + turn * gap, "u1"), 0, LINE_BYTES)
        tile = sweep(tile, x, x_rows, w, w + offsets[i], gap, 0, chunks, stream)
        x += x_rows * LANES
    return tile


_multiply_pages = tiled(_sweep_pages)


@inline
def _seen(first: int, last: int, left: Any, right: Any, otherwise: float) -> tuple[Any, Any]:
    """A page's numbers for keys `first` to `last`. Other slots may hold anything, even a NaN."""
    if first > 0 or last < BLOCK_UNIT:
        left = keep_between(first, last, left, splat(otherwise))
        right = keep_between(first - LANES, last - LANES, right, splat(otherwise))
    return left, right


@outline
def _softmax(
    weights: Pointer,
    units: Pointer,
    tails: Pointer,
    sums: Pointer,
    scales: Pointer,
    rows: Rows,
    row: int,
    height: int,
    begin: int,
    pages: int,
) -> None:
    """Turn a tile's products into rounded weights for the values, whose scales they absorb.

    A row's weights add up to `PEAK`, and `units` gets what one of them is worth. Each pass covers
    all rows before the next begins, which hides the latency of the reductions.
    """
    scores = cast(sums, "f4")
    for r in range(height):
        first, last = rows.first[row + r] - begin, rows.last[row + r] - begin
        scale, top = splat(rows.scale[row + r]), splat(_LOWEST)
        for page in range(pages):
            at, key_scales = scores + page * _TILE + r * PANEL, scales + page * PAGE_SCALES
            left = load(cast(at, "i4")) * load(key_scales) * scale
            right = load(cast(at, "i4") + LANES) * load(key_scales + LANES) * scale
            left, right = _seen(first - page * PANEL, last - page * PANEL, left, right, _LOWEST)
            store(at, left)
            store(at + LANES, right)
            top = maximum(top, maximum(left, right))
        store(tails + r * PANEL + LANES, splat(np.ceil(largest(top))))
    for r in range(height):
        first, last = rows.first[row + r] - begin, rows.last[row + r] - begin
        top, mass, weight_sum = load(tails + r * PANEL + LANES), splat(0), splat(1e-30)
        for page in range(pages):
            at = scores + page * _TILE + r * PANEL
            value_scales = scales + page * PAGE_SCALES + BLOCK_UNIT
            low, high = rough_exp2(load(at) - top), rough_exp2(load(at + LANES) - top)
            left, right = low * load(value_scales), high * load(value_scales + LANES)
            low, high = _seen(first - page * PANEL, last - page * PANEL, low, high, 0)
            left, right = _seen(first - page * PANEL, last - page * PANEL, left, right, 0)
            store(at, left)
            store(at + LANES, right)
            mass += low + high
            weight_sum += left + right
        store(tails + r * PANEL, mass)
        units[r] = total(weight_sum) * np.float32(1 / (PEAK - 1))
    for r in range(height):
        factor = splat(np.float32(1) / units[r])
        for at in range(r * PANEL, pages * _TILE, _TILE):
            store_pair(weights + at, load(scores + at), load(scores + at + LANES), factor)


@inline
def _merge_tails(tail: Pointer, other: Pointer) -> tuple[Any, Any]:
    """Returns the factors by which the values before each tail are to be added."""
    before, own = load(tail + LANES), load(other + LANES)
    after = maximum(before, own)
    old, new = power_of_two(before - after), power_of_two(own - after)
    store(tail, fma(load(tail), old, load(other) * new))
    store(tail + LANES, after)
    return old, new


@pasted
def weigh(a: Attend, out: Pointer, rows: Rows, start: int, stop: int, stretch: Stretch) -> None:
    """Merge a stretch into the results of rows `start` to `stop`, which read the same pages.

    Keys prefetch their values, and values the keys that the next tile reads.
    """
    sums, weights = stack("i4", _SCORES), stack("i2", _SCORES)
    scales, units = stack("f4", _SCORES), stack("f4", LANES)
    tails, shares = stack("f4", _TILE), stack("f4", _TILE)
    cache, width, offsets = a.pages, a.pages.value_width, stretch.offsets
    keys, values = cache.cells + PAGE_SCALES, cache.cells + values_offset(cache)
    key_gap, value_gap = strip_cells(cache, cache.key_width), strip_cells(cache, BLOCK_UNIT)
    for page in range(stretch.pages):
        source = cast(cache.cells + offsets[page], "f4")
        for i in range(0, PAGE_SCALES, LANES):
            store(scales + page * PAGE_SCALES + i, load(source + i))
            prefetch(cache.cells + stretch.upcoming[page] + i)
    value_offsets = offsets
    if holds(cache.cells, "latent"):
        values, value_offsets = stretch.laid_out, stack("i8", PAGES)
        for page in range(stretch.pages):
            value_offsets[page] = page * width * LANES
            lay_out_values(values + value_offsets[page], keys + offsets[page], cache)
    begin, pages, pitch = stretch.begin, stretch.pages, width + PANEL
    for row in range(start, stop, TALL):
        height, x, results = min(TALL, stop - row), rows.queries + row * LANES, out + row * pitch
        for page in range(pages):
            at = offsets + page
            details = x, RUN_ROWS, cache.key_width // LANES, at, 1, values, value_offsets + page
            _multiply_pages(sums + page * _TILE, height, keys, key_gap, details)
        for i in range(0, height * pitch, LANES):
            prefetch(results + i)
        _softmax(weights, units, tails, sums, scales, rows, row, height, begin, pages)
        for r in range(height):
            old, new = _merge_tails(results + r * pitch + width, tails + r * PANEL)
            store(shares + r * PANEL, old)
            store(shares + r * PANEL + LANES, new)
        ahead = stretch.upcoming if row + TALL >= stop else offsets
        for column in range(0, width, PANEL):
            strip, x = column // LANES * value_gap, cast(weights, "i4")
            details = x, TALL, 2, value_offsets, pages, keys + strip, ahead
            _multiply_pages(sums, height, values + strip, value_gap, details)
            for r in range(height):
                old, new = load(shares + r * PANEL), load(shares + r * PANEL + LANES)
                for i in range(0, PANEL, LANES):
                    to, own = results + r * pitch + column + i, load(sums + r * PANEL + i)
                    store(to, fma(load(to), old, own * splat(units[r]) * new))


@inline
def merge(result: Pointer, partial: Pointer, width: int) -> None:
    """The same bits as weighing its stretch into `result`, since all factors are powers of two."""
    old, new = _merge_tails(result + width, partial + width)
    for i in range(0, width, LANES):
        store(result + i, fma(load(result + i), old, load(partial + i) * new))


@inline
def clear(result: Pointer, width: int) -> None:
    for i in range(0, width + LANES, LANES):
        store(result + i, splat(0))
    store(result + width + LANES, splat(_LOWEST))
