"""Layers that carry a state from row to row. Rows go in order, so chunks do not change the bits."""

import math

from brim.ops.cpu.arguments import Pointer, States
from brim.ops.cpu.calls import Convolve, Delta
from brim.ops.cpu.formats import LANES, PANEL
from brim.ops.cpu.kernels.activations import sigmoid
from brim.ops.cpu.kernels.pages import span_at
from brim.ops.cpu.kernels.pointers import cast, inline, outline, share
from brim.ops.cpu.kernels.rounding import gather
from brim.ops.cpu.kernels.vectors import fma, keep_between, load, splat, store, total


@outline
def _fetch(out: Pointer, states: States, span: int, first: int, count: int, padded: int) -> None:
    """Some values of the state that a span starts from."""
    row = states.rows[2 * span]
    values = states.values + row * states.pitch + first
    gather(out, values, count if row >= 0 else 0, padded, cast(0, "f4"), 0.0)


@inline
def _copy(out: Pointer, values: Pointer, count: int) -> None:
    """Exactly `count`, since what follows is another thread's."""
    whole = count // LANES * LANES
    for i in range(0, whole, LANES):
        store(out + i, load(values + i))
    for i in range(whole, count):
        out[i] = values[i]


@inline
def _target(states: States, span: int) -> Pointer:
    return states.values + states.rows[2 * span + 1] * states.pitch


@inline
def convolve(a: Convolve, part: int, parts: int) -> None:
    taps = a.room + part * 2 * a.taps * LANES
    window, last = taps + a.taps * LANES, (a.taps - 1) * LANES
    start, stop = share((a.width + LANES - 1) // LANES, part, parts)
    for column in range(start * LANES, stop * LANES, LANES):
        count = min(LANES, a.width - column)
        for j in range(a.taps):
            for i in range(LANES):
                taps[j * LANES + i] = a.kernel[(column + i) * a.taps + j] if i < count else 0
        for index in range(a.states.count[0]):
            span = span_at(a.states.spans, index)
            for j in range(a.taps - 1):
                _fetch(window + j * LANES, a.states, index, j * a.width + column, count, LANES)
            for row in range(span.first_row, span.first_row + span.rows):
                store(window + last, load(a.x + row * a.x_pitch + column))
                sums = load(window) * load(taps)
                for i in range(0, last, LANES):
                    newer = load(window + i + LANES)
                    store(window + i, newer)
                    sums = fma(newer, load(taps + i + LANES), sums)
                store(a.out + row * a.out_pitch + column, sums * sigmoid(sums))
            for j in range(a.taps - 1):
                _copy(_target(a.states, index) + j * a.width + column, window + j * LANES, count)


@inline
def _dot(x: Pointer, y: Pointer, width: int) -> float:
    sums = splat(0)
    for i in range(0, width, LANES):
        sums += keep_between(0, width - i, load(x + i) * load(y + i), splat(0))
    return float(total(sums))


@inline
def _step(a: Delta, state: Pointer, row: int, head: int, column: int, out: Pointer) -> None:
    """One row of the rule, for a panel of one head's columns."""
    qkv, gates, keys = a.qkv + row * a.qkv_pitch, a.gates + row * a.gates_pitch, a.key_heads
    q = qkv + head // (a.heads // keys) * a.key_dim
    k, v = q + keys * a.key_dim, qkv + 2 * keys * a.key_dim + head * a.value_dim + column
    time = float(gates[a.heads + head] + a.bias[head])
    softplus = time if time > 20 else math.log1p(math.exp(time))
    decay = math.exp(-math.exp(a.rate[head]) * softplus)
    key_scale = 1 / math.sqrt(_dot(k, k, a.key_dim) + 1e-6)
    query_scale = splat(1 / math.sqrt((_dot(q, q, a.key_dim) + 1e-6) * a.key_dim))

    known_left = known_right = left = right = splat(0)
    for i in range(a.key_dim):
        low, high = load(state + i * PANEL), load(state + i * PANEL + LANES)
        known_left, left = fma(low, splat(k[i]), known_left), fma(low, splat(q[i]), left)
        known_right, right = fma(high, splat(k[i]), known_right), fma(high, splat(q[i]), right)
    recall, pace = splat(decay * key_scale), sigmoid(splat(gates[head])) * splat(key_scale)
    new_left = (load(v) - known_left * recall) * pace
    new_right = (load(v + LANES) - known_right * recall) * pace
    overlap, kept = splat(_dot(q, k, a.key_dim)), splat(decay)
    store(out, fma(new_left, overlap, left * kept) * query_scale)
    store(out + LANES, fma(new_right, overlap, right * kept) * query_scale)
    for i in range(a.key_dim):
        at = state + i * PANEL
        store(at, fma(new_left, splat(k[i]), load(at) * kept))
        store(at + LANES, fma(new_right, splat(k[i]), load(at + LANES) * kept))


@inline
def delta(a: Delta, part: int, parts: int) -> None:
    """Columns of a state do not mix, so a panel of them stays in the nearest cache for a span."""
    state = a.room + part * (a.key_dim + 1) * PANEL
    result, panels = state + a.key_dim * PANEL, (a.value_dim + PANEL - 1) // PANEL
    start, stop = share(a.heads * panels, part, parts)
    for index in range(a.states.count[0]):
        span = span_at(a.states.spans, index)
        for item in range(start, stop):
            head, column = item // panels, item % panels * PANEL
            first, count = head * a.key_dim * a.value_dim + column, min(PANEL, a.value_dim - column)
            for i in range(a.key_dim):
                _fetch(state + i * PANEL, a.states, index, first + i * a.value_dim, count, PANEL)
            for row in range(span.first_row, span.first_row + span.rows):
                _step(a, state, row, head, column, result)
                _copy(a.out + row * a.out_pitch + head * a.value_dim + column, result, count)
            for i in range(a.key_dim):
                _copy(_target(a.states, index) + first + i * a.value_dim, state + i * PANEL, count)
