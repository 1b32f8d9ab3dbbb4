"""The ops over a stack of matrices. Each product is one launch, however many matrices there are."""

from typing import Any

import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda.binding import Binder, Step, Work, front
from brim.ops.cuda.kernel import jit
from brim.ops.cuda.linear import Ending, bind_multiply
from brim.ops.cuda.product import Inputs, Sorting, bind_inputs
from brim.ops.cuda.rows import bind_copy
from brim.ops.opset import Experts, PerHead

LANES = tl.constexpr(1024)


@jit
def _sort(
    count: tl.tensor, experts: tl.tensor, counts: tl.tensor, routes: tl.tensor, first: tl.tensor
) -> None:
    """Each program finds where its matrix's routes start, then lists them: no atomics."""
    matrix, lanes = tl.program_id(0), tl.arange(0, LANES)
    before = 0
    for start in range(0, count, LANES):
        to = tl.load(experts + start + lanes, start + lanes < count, -1) - first
        before += tl.sum(((to >= 0) & (to < matrix)).to(tl.int32), 0)
    listed = 0
    for start in range(0, count, LANES):
        own = tl.load(experts + start + lanes, start + lanes < count, -1) - first == matrix
        tl.store(routes + before + listed + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, own)
        listed += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + matrix, listed)


@jit
def _combine(
    results: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    matrices: tl.tensor,
    accumulate: tl.tensor,
    CHOSEN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = columns < width
    total = tl.zeros((LANES,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        route = row * CHOSEN + rank
        matrix = tl.load(experts + route) - first
        here = (matrix >= 0) & (matrix < matrices)
        result = tl.load(results + route * width + columns, inside & here, 0).to(tl.float32)
        total += result * tl.load(weights + route, here, 0)
    target = out + row * width + columns
    total += tl.load(target, inside & (accumulate != 0), 0).to(tl.float32)
    tl.store(target, total, inside)


def bind_experts(op: Experts, binder: Binder) -> Step:
    """Everything between sorting and combining has a row for each route."""
    scratch, experts = binder.tensors(op), binder[op.routes.experts]
    matrices, chosen, hidden = len(op.up.matrices), experts.shape[1], scratch["hidden"]
    listing: dict[str, Any] = {"counts": scratch["counts"], "routes": scratch["routes"]}
    sort = binder.kernel(_sort, experts=experts, first=op.first, **listing)

    first, results = op.up.matrices[0], front(scratch["products"], len(hidden), op.out.width)
    room = {"partials": scratch["partials"]}
    if first.gated or op.gate:
        room["products"] = front(scratch["products"], len(hidden), first.outputs)
    sorting = Sorting(**listing, per_input=chosen)
    x = bind_inputs(binder, op.up, binder[op.x], scratch, norm=op.norm)
    up = bind_multiply(binder, op.up, x, hidden, room, Ending(op.gate), sorting)
    middle, sorting = bind_inputs(binder, op.down, hidden, scratch), sorting._replace(per_input=1)
    down = bind_multiply(binder, op.down, middle, results, {}, Ending(), sorting)
    combine = binder.kernel(
        _combine,
        results=results,
        experts=experts,
        weights=binder[op.routes.weights],
        out=binder[op.out],
        width=op.out.width,
        first=op.first,
        matrices=matrices,
        accumulate=op.accumulate,
        CHOSEN=chosen,
    )

    def step(work: Work) -> None:
        rows = work.rows[op.out.rows]
        routes = rows * chosen
        sort((matrices, 1, 1), routes)
        x.prepare(rows)
        up(routes)
        middle.prepare(routes)
        down(routes)
        combine((rows, ceil_div(op.out.width, LANES.value), 1))

    return step


def bind_per_head(op: PerHead, binder: Binder) -> Step:
    heads, matrix = len(op.weights.matrices), op.weights.matrices[0]
    x, out = (binder[buffer].view(-1, buffer.width // heads) for buffer in (op.x, op.out))
    multiply = bind_multiply(
        binder, op.weights, Inputs(x, None, lambda rows: None), out, {}, Ending()
    )
    rest = x[:, matrix.inputs :]
    copy = bind_copy(binder, rest, out[:, matrix.outputs :]) if rest.shape[1] else None

    def step(work: Work) -> None:
        multiply(work.rows[op.out.rows] * heads)
        if copy:
            copy(work.rows[op.out.rows] * heads)

    return step
