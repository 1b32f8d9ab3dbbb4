"""Finds the logit at which top-k or top-p cuts a row, exactly and with no sort.

The cut-off is the largest key such that the keys from it upwards weigh enough, and is found a
digit at a time. In each pass, every program weighs its chunk of the row against all values of the
next digit; the following pass adds those tallies up. Nothing is summed by atomics, so a draw gives
the same token every time.
"""

from collections.abc import Callable

import triton.language as tl

from brim.ops.buffers import Draw
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder
from brim.ops.cuda.kernel import jit
from brim.ops.cuda.logits import (
    CHUNK,
    DRAW,
    LOGPROBS,
    LOWEST_KEY,
    TOP_P,
    WARPS,
    count_chunks,
    is_random,
    key_of,
    odds_of,
    read_chunk,
    read_chunks,
    real,
    row_arguments,
)
from brim.ops.opset import Sample, Score

DIGITS = tl.constexpr(layout.DIGITS)
RADIX_BITS = tl.constexpr(layout.RADIX_BITS)
RADIX = tl.constexpr(1 << layout.RADIX_BITS)


@jit
def _sum_tallies(tallies: tl.tensor, chunks: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    each = tl.arange(0, CHUNKS)[:, None]
    return tl.sum(
        tl.load(tallies + each * RADIX + tl.arange(0, RADIX)[None, :], each < chunks, 0), 0
    )


@jit
def _narrow(
    digit: tl.tensor,
    logits: tl.tensor,
    draws: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    prefixes: tl.tensor,
    floors: tl.tensor,
    width: tl.tensor,
    BY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Settle the digit before `digit`, then tally for this one; after the last, set the floor."""
    row, chunk, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.cdiv(width, CHUNK)
    draw = draws + row * DRAW
    if BY == TOP_P:
        enough = real(draw + TOP_P).to(tl.float32)
        asked = real(draw + TOP_P) < 1
    else:
        enough = tl.load(draw + BY).to(tl.float32)
        asked = enough > 0
    if BY != LOGPROBS:
        asked &= is_random(draw)
    if not asked:
        return

    tallies += row * DIGITS * chunks * RADIX
    prefixes += row * DIGITS
    unit = tl.full((), 1 << 32, tl.int64) >> (digit * RADIX_BITS)  # of the digit before
    prefix = tl.full((), LOWEST_KEY, tl.int64)
    if digit > 0:
        if BY == TOP_P:  # the first tally of all is the whole row's; the likeliest token weighs 1
            enough = tl.maximum(enough * tl.max(_sum_tallies(tallies, chunks, CHUNKS), 0), 1.0)
        sums = _sum_tallies(tallies + (digit - 1) * chunks * RADIX, chunks, CHUNKS)
        settled = tl.max(tl.where(sums >= enough, tl.arange(0, RADIX), 0), 0)
        prefix = tl.load(prefixes + digit - 1) + settled * unit
    if digit == DIGITS:
        tl.store(floors + row, prefix.to(tl.int32))
        return

    tl.store(prefixes + digit, prefix, chunk == 0)
    tokens, x = read_chunk(logits, row, chunk, width)
    if BY == TOP_P:
        peak = tl.max(read_chunks(peaks, row, width, -float("inf"), CHUNKS), 0)
        weight = odds_of(x, peak, tl.load(floors + row), draw)
    else:
        weight = (tokens < width).to(tl.float32)
    candidates = (prefix + tl.arange(0, RADIX) * (unit >> RADIX_BITS)).to(tl.int32)
    tally = tl.sum(tl.where(key_of(x)[None, :] >= candidates[:, None], weight[None, :], 0.0), 1)
    tl.store(tallies + (digit * chunks + chunk) * RADIX + tl.arange(0, RADIX), tally)


def bind_cutoff(op: Sample | Score, binder: Binder, by: str) -> Callable[[int], None]:
    """The result sets `floors` for those of its rows whose draws use the field `by`."""
    chunks, lanes = count_chunks(op)
    narrow = binder.kernel(
        _narrow,
        warps=WARPS,
        logits=binder.tensors(op).get("adjusted", binder[op.logits]),
        BY=Draw._fields.index(by),
        CHUNKS=lanes,
        **row_arguments(op, binder, "peaks", "tallies", "prefixes", "floors"),
    )

    def search(rows: int) -> None:
        for digit in range(layout.DIGITS):
            narrow((rows, chunks, 1), digit)
        narrow((rows, 1, 1), layout.DIGITS)

    return search
