"""`Blend`: all that is done to a row value by value, in one pass."""

import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda.arithmetic import activate, normed
from brim.ops.cuda.binding import Binder, Step
from brim.ops.cuda.kernel import jit, power_of_two, warps_for
from brim.ops.opset import Blend

_LEAST_VALUES = 1024  # for a program. With fewer than threads, some would read what others wrote


@jit
def _blend(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    gate: tl.tensor,
    base: tl.tensor,
    centre: tl.tensor,
    last_gain: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    run: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    ONE_GATE: tl.constexpr,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    columns = (tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]) * run + lanes
    at, inside = row * width + columns, (lanes < run) & (columns < width)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    if gain is not None:
        values = normed(values, lanes, lanes < run, run, gain, shift, epsilon)
    if gate is not None:
        opening = tl.load(gate + row) if ONE_GATE else tl.load(gate + at, inside, 0)
        values *= activate(opening.to(tl.float32), ACTIVATION)
    if base is not None:
        values += tl.load(base + at, inside, 0).to(tl.float32)
    if centre is not None:
        values -= tl.load(centre + columns, inside, 0)
    if last_gain is not None:
        values *= tl.load(last_gain + columns, inside, 0)
    values *= scale
    if least is not None:  # a card's minimum and maximum would hide a NaN
        low, high = tl.load(least + columns, inside, 0), tl.load(most + columns, inside, 0)
        values = tl.where(values < low, low, tl.where(values > high, high, values))
    tl.store(out + at, values, inside)


def bind_blend(op: Blend, binder: Binder) -> Step:
    run = op.norm.gain.size if op.norm else _LEAST_VALUES
    lanes = power_of_two(run)
    runs = ceil_div(_LEAST_VALUES, lanes)
    least, most = map(binder.optional, op.bounds or (None, None))
    blend = binder.kernel(
        _blend,
        warps=warps_for(lanes),
        x=binder[op.x],
        gate=binder.optional(op.gate),
        base=binder.optional(op.base),
        centre=binder.optional(op.centre),
        last_gain=binder.optional(op.gain),
        least=least,
        most=most,
        out=binder[op.out],
        width=op.x.width,
        run=run,
        scale=float(op.scale),
        ACTIVATION=op.activation,
        ONE_GATE=bool(op.gate and op.gate.width == 1),
        RUNS=runs,
        LANES=lanes,
        **binder.norm(op.norm),
    )
    columns = ceil_div(op.x.width, runs * run)
    return lambda work: blend((work.rows[op.out.rows], columns, 1))
