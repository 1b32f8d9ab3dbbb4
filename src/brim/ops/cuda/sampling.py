"""`Sample`. Each pass gives a program one chunk of one row, so that a single row fills the card."""

import triton.language as tl

from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.cutoff import bind_cutoff
from brim.ops.cuda.kernel import jit
from brim.ops.cuda.logits import (
    CHUNK,
    DRAW,
    FORCED,
    LOWEST_KEY,
    WARPS,
    count_chunks,
    field,
    host_draws,
    is_random,
    odds_of,
    read_chunk,
    read_chunks,
    real,
    row_arguments,
)
from brim.ops.opset import Sample

SEAT, MASK, FIRST_EDIT, EDITS, UNIFORM = map(
    field, ("seat", "mask", "first_edit", "edits", "uniform")
)
TABLE, PROMPT_LENGTH, LENGTH = map(field, ("table", "prompt_length", "length"))
REPETITION, FREQUENCY, PRESENCE = map(
    field, ("repetition_penalty", "frequency_penalty", "presence_penalty")
)
SCATTER_LANES = tl.constexpr(256)


@jit
def _clear(draws: tl.tensor, adjusted: tl.tensor, seen: tl.tensor, width: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    draw, at = draws + row * DRAW, row * width + tokens
    tl.store(adjusted + at, 0.0, (tokens < width) & (tl.load(draw + EDITS) > 0))
    tl.store(seen + at, 0, (tokens < width) & (tl.load(draw + LENGTH) > 0))


@jit
def _scatter(
    draws: tl.tensor,
    edit_tokens: tl.tensor,
    edit_values: tl.tensor,
    tables: tl.tensor,
    history: tl.tensor,
    adjusted: tl.tensor,
    seen: tl.tensor,
    width: tl.tensor,
    block_words: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Edits go to `adjusted`. `seen` gets a 1 for being in the prompt, and a 2 for each output."""
    row = tl.program_id(0).to(tl.int64)
    draw, lanes = draws + row * DRAW, tl.arange(0, SCATTER_LANES)
    first, stride = tl.program_id(1) * SCATTER_LANES, tl.num_programs(1) * SCATTER_LANES

    edits, first_edit = tl.load(draw + EDITS).to(tl.int32), tl.load(draw + FIRST_EDIT)
    for start in range(first, edits, stride):
        live = start + lanes < edits
        token = tl.load(edit_tokens + first_edit + start + lanes, live, 0)
        value = tl.load(edit_values + first_edit + start + lanes, live, 0)
        tl.store(adjusted + row * width + token, value, live)

    length, table = tl.load(draw + LENGTH).to(tl.int32), tables + tl.load(draw + TABLE)
    for start in range(first, length, stride):
        at = start + lanes
        block = tl.load(table + at // BLOCK_SIZE, at < length, 0).to(tl.int64)
        token = tl.load(history + block * block_words + at % BLOCK_SIZE, at < length, -1)
        known = (token >= 0) & (token < width)  # a supplied row has no logit
        prompt = at < tl.load(draw + PROMPT_LENGTH)
        tl.atomic_or(seen + row * width + token, 1, known & prompt, sem="relaxed")
        tl.atomic_add(seen + row * width + token, 2, known & ~prompt, sem="relaxed")


@jit
def _adjust(
    draws: tl.tensor,
    logits: tl.tensor,
    masks: tl.tensor,
    adjusted: tl.tensor,
    seen: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    width: tl.tensor,
) -> None:
    """Apply masks, edits and penalties. A chunk's peak is its largest logit, or a NaN in it."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw = draws + row * DRAW
    if tl.load(draw + FORCED) >= 0:
        return
    tokens, x = read_chunk(logits, row, chunk, width)
    inside, at = tokens < width, row * width + tokens
    mask = tl.load(draw + MASK)
    if mask >= 0:
        words = tl.load(masks + mask * tl.cdiv(width, 32) + tokens // 32, inside, 0)
        allowed = ((words >> (tokens % 32)) & 1) != 0
        x = tl.where(allowed | (x != x), x, -float("inf"))
    if tl.load(draw + EDITS) > 0:
        x += tl.load(adjusted + at, inside, 0)
    if tl.load(draw + LENGTH) > 0:
        marks = tl.load(seen + at, inside, 0)
        repetition = real(draw + REPETITION).to(tl.float32)
        x = tl.where(marks == 0, x, tl.where(x > 0, x / repetition, x * repetition))
        x -= real(draw + FREQUENCY).to(tl.float32) * (marks >> 1).to(tl.float32)
        x -= tl.where(marks > 1, real(draw + PRESENCE).to(tl.float32), 0.0)
    tl.store(adjusted + at, x, inside)
    peak = tl.max(x, 0) + tl.sum(tl.where(x == x, 0.0, x), 0)
    tl.store(peaks + row * tl.num_programs(1) + chunk, peak)
    tl.store(floors + row, LOWEST_KEY, chunk == 0)


@jit
def _weigh(
    draws: tl.tensor,
    adjusted: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    width: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw = draws + row * DRAW
    if is_random(draw):
        _, x = read_chunk(adjusted, row, chunk, width)
        peak = tl.max(read_chunks(peaks, row, width, -float("inf"), CHUNKS), 0)
        odds = odds_of(x, peak, tl.load(floors + row), draw)
        tl.store(masses + row * tl.num_programs(1) + chunk, tl.sum(odds, 0))


@jit
def _first_past(weights: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """Where the running sum passes `goal`; if rounding keeps it short, the last with any weight."""
    each = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, each, 0), 0)
    return tl.min(tl.where((tl.cumsum(weights, 0) > goal) & (weights > 0), each, last), 0)


@jit
def _pick(
    draws: tl.tensor,
    adjusted: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    latest: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    """Choose a chunk, then a token in it."""
    row = tl.program_id(0).to(tl.int64)
    draw, each = draws + row * DRAW, tl.arange(0, CHUNKS)
    token = tl.load(draw + FORCED).to(tl.int32)
    if token < 0:
        tops = read_chunks(peaks, row, width, -float("inf"), CHUNKS)
        peak = tl.max(tops, 0)
        if (tl.sum((tops != tops).to(tl.int32), 0) > 0) | (peak == -float("inf")):
            token = -1
        elif is_random(draw):
            sums = read_chunks(masses, row, width, 0.0, CHUNKS).to(tl.float64)
            goal = real(draw + UNIFORM) * tl.sum(sums, 0)
            chunk = _first_past(sums, goal)
            goal -= tl.sum(tl.where(each < chunk, sums, 0.0), 0)
            tokens, x = read_chunk(adjusted, row, chunk, width)
            odds = odds_of(x, peak, tl.load(floors + row), draw)
            token = chunk * CHUNK + _first_past(odds.to(tl.float64), goal)
        else:
            chunk = tl.min(tl.where(tops == peak, each, CHUNKS), 0)
            tokens, x = read_chunk(adjusted, row, chunk, width)
            token = tl.min(tl.where(x == peak, tokens, width), 0)
    tl.store(out + row, token)
    seat = tl.load(draw + SEAT)
    tl.store(latest + seat, tl.maximum(token, 0), seat >= 0)


def bind_sample(op: Sample, binder: Binder) -> Step:
    chunks, lanes = count_chunks(op)
    clear = binder.kernel(_clear, warps=WARPS, **row_arguments(op, binder, "adjusted", "seen"))
    scatter = binder.kernel(
        _scatter,
        edit_tokens=binder[op.choices.edit_tokens],
        edit_values=binder[op.choices.edit_values],
        tables=binder[op.batch.tables],
        history=binder.tensors(op.batch.history)["tokens"],
        block_words=binder.arena.block_bytes // 4,
        BLOCK_SIZE=binder.limits.block_size,
        **row_arguments(op, binder, "adjusted", "seen"),
    )
    adjust = binder.kernel(
        _adjust,
        warps=WARPS,
        logits=binder[op.logits],
        masks=binder[op.choices.masks],
        **row_arguments(op, binder, "adjusted", "seen", "peaks", "floors"),
    )
    top_k, top_p = bind_cutoff(op, binder, "top_k"), bind_cutoff(op, binder, "top_p")
    weighed = row_arguments(op, binder, "adjusted", "peaks", "floors", "masses")
    weigh = binder.kernel(_weigh, warps=WARPS, CHUNKS=lanes, **weighed)
    latest, out = binder[op.batch.latest], binder[op.out]
    pick = binder.kernel(_pick, warps=WARPS, latest=latest, out=out, CHUNKS=lanes, **weighed)

    def step(work: Work) -> None:
        draws, rows = host_draws(op, work), work.rows[op.logits.rows]
        grid = rows, chunks, 1
        if draws["edits"].any() or draws["length"].any():
            clear(grid)
            scatter(grid)
        adjust(grid)
        random = draws[(draws["forced"] < 0) & (draws["temperature"] > 0)]
        if (random["top_k"] > 0).any():
            top_k(rows)
        if (random["top_p"] < 1).any():
            top_p(rows)
        if len(random):
            weigh(grid)
        pick((rows, 1, 1))

    return step
