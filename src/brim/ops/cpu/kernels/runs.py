"""Divides a step's attention into runs: query rows that take one pass over the cache together.

A row is a token and one of the query heads that share a key head. A long span is cut into several
runs. Short spans that start with the same blocks are joined in one, which reads those blocks once.
"""

from typing import Any, NamedTuple

from numba import types

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.calls import Attend
from brim.ops.cpu.formats import UNBOUNDED
from brim.ops.cpu.kernels.pages import span_at
from brim.ops.cpu.kernels.pointers import inline, outline, present, reader
from brim.ops.cpu.layout import BLOCK_UNIT, RUN_FIELDS, RUN_ROWS, STRETCH

_READING = 14  # reading a key takes about as long as multiplying it by this many rows
_ROW_KEYS = 128  # and preparing a row, as long as multiplying it by this many keys


class Run(NamedTuple):
    span: int  # the first; `links` leads from each to the next
    skipped: int  # of its rows
    rows: int
    begin: int  # the keys that any row sees
    end: int
    prefix: int  # a block that spans must hold to join, or -1


_SPAN, _SKIPPED, _ROWS, _BEGIN, _END, _PREFIX = range(RUN_FIELDS)
_read_run = reader(Run, [types.int32] * RUN_FIELDS)


@inline
def run_at(runs: Pointer, index: int) -> Any:
    return _read_run(runs + index * RUN_FIELDS)


@inline
def stretches(run: Run) -> int:
    return (run.end - 1) // STRETCH + 1 - run.begin // STRETCH


@inline
def cost(run: Run) -> int:
    """Of one head."""
    return (run.end - run.begin) * max(run.rows, _READING) + run.rows * _ROW_KEYS


@inline
def stretch_at(run: Run, spent: int) -> int:
    """How many of a run's stretches are nearest to that much of its cost."""
    if not 0 < spent < cost(run):
        return stretches(run) if spent > 0 else 0
    key = run.begin % STRETCH + (run.end - run.begin) * spent // cost(run)
    return (key + STRETCH // 2) // STRETCH


@inline
def following(runs: Pointer, count: int, heads: int, index: int, head: int) -> tuple[int, int]:
    """The run and head that come next. A span's runs take a head in turn, while its pages are
    cached. Then they take the next head, whose pages lie right after those."""
    if index + 1 < count and run_at(runs, index + 1).skipped:
        return index + 1, head
    if head + 1 < heads:
        return index - run_at(runs, index).skipped // RUN_ROWS, head + 1
    return index + 1, 0


@inline
def _join(runs: Pointer, count: int, prefix: int, rows: int) -> int:
    """The latest run that has that prefix and room for the rows, or -1."""
    for index in range(count - 1 if prefix >= 0 else -1, -1, -1):
        run = run_at(runs, index)
        if run.prefix == prefix and run.rows + rows <= RUN_ROWS:
            return index
    return -1


@outline
def list_runs(a: Attend, runs: Pointer, links: Pointer) -> int:
    count, group = 0, a.heads.heads // a.heads.kv_heads
    for index in range(a.count[0]):
        span, prefix = span_at(a.spans, index), -1
        rows, before = span.rows * group, span.length - span.rows
        if rows < RUN_ROWS and before >= STRETCH and a.window == UNBOUNDED:
            prefix = a.tables[span.table + (STRETCH // BLOCK_UNIT - 1) // a.pages.block_pages]
        joined = _join(runs, count, prefix, rows)
        if joined >= 0:
            run = runs + joined * RUN_FIELDS
            links[index], run[_SPAN] = run[_SPAN], index
            run[_ROWS], run[_END] = run[_ROWS] + rows, max(run[_END], span.length)
            continue
        for skipped in range(0, rows, RUN_ROWS):
            run, stop = runs + count * RUN_FIELDS, min(skipped + RUN_ROWS, rows)
            run[_SPAN], run[_SKIPPED], run[_ROWS] = index, skipped, stop - skipped
            run[_BEGIN] = max(0, before + skipped // group + 1 - a.window)
            run[_END] = before + (stop - 1) // group + 1 if a.causal else span.length
            if present(a.ahead):
                run[_END] += a.ahead[span.first_row + (stop - 1) // group]
            run[_PREFIX] = prefix
            count += 1
    return count
