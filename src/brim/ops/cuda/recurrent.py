"""`Convolve` and `Delta`. A program walks one span, and it alone touches its part of the state."""

from typing import Any

import torch
import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda.arithmetic import activate
from brim.ops.cuda.attention import FIRST_ROW, ROWS, SPAN
from brim.ops.cuda.binding import Binder, Step
from brim.ops.cuda.kernel import jit, lanes_for
from brim.ops.opset import Convolve, Delta

LEVELS = tl.constexpr(4)
CHUNK = tl.constexpr(1 << LEVELS.value)  # rows at a time
COLUMNS, VALUES = tl.constexpr(128), tl.constexpr(32)  # of a program's share of the state


@jit
def _span(spans: tl.tensor, states: tl.tensor) -> tl.tensor:
    """Its first row and its rows; the row of the state to read, and that to write."""
    span, own = spans + tl.program_id(0) * SPAN, states + tl.program_id(0) * 2
    first, read, write = tl.load(span + FIRST_ROW), tl.load(own), tl.load(own + 1)
    return first.to(tl.int64), tl.load(span + ROWS), read.to(tl.int64), write.to(tl.int64)


@jit
def _extended(
    x: tl.tensor,
    kept: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    resumed: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Rows of a span. Negative ones come before `kept`, the end of its state."""
    earlier = tl.load(kept + at * width, live & resumed & (at < 0), 0)
    return earlier + tl.load(x + at.to(tl.int64) * width, live & (at >= 0), 0).to(tl.float32)


@jit
def _convolve(
    spans: tl.tensor,
    states: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    kernel: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
) -> None:
    first, rows, read, write = _span(spans, states)
    if rows == 0:
        return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < width
    x, kept = x + first * width + columns, state + (read + 1) * (TAPS - 1) * width + columns
    for start in range(0, rows, CHUNK):
        at = start + tl.arange(0, CHUNK)[:, None]
        live, total = inside & (at < rows), tl.zeros((CHUNK, COLUMNS), tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(kernel + columns * TAPS + tap, inside, 0)
            total += weight * _extended(x, kept, at + (tap + 1 - TAPS), live, read >= 0, width)
        tl.store(out + (first + at) * width + columns, activate(total, "silu"), live)

    ages = tl.arange(0, lanes_for(TAPS))[:, None]
    held = inside & (ages < TAPS - 1)
    last = _extended(x, kept, rows + ages + (1 - TAPS), held, read >= 0, width)
    tl.debug_barrier()  # it may overwrite the state that other threads read
    tl.store(state + (write * (TAPS - 1) + ages) * width + columns, last, held)


@jit
def _units(starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, lanes_for(WIDTH, 16))[None, :]
    x = tl.load(starts + lanes, live & (lanes < WIDTH), 0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@jit
def _unmix(mixing: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of 1 + what is below the diagonal, from diagonal blocks that double in size."""
    down, across = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(down == across, 1.0, tl.where((down ^ 1) == across, -mixing, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((down ^ across) >> level == 1, mixing, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse


@jit
def _delta(
    spans: tl.tensor,
    states: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A chunk's updates depend on each other through a triangular system, solved by products."""
    first, rows, read, write = _span(spans, states)
    if rows == 0:
        return
    head, columns = tl.program_id(1), tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    lanes, each = tl.arange(0, lanes_for(KEY_DIM, 16))[:, None], tl.arange(0, CHUNK)
    SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    state += (head * KEY_DIM + lanes) * VALUE_DIM + columns
    inside = columns < VALUE_DIM
    held = (lanes < KEY_DIM) & inside
    memory = tl.load(state + read * SIZE, held & (read >= 0), 0)
    speed, offset = tl.exp(tl.load(rate + head)), tl.load(bias + head)

    for start in range(0, rows, CHUNK):
        tokens, alive = first + start + each, start + each < rows
        b = tl.load(gates + tokens * 2 * HEADS + head, alive, 0)
        a = tl.load(gates + tokens * 2 * HEADS + HEADS + head, alive, 0) + offset
        decays = tl.where(alive, -speed * (tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))), 0.0)
        fades, whole = tl.cumsum(decays, 0), tl.sum(decays, 0)  # logarithms, from the chunk's start
        beta, left = tl.sigmoid(b)[:, None], tl.exp(fades)[:, None]
        gaps = fades[:, None] - fades[None, :]
        between = tl.exp(tl.where(each[:, None] >= each[None, :], gaps, -float("inf")))

        live, row = alive[:, None], qkv + tokens[:, None] * (2 * KEYS + HEADS * VALUE_DIM)
        starts = row + head // (HEADS // KEY_HEADS) * KEY_DIM
        q, k = _units(starts, live, KEY_DIM), _units(starts + KEYS, live, KEY_DIM)
        v = tl.load(row + 2 * KEYS + head * VALUE_DIM + columns, live & inside, 0).to(tl.float32)

        likeness = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * beta
        inverse = _unmix(tl.where(each[:, None] > each[None, :], likeness, 0.0), PRECISION)
        errors = (v - left * tl.dot(k, memory, input_precision=PRECISION)) * beta
        updates = tl.dot(inverse, errors, input_precision=PRECISION)

        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between
        recalled = left * tl.dot(q, memory, input_precision=PRECISION)
        total = tl.dot(scores, updates, recalled, input_precision=PRECISION)
        target = out + (tokens[:, None] * HEADS + head) * VALUE_DIM + columns
        tl.store(target, total * scale, live & inside)
        updates *= tl.exp(tl.minimum(whole - fades, 0))[:, None]
        memory = tl.dot(tl.trans(k), updates, memory * tl.exp(whole), input_precision=PRECISION)
    tl.store(state + write * SIZE, memory, held)


def _bind(op: Convolve | Delta, binder: Binder, grid: tuple[int, int], **arguments: Any) -> Step:
    assert op.batch.states
    walk = binder.kernel(
        _delta if isinstance(op, Delta) else _convolve,
        spans=binder[op.batch.spans],
        states=binder[op.batch.states],
        state=binder[op.state],
        out=binder[op.out],
        **arguments,
    )
    return lambda work: walk((work.rows[op.batch.spans.rows], *grid))


def bind_convolve(op: Convolve, binder: Binder) -> Step:
    width = op.x.width
    return _bind(
        op,
        binder,
        (ceil_div(width, COLUMNS.value), 1),
        x=binder[op.x],
        kernel=binder[op.kernel],
        width=width,
        TAPS=op.kernel.size // width,
    )


def bind_delta(op: Delta, binder: Binder) -> Step:
    heads = op.rate.size
    return _bind(
        op,
        binder,
        (heads, ceil_div(op.out.width // heads, VALUES.value)),
        warps=8,
        qkv=binder[op.qkv],
        gates=binder[op.gates],
        rate=binder[op.rate],
        bias=binder[op.bias],
        scale=op.key_dim**-0.5,
        KEY_HEADS=op.key_heads,
        HEADS=heads,
        KEY_DIM=op.key_dim,
        VALUE_DIM=op.out.width // heads,
        PRECISION="ieee" if binder.dtype == torch.float32 else "tf32",
    )
