"""Grouped-query attention over the paged cache, for any mix of prefill and decode rows.

Keys are taken in stretches that start at fixed positions. Each gives a partial result of its own,
and those are merged in order, so a row's bits do not depend on what else is in the step.

The heads of all runs are laid end to end, and each thread takes an equal share of their cost. Where
a share ends inside one, its stretches are split and their results kept, for a second call to merge.
"""

import numpy as np

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.calls import Attend
from brim.ops.cpu.formats import LANES, PANEL
from brim.ops.cpu.kernels.pages import NORM, PEAK, page_offset, prepare, span_at
from brim.ops.cpu.kernels.pointers import (
    cast,
    inline,
    outline,
    pasted,
    prefetch,
    prefetch_to_write,
    present,
    share,
    stack,
)
from brim.ops.cpu.kernels.rounding import fit, store_lines
from brim.ops.cpu.kernels.runs import Run, cost, following, list_runs, run_at, stretch_at, stretches
from brim.ops.cpu.kernels.stretches import PAGES, Rows, Stretch, clear, merge, weigh
from brim.ops.cpu.kernels.vectors import LOG2_E, exp2, load, splat, store, total
from brim.ops.cpu.layout import BLOCK_UNIT, RUN_ROWS, SPLIT_FIELDS, STRETCH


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
    """Describe a run's rows, and round their queries if they are to be multiplied."""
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
        if not a.merging:
            x = heads.queries + source * heads.queries_pitch
            x += (head * group + member) * heads.key_dim
            scale = prepare(room, x, source, heads, cache, a.norm) * a.scale
            factor = fit(room, cache.key_width, PEAK, NORM)
            staged = cast(rows.queries + row * LANES, "i2")
            store_lines(staged, RUN_ROWS, room, cache.key_width, factor, 0)
            out = a.out + source * a.out_pitch + (head * group + member) * heads.value_dim
            for i in range(0, heads.value_dim, LANES):
                prefetch_to_write(out + i)
            rows.scale[row] = scale / factor * LOG2_E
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
def _prefetch_rows(a: Attend, run: Run, head: int) -> None:
    """The queries of a run's first span, which another core may have written."""
    heads, span = a.heads, span_at(a.spans, run.span)
    group = heads.heads // heads.kv_heads
    first = run.skipped // group
    for token in range(first, min(span.rows, (run.skipped + run.rows - 1) // group + 1)):
        source = span.first_row + token
        x = heads.queries + source * heads.queries_pitch + head * group * heads.key_dim
        for i in range(0, group * heads.key_dim, LANES):
            prefetch(x + i)
        for i in range(0, 2 * heads.half, LANES):
            prefetch(heads.angles + source * heads.angles_pitch + i)


@inline
def _merge_split(a: Attend, results: Pointer, rows: Rows, run: Run, kept: Pointer) -> None:
    width, pitch = a.pages.value_width, a.pages.value_width + PANEL
    for row in range(run.rows):
        result = results + row * pitch
        _start(a, result, rows.out[row] % a.heads.heads)
        for step in range(stretches(run)):
            merge(result, kept + (step * run.rows + row) * pitch, width)
        _finish(a, rows.out[row], result)


@pasted
def attend(a: Attend, part: int, parts: int) -> None:
    heads, width, pitch = a.heads, a.pages.value_width, a.pages.value_width + PANEL
    room, merged = heads.room + part * heads.room_pitch, a.lists + part * a.lists_pitch
    links, runs = merged + SPLIT_FIELDS, merged + SPLIT_FIELDS + a.count[0]
    results, then = a.results + part * RUN_ROWS * pitch, stack("i8", PAGES)
    rows = Rows(
        a.queries + part * RUN_ROWS * a.pages.key_width // 2,
        stack("f4", RUN_ROWS),
        stack("i8", RUN_ROWS),
        stack("i8", RUN_ROWS),
        stack("i8", RUN_ROWS),
        stack("i8", RUN_ROWS),
    )
    if a.merging:
        if merged[0] >= 0:
            run = run_at(runs, merged[0])
            _take_rows(a, rows, run, links, int(merged[1]), room)
            _merge_split(a, results, rows, run, a.kept + merged[2] * pitch)
        return
    count, work, merged[0] = list_runs(a, runs, links), 0, -1
    for index in range(count):
        work += cost(run_at(runs, index)) * heads.kv_heads
    low, high = share(work, part, parts)
    next_index = next_head = done = taken = 0
    while done < high:
        index, head, run, before = next_index, next_head, run_at(runs, next_index), done
        next_index, next_head = following(runs, count, heads.kv_heads, index, head)
        done, each, kept = done + cost(run), stretches(run), taken
        start, stop = 0, each if low <= (before + done) // 2 < high else 0
        split = each > 1 and taken + each * run.rows <= a.kept_rows
        split = split and ((before + 1) * parts - 1) // work != (done * parts - 1) // work
        if split:
            start, stop = stretch_at(run, low - before), stretch_at(run, high - before)
            taken += each * run.rows
            if before >= low:
                merged[0], merged[1], merged[2] = index, head, kept
        if start >= stop:
            continue
        _take_rows(a, rows, run, links, head, room)
        upcoming = run_at(runs, min(next_index, count - 1))
        _prefetch_rows(a, upcoming, next_head)
        for row in range(run.rows):
            _start(a, results + row * pitch, rows.out[row] % heads.heads)
        for step in range(start, stop):
            number, out = run.begin // STRETCH + step, results
            if split:
                out = a.kept + (kept + step * run.rows) * pitch
                for row in range(run.rows):
                    clear(out + row * pitch, width)
            if step + 1 < stop:
                _list_stretch(then, a, run, head, number + 1)
            else:
                _list_stretch(then, a, upcoming, next_head, 0)
            _weigh_stretch(a, out, rows, run, head, number, part, then)
        for row in range(0 if split else run.rows):
            _finish(a, rows.out[row], results + row * pitch)
