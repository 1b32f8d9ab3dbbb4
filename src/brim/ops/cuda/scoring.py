"""`Score`: measure each chunk of a row, then let each write its share of the likeliest tokens."""

import triton.language as tl

from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.cutoff import bind_cutoff
from brim.ops.cuda.kernel import jit
from brim.ops.cuda.logits import (
    DRAW,
    LOGPROBS,
    WARPS,
    count_chunks,
    host_draws,
    key_of,
    read_chunk,
    read_chunks,
    row_arguments,
)
from brim.ops.opset import Score

# A row's counts: of logits above the chosen token's, above the cut-off, and at it.
BETTER, ABOVE, TIED, COUNTS = map(tl.constexpr, range(4))


@jit
def _measure(
    draws: tl.tensor,
    logits: tl.tensor,
    chosen: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
) -> None:
    row, chunk, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    token = tl.load(chosen + row)
    if (tl.load(draws + row * DRAW + LOGPROBS) < 0) | (token < 0):
        return
    tokens, x = read_chunk(logits, row, chunk, width)
    peak = tl.maximum(tl.max(x, 0), -3e38)
    tl.store(peaks + row * chunks + chunk, peak)
    tl.store(masses + row * chunks + chunk, tl.sum(tl.exp(x - peak), 0))

    counts += row * COUNTS * chunks + chunk
    keys, floor, inside = key_of(x), tl.load(floors + row), tokens < width
    better = x > tl.load(logits + row * width + token)
    tl.store(counts + BETTER * chunks, tl.sum(better.to(tl.int32), 0))
    tl.store(counts + ABOVE * chunks, tl.sum((inside & (keys > floor)).to(tl.int32), 0))
    tl.store(counts + TIED * chunks, tl.sum((inside & (keys == floor)).to(tl.int32), 0))


@jit
def _collect(
    draws: tl.tensor,
    logits: tl.tensor,
    chosen: tl.tensor,
    floors: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    out_tokens: tl.tensor,
    out_logprobs: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, wanted = tl.load(chosen + row), tl.load(draws + row * DRAW + LOGPROBS)
    if (wanted < 0) | (token < 0):
        return
    tops = read_chunks(peaks, row, width, -float("inf"), CHUNKS)
    peak = tl.max(tops, 0)
    log_mass = tl.log(tl.sum(read_chunks(masses, row, width, 0.0, CHUNKS) * tl.exp(tops - peak), 0))
    out_tokens += row * columns
    out_logprobs += row * columns
    if chunk == 0:
        tl.store(out_tokens, token)
        tl.store(out_logprobs, tl.load(logits + row * width + token) - peak - log_mass)
        better = read_chunks(counts, row * COUNTS + BETTER, width, 0, CHUNKS)
        tl.store(ranks + row, 1 + tl.sum(better, 0))
    if wanted > 0:
        # Logits above the cut-off come first. Those at it fill the columns that are left.
        earlier = tl.arange(0, CHUNKS) < chunk
        aboves = read_chunks(counts, row * COUNTS + ABOVE, width, 0, CHUNKS)
        ties = read_chunks(counts, row * COUNTS + TIED, width, 0, CHUNKS)
        tokens, x = read_chunk(logits, row, chunk, width)
        keys, floor, inside = key_of(x), tl.load(floors + row), tokens < width
        above, tied = inside & (keys > floor), inside & (keys == floor)
        column = tl.where(
            above,
            tl.sum(tl.where(earlier, aboves, 0), 0) + tl.cumsum(above.to(tl.int32), 0),
            tl.sum(aboves + tl.where(earlier, ties, 0), 0) + tl.cumsum(tied.to(tl.int32), 0),
        )
        kept = (above | tied) & (column <= wanted)
        tl.store(out_tokens + column, tokens, kept)
        tl.store(out_logprobs + column, x - peak - log_mass, kept)


def bind_score(op: Score, binder: Binder) -> Step:
    chunks, lanes = count_chunks(op)
    cutoff = bind_cutoff(op, binder, "logprobs")
    shared = row_arguments(op, binder, "floors", "peaks", "masses", "counts")
    shared |= {"logits": binder[op.logits], "chosen": binder[op.tokens]}
    measure = binder.kernel(_measure, warps=WARPS, **shared)
    collect = binder.kernel(
        _collect,
        warps=WARPS,
        out_tokens=binder[op.out.tokens],
        out_logprobs=binder[op.out.logprobs],
        ranks=binder[op.out.ranks],
        columns=op.out.tokens.width,
        CHUNKS=lanes,
        **shared,
    )

    def step(work: Work) -> None:
        most, rows = host_draws(op, work)["logprobs"].max(), work.rows[op.logits.rows]
        if most > 0:
            cutoff(rows)
        if most >= 0:
            measure((rows, chunks, 1))
            collect((rows, chunks, 1))

    return step
