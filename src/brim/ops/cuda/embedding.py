"""The ops that turn a step's integers into floats: `Embed`, `AddRows` and `Angles`."""

from typing import Any

import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda.binding import Binder, Step
from brim.ops.cuda.kernel import jit, power_of_two
from brim.ops.opset import AddRows, Angles, Embed

ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(128)


@jit
def _embed(
    count: tl.tensor,
    tokens: tl.tensor,
    latest: tl.tensor,
    slots: tl.tensor,
    history: tl.tensor,
    supplied: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    scale: tl.tensor,
    id_width: tl.tensor,
    block_words: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """With no `history` this is `AddRows`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    step = tl.program_id(1)
    live = rows < count
    token = tl.load(tokens + rows * id_width, live, 0)
    if history is not None:
        token = tl.where(token < 0, tl.load(latest + ~token, token < 0, 0), token)
        slot = tl.load(slots + rows, live & (step == 0), -1).to(tl.int64)
        tl.store(history + slot // BLOCK_SIZE * block_words + slot % BLOCK_SIZE, token, slot >= 0)

    entry = tl.where(token < outputs, token, 0).to(tl.int64)[:, None]
    columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wanted = live[:, None] & (columns < inputs)
    x = tl.load(table + entry * inputs + columns, wanted, 0).to(tl.float32) * scale
    if supplied is not None:
        row = (token - outputs).to(tl.int64)[:, None]
        given = tl.load(supplied + row * inputs + columns, wanted & (row >= 0), 0)
        x = tl.where(row >= 0, given.to(tl.float32), x)
    target = out + rows[:, None] * inputs + columns
    if history is None:
        x += tl.load(target, wanted, 0).to(tl.float32)
    tl.store(target, x, wanted)


def _bind_lookup(op: Embed | AddRows, binder: Binder, **arguments: Any) -> Step:
    assert op.table.form.code == "float"
    embed = binder.kernel(
        _embed,
        table=binder.tensors(op.table)["codes"],
        out=binder[op.out],
        inputs=op.table.inputs,
        outputs=op.table.outputs,
        block_words=binder.arena.block_bytes // 4,
        BLOCK_SIZE=binder.limits.block_size,
        **arguments,
    )
    extent, steps = op.out.rows, ceil_div(op.out.width, COLUMNS.value)
    return lambda work: embed(
        (ceil_div(work.rows[extent], ROWS.value), steps, 1), work.rows[extent]
    )


def bind_embed(op: Embed, binder: Binder) -> Step:
    return _bind_lookup(
        op,
        binder,
        tokens=binder[op.batch.tokens],
        id_width=1,
        latest=binder[op.batch.latest],
        slots=binder[op.batch.slots],
        history=binder.tensors(op.batch.history)["tokens"],
        supplied=binder.optional(op.supplied),
        scale=float(op.scale),
    )


def bind_add_rows(op: AddRows, binder: Binder) -> Step:
    unused = dict.fromkeys(("latest", "slots", "history", "supplied"))
    ids = binder[op.ids][:, op.column]
    return _bind_lookup(op, binder, tokens=ids, id_width=op.ids.width, scale=1.0, **unused)


@jit
def _angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    half: tl.tensor,
    scale: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    column = 0 if axes is None else tl.load(axes + lanes, lanes < half, 0).to(tl.int32)
    position = tl.load(positions + row * columns + column).to(tl.float32)
    angle = position * tl.load(frequencies + lanes, lanes < half, 0)
    tl.store(out + row * 2 * half + lanes, tl.cos(angle) * scale, lanes < half)
    tl.store(out + (row * 2 + 1) * half + lanes, tl.sin(angle) * scale, lanes < half)


def bind_angles(op: Angles, binder: Binder) -> Step:
    half = op.out.width // 2
    angles = binder.kernel(
        _angles,
        warps=2,
        positions=binder[op.positions],
        frequencies=binder[op.frequencies],
        axes=binder.optional(op.axes),
        out=binder[op.out],
        columns=op.positions.width,
        half=half,
        scale=float(op.scale),
        LANES=power_of_two(half, 64),
    )
    return lambda work: angles((work.rows[op.out.rows], 1, 1))
