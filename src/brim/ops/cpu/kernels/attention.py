"""Grouped-query attention over the paged cache, for any mix of prefill and decode rows.

Keys are taken in stretches that start at fixed positions. Each gives a partial result of its own,
and those are merged in order, so a row's bits do not depend on what else is in the step.

One thread takes one head of a run. A heavy run would leave the others idle, so an `early` call
shares its stretches between all threads and keeps their results, which the main call only merges.
"""

import numpy as np

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.calls import Attend
from brim.ops.cpu.formats import LANES, PANEL
from brim.ops.cpu.kernels.pages import NORM, PEAK, page_offset, prepare, span_at
from brim.ops.cpu.kernels.pointers import cast, inline, outline, pasted, present, share, stack
from brim.ops.cpu.kernels.rounding import fit, store_lines
from brim.ops.cpu.kernels.runs import Run, list_runs, run_at, stretches
from brim.ops.cpu.kernels.stretches import PAGES, Rows, Stretch, clear, merge, weigh
from brim.ops.cpu.kernels.vectors import LOG2_E, exp2, load, splat, store, total
from brim.ops.cpu.layout import BLOCK_UNIT, RUN_ROWS, STRETCH


@outline
def _list_pages(out: Pointer, a: Attend, table: int, head: int, start: int, stop: int) -> int:
    """The offsets of the pages that hold keys `start` to `stop`, or the rest of that stretch."""
    start = min(start, stop - 1)
    first = start // BLOCK_UNIT
    count = (min(stop, (start // STRETCH + 1) * STRETCH) - 1) // BLOCK_UNIT + 1 - first
    block, page = divmod(first, a.pages.block_pages)
    for i in range(count):
        out[i] = page_offset(a.pages, a.tables[table + block], page, head)
        page += 1
        if page == a.pages.block_pages:
            block, page = block + 1, 0
    for i in range(count, PAGES):  # for prefetches that run past the end
        out[i] = out[count - 1]
    return count


@inline
def _same_pages(a: Attend, rows: Rows, one: int, other: int, begin: int) -> bool:
    left, right, end = rows.table[one], rows.table[other], begin + STRETCH
    if left == right or min(rows.last[one], rows.last[other]) < end:
        return bool(left == right)
    block_size, same = a.pages.block_pages * BLOCK_UNIT, True
    for block in range(begin // block_size, (end - 1) // block_size + 1):
        same &= a.tables[left + block] == a.tables[right + block]
    return same


@pasted
def _weigh_stretch(
    a: Attend, out: Pointer, rows: Rows, run: Run, head: int, number: int, part: int, then: Pointer
) -> None:
    """Neighbouring rows take it together if they hold the same pages. `then` is read after it."""
    offsets, upcoming = stack("i8", PAGES), stack("i8", PAGES)
    begin = max(run.begin // BLOCK_UNIT * BLOCK_UNIT, number * STRETCH)
    laid_out = a.values + part * PAGES * a.pages.value_width * LANES
    start = 0
    while start < run.rows:
        stop = start + 1
        while stop < run.rows and _same_pages(a, rows, start, stop, begin):
            stop += 1
        if rows.last[stop - 1] > begin:
            pages = _list_pages(offsets, a, rows.table[start], head, begin, rows.last[stop - 1])
            if stop < run.rows:
                _list_pages(upcoming, a, rows.table[stop], head, begin, rows.last[stop])
            ahead = upcoming if stop < run.rows else then
            weigh(a, out, rows, start, stop, Stretch(begin, pages, offsets, ahead, laid_out))
        start = stop


@outline
def _take_rows(a: Attend, rows: Rows, run: Run, links: Pointer, head: int, room: Pointer) -> None:
    """Describe a run's rows, and round their queries unless all their results are kept."""
    heads, cache = a.heads, a.pages
    group, index = heads.heads // heads.kv_heads, int(run.span)
    token, member = divmod(run.skipped, group)
    for row in range(run.rows):
        if token == span_at(a.spans, index).rows:
            index, token = links[index], 0
        span = span_at(a.spans, index)
        source, position = span.first_row + token, span.length - span.rows + token
        rows.first[row] = max(0, position + 1 - a.window)
        rows.last[row] = position + 1 if a.causal else span.length
        if present(a.ahead):
            rows.last[row] += a.ahead[source]
        rows.table[row], rows.out[row] = span.table, source * heads.heads + head * group + member
        if a.early or run.kept < 0:
            x = heads.queries + source * heads.queries_pitch
            x += (head * group + member) * heads.key_dim
            scale = prepare(room, x, source, heads, cache, a.norm) * a.scale
            factor = fit(room, cache.key_width, PEAK, NORM)
            staged = cast(rows.queries + row * LANES, "i2")
            store_lines(staged, RUN_ROWS, room, cache.key_width, factor, 0)
            rows.scale[row] = scale / factor * (1 / a.soft_cap if a.soft_cap else LOG2_E)
        member += 1
        if member == group:
            token, member = token + 1, 0


@inline
def _start(a: Attend, result: Pointer, query_head: int) -> None:
    """The result of no keys. A sink is a key with a fixed score and no value."""
    width = a.pages.value_width
    clear(result, width)
    if present(a.sinks):
        sink = a.sinks[query_head] * np.float32(LOG2_E)
        store(result + width, exp2(splat(sink - np.ceil(sink))) * splat(1 / LANES))
        store(result + width + LANES, splat(np.ceil(sink)))


@inline
def _finish(a: Attend, place: int, result: Pointer) -> None:
    token, query_head = divmod(place, a.heads.heads)
    out = a.out + token * a.out_pitch + query_head * a.heads.value_dim
    inverse = np.float32(1) / total(load(result + a.pages.value_width))
    whole = a.heads.value_dim // LANES * LANES
    for i in range(0, whole, LANES):
        store(out + i, load(result + i) * splat(inverse))
    for i in range(whole, a.heads.value_dim):
        out[i] = result[i] * inverse


@inline
def _list_stretch(out: Pointer, a: Attend, run: Run, head: int, number: int) -> None:
    span = span_at(a.spans, run.span)
    _list_pages(out, a, span.table, head, max(run.begin, number * STRETCH), int(span.length))


@inline
def _early_share(a: Attend, run: Run, head: int, part: int, parts: int) -> tuple[int, int]:
    """Which of one head's stretches are in a thread's share of all those of a heavy run."""
    each = stretches(run)
    start, stop = share(a.heads.kv_heads * each if run.kept >= 0 else 0, part, parts)
    return max(start - head * each, 0), min(stop - head * each, each)


@pasted
def attend(a: Attend, part: int, parts: int) -> None:
    heads, width, pitch = a.heads, a.pages.value_width, a.pages.value_width + PANEL
    room, lists = heads.room + part * heads.room_pitch, a.lists + part * a.lists_pitch
    links, runs = lists + 1, lists + 1 + a.count[0]
    results = a.results + part * RUN_ROWS * pitch
    rows = Rows(
        a.queries + part * RUN_ROWS * a.pages.key_width // 2,
        stack("f4", RUN_ROWS),
        stack("i8", RUN_ROWS),
        stack("i8", RUN_ROWS),
        stack("i8", RUN_ROWS),
        stack("i8", RUN_ROWS),
    )
    if a.early:
        lists[0] = list_runs(a, runs, links, parts)
    then, count = stack("i8", PAGES), lists[0]
    items = count * heads.kv_heads  # head by head, so that runs find each other's pages cached
    stride = 1 if a.early else parts
    for item in range(part % stride, items, stride):
        head, index = divmod(item, count)
        run = run_at(runs, index)
        start, stop = _early_share(a, run, head, part, parts) if a.early else (0, stretches(run))
        if start >= stop:
            continue
        _take_rows(a, rows, run, links, head, room)
        for row in range(run.rows):
            _start(a, results + row * pitch, rows.out[row] % heads.heads)
        for step in range(start, stop):
            number, out = run.begin // STRETCH + step, results
            kept = a.kept + (run.kept + (head * stretches(run) + step) * run.rows) * pitch
            if a.early:
                out = kept
                for row in range(run.rows):
                    clear(kept + row * pitch, width)
            elif run.kept >= 0:
                for row in range(run.rows):
                    merge(results + row * pitch, kept + row * pitch, width)
                continue
            after, ahead = (item, number + 1) if step + 1 < stop else (item + stride, 0)
            next_head, next_index = divmod(min(after, items - 1), count)
            _list_stretch(then, a, run_at(runs, next_index), next_head, ahead)
            _weigh_stretch(a, out, rows, run, head, number, part, then)
        if not a.early:
            for row in range(run.rows):
                _finish(a, rows.out[row], results + row * pitch)
