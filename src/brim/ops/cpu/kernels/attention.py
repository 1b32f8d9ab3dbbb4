"""Grouped-query attention over the paged cache, for any mix of prefill and decode rows.

Keys are taken in stretches that start at fixed positions. Each gives a partial result of its own,
and those are merged in order, so a row's bits do not depend on what else is in the step.
"""

from typing import Any, NamedTuple

import numpy as np

from brim.ops.buffers import Span
from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.calls import Attend
from brim.ops.cpu.formats import LANES, PANEL
from brim.ops.cpu.kernels.activations import tanh
from brim.ops.cpu.kernels.latents import lay_out_values
from brim.ops.cpu.kernels.pages import (
    NORM,
    PEAK,
    VALUE_PEAK,
    page_offset,
    prepare,
    span_at,
    strip_cells,
    values_offset,
)
from brim.ops.cpu.kernels.pointers import cast, holds, inline, outline, prefetch, present, stack
from brim.ops.cpu.kernels.rounding import fit, store_lines
from brim.ops.cpu.kernels.tiles import TALL, Tile, sweep, tiled
from brim.ops.cpu.kernels.vectors import (
    LOG2_E,
    exp2,
    fma,
    keep_between,
    largest,
    load,
    maximum,
    rough_exp2,
    splat,
    store,
    total,
)
from brim.ops.cpu.layout import BLOCK_UNIT, PAGE_SCALES, RUN_ROWS, STRETCH

_PAGES = STRETCH // BLOCK_UNIT
_TILE = TALL * PANEL  # scores are [page][row][token], and weights the same in 16 bits
_SCORES = _PAGES * _TILE
_WEIGHT_SUM = (1 << 31) // VALUE_PEAK - 2 * STRETCH
_LOWEST = -1e30


class _Rows(NamedTuple):
    """A number for each row of a run."""

    scale: Pointer  # turns a product of rounded vectors into a score
    first: Pointer  # the keys that it sees
    last: Pointer
    top: Pointer  # the largest score so far, in powers of two
    mass: Pointer  # the sum of the weights so far, relative to that


@inline
def _sweep_pages(tile: Tile, w: Pointer, gap: int, turn: int, details: Any) -> Tile:
    """Sum over `count` pages, each `chunks` deep, prefetching the same part of other pages."""
    x, x_rows, chunks, offsets, count, ahead, ahead_offsets = details
    for i in range(count):
        start = ahead + ahead_offsets[i] + turn * gap
        tile = sweep(tile, x, x_rows, w + offsets[i], gap, 0, chunks, start, LANES)
        x += x_rows * LANES
    return tile


_multiply_pages = tiled(_sweep_pages)


@outline
def _softmax(
    weights: Pointer,
    shares: Pointer,
    scores: Pointer,
    scales: Pointer,
    state: _Rows,
    row: int,
    rows: int,
    begin: int,
    pages: int,
    soft_cap: float,
) -> None:
    """Turn a tile's products into rounded weights for the values, whose scales they absorb.

    `shares` gets two factors a row: for the result so far, and for the product with the values.
    Each pass covers all rows before the next begins, which hides the latency of the reductions.
    """
    tops, masses, factors = stack("f4", LANES), stack("f4", LANES), stack("f4", LANES)
    for r in range(rows):
        first, last = state.first[row + r] - begin, state.last[row + r] - begin
        scale, top = splat(state.scale[row + r]), splat(_LOWEST)
        for page in range(pages):
            at, key_scales = scores + page * _TILE + r * PANEL, scales + page * PAGE_SCALES
            left = load(at) * load(key_scales) * scale
            right = load(at + LANES) * load(key_scales + LANES) * scale
            if soft_cap:
                left, right = tanh(left) * splat(soft_cap), tanh(right) * splat(soft_cap)
            start, stop = first - page * BLOCK_UNIT, last - page * BLOCK_UNIT
            if start > 0 or stop < BLOCK_UNIT:
                left = keep_between(start, stop, left, splat(_LOWEST))
                right = keep_between(start - LANES, stop - LANES, right, splat(_LOWEST))
            store(at, left)
            store(at + LANES, right)
            top = maximum(top, maximum(left, right))
        tops[r] = largest(top)
    for r in range(rows):
        first, last = state.first[row + r] - begin, state.last[row + r] - begin
        top, mass, weight_sum, weight_peak = splat(tops[r]), splat(0), splat(0), splat(1e-30)
        for page in range(pages):
            at = scores + page * _TILE + r * PANEL
            value_scales = scales + page * PAGE_SCALES + BLOCK_UNIT
            low, high = rough_exp2(load(at) - top), rough_exp2(load(at + LANES) - top)
            left, right = low * load(value_scales), high * load(value_scales + LANES)
            start, stop = first - page * BLOCK_UNIT, last - page * BLOCK_UNIT
            if start > 0 or stop < BLOCK_UNIT:  # unseen slots may hold anything, even a NaN
                low = keep_between(start, stop, low, splat(0))
                left = keep_between(start, stop, left, splat(0))
                high = keep_between(start - LANES, stop - LANES, high, splat(0))
                right = keep_between(start - LANES, stop - LANES, right, splat(0))
            store(at, left)
            store(at + LANES, right)
            mass += low + high
            weight_sum += left + right
            weight_peak = maximum(weight_peak, maximum(left, right))
        masses[r] = total(mass)
        by_peak = np.float32(PEAK) / largest(weight_peak)
        by_sum = np.float32(_WEIGHT_SUM) / total(weight_sum)
        factors[r] = by_peak if by_peak < by_sum else by_sum
    for r in range(rows):
        for page in range(pages):
            at = page * _TILE + r * PANEL
            store_lines(weights + at, 1, scores + at, BLOCK_UNIT, factors[r], 0)
    before = load(state.top + row)
    after = maximum(before, load(tops))
    old, new = exp2(before - after), exp2(load(tops) - after)
    mass = fma(load(state.mass + row), old, load(masses) * new)
    store(state.top + row, keep_between(0, rows, after, before))
    store(state.mass + row, keep_between(0, rows, mass, load(state.mass + row)))
    store(shares, old)
    store(shares + LANES, new / load(factors))


@inline
def _list_runs(a: Attend, runs: Pointer) -> int:
    """A run is a span and the first of up to `RUN_ROWS` of its rows, a row being token and head."""
    count, group = 0, a.heads.heads // a.heads.kv_heads
    for index in range(a.count[0]):
        for first in range(0, span_at(a.spans, index).rows * group, RUN_ROWS):
            runs[2 * count], runs[2 * count + 1] = index, first
            count += 1
    return count


@outline
def _list_pages(out: Pointer, a: Attend, span: Span, head: int, start: int, stop: int) -> int:
    """The offsets of the pages that hold keys `start` to `stop`, or the rest of that stretch."""
    first = start // BLOCK_UNIT
    count = (min(stop, (start // STRETCH + 1) * STRETCH) - 1) // BLOCK_UNIT + 1 - first
    block, page = divmod(first, a.pages.block_pages)
    for i in range(count):
        out[i] = page_offset(a.pages, a.tables[span.table + block], page, head)
        page += 1
        if page == a.pages.block_pages:
            block, page = block + 1, 0
    for i in range(count, _PAGES):  # for prefetches that run past the end
        out[i] = out[count - 1]
    return count


@inline
def _attend_to_stretch(
    a: Attend,
    queries: Pointer,
    results: Pointer,
    laid_out: Pointer,
    state: _Rows,
    rows: int,
    begin: int,
    offsets: Pointer,
    pages: int,
    upcoming: Pointer,
) -> None:
    """Keys prefetch their values, and values the keys of the `upcoming` pages."""
    scores, weights = stack("f4", _SCORES), stack("i2", _SCORES)
    scales, shares = stack("f4", _SCORES), stack("f4", PANEL)
    cache, width = a.pages, a.pages.value_width
    keys, values = cache.cells + PAGE_SCALES, cache.cells + values_offset(cache)
    key_gap, value_gap = strip_cells(cache, cache.key_width), strip_cells(cache, BLOCK_UNIT)
    for page in range(pages):
        for i in range(0, PAGE_SCALES, LANES):
            store(
                scales + page * PAGE_SCALES + i, load(cast(cache.cells + offsets[page], "f4") + i)
            )
            prefetch(cache.cells + upcoming[page] + i)
    value_offsets = offsets
    if holds(cache.cells, "latent"):
        values, value_offsets = laid_out, stack("i8", _PAGES)
        for page in range(pages):
            value_offsets[page] = page * width * LANES
            lay_out_values(values + value_offsets[page], keys + offsets[page], cache)
    for row in range(0, rows, TALL):
        height, x = min(TALL, rows - row), queries + row * LANES
        for page in range(pages):
            at = offsets + page
            details = x, RUN_ROWS, cache.key_width // LANES, at, 1, values, value_offsets + page
            _multiply_pages(scores + page * _TILE, height, keys, key_gap, details)
        cap = a.soft_cap * LOG2_E
        _softmax(weights, shares, scores, scales, state, row, height, begin, pages, cap)
        for column in range(0, width, PANEL):
            strip = column // LANES * value_gap
            details = cast(weights, "i4"), TALL, 2, value_offsets, pages, keys + strip, upcoming
            _multiply_pages(scores, height, values + strip, value_gap, details)
            for r in range(height):
                old, new = splat(shares[r]), splat(shares[LANES + r])
                for i in range(0, PANEL, LANES):
                    at_result = results + (row + r) * width + column + i
                    store(at_result, fma(load(at_result), old, load(scores + r * PANEL + i) * new))


_STATE = RUN_ROWS + LANES


@inline
def attend(a: Attend, part: int, parts: int) -> None:
    heads, cache = a.heads, a.pages
    group, width = heads.heads // heads.kv_heads, cache.value_width
    room, runs = heads.room + part * heads.room_pitch, a.runs + part * a.runs_pitch
    queries = a.queries + part * RUN_ROWS * cache.key_width // 2
    results = a.results + part * RUN_ROWS * width
    laid_out = a.values + part * _PAGES * width * LANES
    state = _Rows(
        stack("f4", _STATE),
        stack("i8", _STATE),
        stack("i8", _STATE),
        stack("f4", _STATE),
        stack("f4", _STATE),
    )
    offsets, upcoming = stack("i8", _PAGES), stack("i8", _PAGES)
    count = _list_runs(a, runs)
    items = count * heads.kv_heads  # head by head, so that a shared prefix stays in the cache
    for item in range(part, items, parts):
        head, run = divmod(item, count)
        span, skipped = span_at(a.spans, runs[2 * run]), runs[2 * run + 1]
        rows = min(RUN_ROWS, span.rows * group - skipped)
        for row in range(rows):
            token, member = divmod(skipped + row, group)
            source, position = span.first_row + token, span.length - span.rows + token
            x = heads.queries + source * heads.queries_pitch
            x += (head * group + member) * heads.key_dim
            scale = prepare(room, x, source, heads, cache, a.norm) * a.scale
            factor = fit(room, cache.key_width, PEAK, NORM)
            staged = cast(queries + row * LANES, "i2")
            store_lines(staged, RUN_ROWS, room, cache.key_width, factor, 0)
            state.scale[row] = scale / factor * (1 / a.soft_cap if a.soft_cap else LOG2_E)
            state.first[row] = max(0, position + 1 - a.window)
            state.last[row] = position + 1 if a.causal else span.length
            state.top[row], state.mass[row] = _LOWEST, 0
            if present(a.sinks):
                state.top[row], state.mass[row] = a.sinks[head * group + member] * LOG2_E, 1
        for i in range(0, rows * width, LANES):
            store(results + i, splat(0))

        begin, end = state.first[0] // BLOCK_UNIT * BLOCK_UNIT, state.last[rows - 1]
        while begin < end:
            pages = _list_pages(offsets, a, span, head, begin, end)
            after = begin + pages * BLOCK_UNIT
            if after < end:
                _list_pages(upcoming, a, span, head, after, end)
            else:
                next_head, next_run = divmod(min(item + parts, items - 1), count)
                next_span = span_at(a.spans, runs[2 * next_run])
                start = max(0, next_span.length - a.window)
                _list_pages(upcoming, a, next_span, next_head, start, int(next_span.length))
            _attend_to_stretch(
                a, queries, results, laid_out, state, rows, begin, offsets, pages, upcoming
            )
            begin = after

        for row in range(rows):
            token, member = divmod(skipped + row, group)
            out = a.out + (span.first_row + token) * a.out_pitch
            out += (head * group + member) * heads.value_dim
            result, inverse = results + row * width, np.float32(1) / state.mass[row]
            whole = heads.value_dim // LANES * LANES
            for i in range(0, whole, LANES):
                store(out + i, load(result + i) * splat(inverse))
            for i in range(whole, heads.value_dim):
                out[i] = result[i] * inverse
