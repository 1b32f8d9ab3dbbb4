"""Choosing and scoring tokens, a row of logits to a thread. Nothing is sorted."""

import math
from typing import Any

import numpy as np
from numba import types

from brim.ops.buffers import Draw
from brim.ops.cpu.arguments import Logits, Pointer
from brim.ops.cpu.calls import Sample, Score
from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.pointers import cast, inline, outline, reader
from brim.ops.cpu.kernels.vectors import (
    LOG2_E,
    any_at_least,
    exp2,
    float_from_bits,
    if_at_least,
    keep_bits,
    largest,
    load,
    maximum,
    splat,
    store,
    store_at_least,
    total,
)

_DRAW_FIELDS = len(Draw._fields)
_read_draw = reader(
    Draw,
    [types.float64 if kind is float else types.int64 for kind in Draw.__annotations__.values()],
)
_STRIDE = 4 * LANES  # rows are padded to a multiple of this
_ONE_BITS, _OCTAVE_BITS = 0x3F800000, 1 << 23


@inline
def _padded_row(logits: Logits, row: int) -> tuple[Pointer, int]:
    x, width = logits.values + row * logits.pitch, -(-logits.width // _STRIDE) * _STRIDE
    for i in range(logits.width, width):
        x[i] = -math.inf
    return x, width


@outline
def _argmax(x: Pointer, width: int) -> int:
    """The first of the largest values, or -1 if there is a NaN or no finite largest."""
    best, where, sums = np.float32(-math.inf), 0, splat(0)
    for i in range(0, width, _STRIDE):
        a, b = load(x + i), load(x + i + LANES)
        c, d = load(x + i + 2 * LANES), load(x + i + 3 * LANES)
        sums += (a + b) + (c + d)
        top = maximum(maximum(a, b), maximum(c, d))
        if any_at_least(top, splat(best)) and largest(top) > best:
            best, where = largest(top), i
    if math.isnan(total(sums)) or math.isinf(best):
        return -1
    while x[where] < best:
        where += 1
    return where


@inline
def _penalise(a: Sample, draw: Draw, x: Pointer, seen: Pointer) -> None:
    """`seen` ends up as 1 for a token in the history, plus 1 for each time it was generated."""
    for turn in range(3):
        for start in range(0, draw.length, a.block_size):
            history = a.history + a.tables[draw.table + start // a.block_size] * a.block_cells
            for i in range(min(a.block_size, draw.length - start)):
                token = history[i]
                if not 0 <= token < a.logits.width:
                    continue
                if turn == 0:
                    seen[token] = 1
                elif turn == 1:
                    seen[token] += start + i >= draw.prompt_length
                elif seen[token]:
                    logit, count, penalty = x[token], seen[token] - 1, draw.repetition_penalty
                    logit = logit / penalty if logit > 0 else logit * penalty
                    logit -= count * draw.frequency_penalty + (count > 0) * draw.presence_penalty
                    x[token], seen[token] = min(logit, 1e30), 0


@inline
def _edit(a: Sample, draw: Draw, out: Pointer, x: Pointer, width: int, spare: Pointer) -> None:
    bits = cast(a.masks + draw.mask * a.masks_pitch, "i2")
    for i in range(0, width, LANES):
        v = load(x + i)
        if draw.mask >= 0 and i < a.logits.width:
            v = keep_bits(bits[i // LANES], v, splat(-math.inf))
        store(out + i, v)
    for i in range(draw.first_edit, draw.first_edit + draw.edits):
        out[a.edit_tokens[i]] += a.edit_values[i]
    _penalise(a, draw, out, cast(spare, "i4"))


@outline
def _measure(weights: Pointer, width: int, floor: Any, by_mass: bool) -> Any:
    """The number, or the sum, of the weights that reach `floor`."""
    even = odd = splat(0)
    for i in range(0, width, 2 * LANES):
        left, right = load(weights + i), load(weights + i + LANES)
        even += if_at_least(left, splat(floor), left if by_mass else splat(1))
        odd += if_at_least(right, splat(floor), right if by_mass else splat(1))
    return total(even + odd)


@outline
def _cut_off(weights: Pointer, width: int, goal: float, by_mass: bool, room: Pointer) -> Any:
    """The highest floor at which `_measure` reaches `goal`, by bisection on the float's bits.

    It starts near the top, and drops what lies under the first floor that is low enough.
    """
    low, high = 0, _ONE_BITS + 1
    while high - low > 1:
        middle = (low + high) // 2
        if low == 0:
            middle = max(middle, high - 4 * _OCTAVE_BITS)
        floor = float_from_bits(middle)
        if _measure(weights, width, floor, by_mass) < goal:
            high = middle
            continue
        if middle - low > _OCTAVE_BITS // 4:
            kept = 0
            for i in range(0, width, LANES):
                if any_at_least(load(weights + i), splat(floor)):
                    kept += store_at_least(room + kept, load(weights + i), splat(floor))
            weights, width = room, -(-kept // _STRIDE) * _STRIDE
            for i in range(kept, width):
                room[i] = 0
        low = middle
    return float_from_bits(low)


@inline
def _draw(draw: Draw, x: Pointer, width: int, best: int, weights: Pointer, room: Pointer) -> int:
    top, sharpness = splat(x[best]), splat(LOG2_E / draw.temperature)
    for i in range(0, width, LANES):
        power = (load(x + i) - top) * sharpness
        store(weights + i, if_at_least(power, splat(-99), exp2(power)))
    floor = np.float32(max(draw.min_p, 1e-35))
    if 0 < draw.top_k < width:
        floor = max(floor, _cut_off(weights, width, float(draw.top_k), False, room))
    if draw.top_p < 1:
        goal = draw.top_p * _measure(weights, width, floor, True)
        floor = max(floor, _cut_off(weights, width, goal, True, room))
    mass = 0.0
    for i in range(width // _STRIDE):
        room[i] = _measure(weights + i * _STRIDE, _STRIDE, floor, True)
        mass += room[i]
    left, token = draw.uniform * mass, best
    for i in range(width // _STRIDE):
        if left < room[i]:
            for j in range(i * _STRIDE, (i + 1) * _STRIDE):
                if weights[j] >= floor and left >= 0:
                    token, left = j, left - weights[j]
            break
        left -= room[i]
    return token


@inline
def sample(a: Sample, part: int, parts: int) -> None:
    logits = a.logits
    edited = a.room + 2 * part * logits.pitch
    spare = edited + logits.pitch
    for row in range(part, logits.count[0], parts):
        draw = _read_draw(logits.draws + row * _DRAW_FIELDS)
        token = draw.forced
        if token < 0:
            x, width = _padded_row(logits, row)
            if draw.mask >= 0 or draw.edits or draw.length:
                _edit(a, draw, edited, x, width, spare)
                x = edited
            token = _argmax(x, width)
            if token >= 0 and draw.temperature > 0:
                token = _draw(draw, x, width, token, edited, spare)
        logits.tokens[row] = token
        if draw.seat >= 0:
            a.latest[draw.seat] = max(token, 0)


@inline
def _worse(value: float, token: int, other_value: float, other_token: int) -> bool:
    return value < other_value or (value == other_value and token > other_token)


@inline
def _replace_worst(tokens: Pointer, values: Pointer, count: int, token: int, value: float) -> None:
    """In a heap with the worst on top."""
    at = 0
    for _ in range(count):
        child = 2 * at + 1
        if child + 1 < count:
            child += _worse(values[child + 1], tokens[child + 1], values[child], tokens[child])
        if child >= count or _worse(value, token, values[child], tokens[child]):
            break
        tokens[at], values[at] = tokens[child], values[child]
        at = child
    tokens[at], values[at] = token, value


@inline
def _likeliest(tokens: Pointer, values: Pointer, count: int, x: Pointer, width: int) -> None:
    """The `count` largest logits, in any order. Lower ids win ties."""
    for i in range(count):
        tokens[i], values[i] = width, -math.inf
    for start in range(0, width if count else 0, LANES):
        if any_at_least(load(x + start), splat(values[0])):
            for token in range(start, min(start + LANES, width)):
                if _worse(values[0], tokens[0], x[token], token):
                    _replace_worst(tokens, values, count, token, x[token])


@inline
def score(a: Score, part: int, parts: int) -> None:
    logits = a.logits
    for row in range(part, logits.count[0], parts):
        count, token = _read_draw(logits.draws + row * _DRAW_FIELDS).logprobs, logits.tokens[row]
        if count < 0 or token < 0:
            continue
        x, width = _padded_row(logits, row)
        best = _argmax(x, width)
        top = x[best] if best >= 0 else np.float32(math.nan)
        mass = not_above = splat(0)
        for i in range(0, width, LANES):
            mass += exp2((load(x + i) - splat(top)) * splat(LOG2_E))
            not_above += if_at_least(splat(x[token]), load(x + i), splat(1))
        tokens, logprobs = a.tokens + row * a.tokens_pitch, a.logprobs + row * a.logprobs_pitch
        tokens[0], logprobs[0] = token, x[token]
        _likeliest(tokens + 1, logprobs + 1, count, x, logits.width)
        for i in range(1 + count):
            tokens[i] = min(tokens[i], logits.width - 1)  # a row of NaNs leaves the heap unfilled
            logprobs[i] = logprobs[i] - top - math.log(total(mass))
        a.ranks[row] = 1 + width - int(total(not_above))
