"""Finds the logit at which top-k or top-p cuts a row, exactly and with no sort.

A logit's key is an int32 that orders as it does. The cut-off is the largest key such that the keys
from it upwards weigh enough, and is found a digit at a time. In each pass, every program weighs
its chunk of the row against all values of the next digit; the following pass adds those tallies
up. Nothing is summed by atomics, so a draw gives the same token every time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from brim.ops.buffers import Draw, ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder, Work
from brim.ops.cuda.kernel import jit, power_of_two
from brim.ops.opset import Sample, Score
from brim.ops.parameters import Array


def field(name: str) -> Any:
    """Where a `Draw` has it, for kernels."""
    return tl.constexpr(Draw._fields.index(name))


DRAW = tl.constexpr(len(Draw._fields))
FORCED, TEMPERATURE, MIN_P, TOP_K, TOP_P, LOGPROBS = map(
    field, ("forced", "temperature", "min_p", "top_k", "top_p", "logprobs")
)
CHUNK = tl.constexpr(layout.CHUNK)
DIGITS = tl.constexpr(layout.DIGITS)
RADIX_BITS = tl.constexpr(layout.RADIX_BITS)
RADIX = tl.constexpr(1 << layout.RADIX_BITS)
LOWEST_KEY = tl.constexpr(-(1 << 31))
WARPS = 8

_RECORD = np.dtype([(name, type(value)) for name, value in Draw._field_defaults.items()])


def host_draws(op: Sample | Score, work: Work) -> Array:
    """By field name. The host leaves out the passes that no row of a tile needs."""
    return np.ascontiguousarray(work.inputs[op.choices.draws]).view(_RECORD)


@jit
def real(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float64, bitcast=True)


@jit
def is_random(draw: tl.tensor) -> tl.tensor:
    return (tl.load(draw + FORCED) < 0) & (real(draw + TEMPERATURE) > 0)


@jit
def key_of(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@jit
def read_chunk(logits: tl.tensor, row: tl.tensor, chunk: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The chunk's tokens, and their logits: -inf past the end of the row."""
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    return tokens, tl.load(logits + row * width + tokens, tokens < width, -float("inf"))


@jit
def read_chunks(
    table: tl.tensor, row: tl.tensor, width: tl.tensor, other: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tensor:
    """One row of a table that has an entry for each chunk."""
    chunks, each = tl.cdiv(width, CHUNK), tl.arange(0, CHUNKS)
    return tl.load(table + row * chunks + each, each < chunks, other)


@jit
def odds_of(x: tl.tensor, peak: tl.tensor, floor: tl.tensor, draw: tl.tensor) -> tl.tensor:
    """Probabilities over the likeliest token's; zero where min-p or the key `floor` cuts."""
    sharpness = 1 / tl.maximum(real(draw + TEMPERATURE).to(tl.float32), 1e-30)
    odds = tl.where(x == peak, 1.0, tl.exp((x - peak) * sharpness))
    return tl.where((odds >= real(draw + MIN_P).to(tl.float32)) & (key_of(x) >= floor), odds, 0.0)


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


def row_arguments(op: Sample | Score, binder: Binder, *scratch: str) -> dict[str, Any]:
    """What all kernels over logits take, and the named parts of the op's scratch."""
    tensors = binder.tensors(op)
    return {"draws": binder[op.choices.draws], "width": op.logits.width} | {
        name: tensors[name] for name in scratch
    }


def count_chunks(op: Sample | Score) -> tuple[int, int]:
    """In a row; and as a power of two."""
    chunks = ceil_div(op.logits.width, layout.CHUNK)
    return chunks, power_of_two(chunks, 2)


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
