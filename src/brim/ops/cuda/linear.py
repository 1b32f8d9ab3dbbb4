"""`Linear` in three stages: prepare the inputs, multiply, then sum splits and gate."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.codes import encode_rows
from brim.ops.cuda.kernel import jit, power_of_two
from brim.ops.cuda.product import bind_product, splits_for, tiling_for
from brim.ops.opset import Linear

_FP8_CAPABILITY = 89
_FINISH_LANES = 1024
Stage: TypeAlias = Callable[[int], None]  # takes the number of rows


@jit
def _prepare(
    x: tl.tensor,
    picks: tl.tensor,
    gain: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """One row: picked, put in the weights' order, normed, and rounded to FP8, as far as asked."""
    row = tl.program_id(0).to(tl.int64)
    source = row if picks is None else tl.load(picks + row).to(tl.int64)
    lanes = tl.arange(0, LANES)[None, :]
    inside = lanes < width
    columns = lanes if order is None else tl.load(order + lanes, inside, 0)
    values = tl.load(x + source * width + columns, inside, 0).to(tl.float32)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / width + epsilon)[:, None]
        values *= tl.load(gain + columns, inside, 0)
    if out_scales is not None:
        values, scale = encode_rows(values, tl.uint8)
        tl.store(out_scales + row + tl.arange(0, 1), scale)
    tl.store(out + row * width + lanes, values, inside)


@jit
def _finish(
    splits: tl.tensor,
    products: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    accumulate: tl.tensor,
    GATED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = columns < width
    total = tl.zeros((LANES,), tl.float32)
    gated = tl.zeros((LANES,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        at = products + (split * tl.num_programs(0) + row) * width * (2 if GATED else 1) + columns
        total += tl.load(at, inside & (split < splits), 0).to(tl.float32)
        if GATED:
            gated += tl.load(at + width, inside & (split < splits), 0).to(tl.float32)
    if GATED:
        total = total * tl.sigmoid(total) * gated
    target = out + row * width + columns
    total += tl.load(target, inside & (accumulate != 0), 0).to(tl.float32)
    tl.store(target, total, inside)


def _bind_prepare(
    op: Linear, binder: Binder, out: torch.Tensor, scales: torch.Tensor | None
) -> Stage:
    lanes = power_of_two(op.x.width, 128)
    prepare = binder.kernel(
        _prepare,
        warps=min(max(lanes // 512, 4), 16),
        x=binder[op.x],
        picks=binder.optional(op.rows),
        order=binder.tensors(op.weight).get("order"),
        out=out if scales is None else out.view(torch.uint8),
        out_scales=scales,
        width=op.x.width,
        LANES=lanes,
        **binder.norm(op.norm),
    )
    return lambda rows: prepare((rows, 1, 1))


def _bind_finish(
    op: Linear, binder: Binder, products: torch.Tensor, max_splits: int
) -> Callable[[int, int], None]:
    finish = binder.kernel(
        _finish,
        products=products,
        out=binder[op.out],
        width=op.out.width,
        accumulate=op.accumulate,
        GATED=op.weight.gated,
        MAX_SPLITS=max_splits,
        LANES=_FINISH_LANES,
    )
    columns = ceil_div(op.out.width, _FINISH_LANES)
    return lambda rows, splits: finish((rows, columns, 1), splits)


def _bind_cublas(op: Linear, binder: Binder, x: torch.Tensor) -> Stage:
    tensors, scale = binder.tensors(op.weight), op.scale
    weight, bias = tensors["codes"].T, tensors.get("bias")
    products = binder.tensors(op).get("products", binder[op.out])
    gate = _bind_finish(op, binder, products, 1) if op.weight.gated else None

    def multiply(rows: int) -> None:
        out = products[:rows]
        if op.accumulate and not gate:
            if bias is not None:
                out.add_(bias, alpha=scale)
            out.addmm_(x[:rows], weight, alpha=scale)
        elif bias is not None:
            torch.addmm(bias, x[:rows], weight, beta=scale, alpha=scale, out=out)
        else:
            out.addmm_(x[:rows], weight, beta=0, alpha=scale)  # what `out` held is not read
        if gate:
            gate(rows, 1)

    return multiply


def _bind_triton(
    op: Linear, binder: Binder, x: torch.Tensor, x_scales: torch.Tensor | None, most_rows: int
) -> Stage:
    """For runs of up to `most_rows`, with the tiling that suits that many."""
    scratch, out = binder.tensors(op), binder[op.out]
    partials = scratch.get("partials") if most_rows <= layout.FEW_ROWS else None
    products = scratch.get("products", out) if partials is None else partials
    accumulate = op.accumulate and products is out
    product = bind_product(op, binder, tiling_for(most_rows), x, x_scales, products, accumulate)
    max_splits = 1 if partials is None else layout.MAX_PRODUCT_SPLITS
    finish = None if products is out else _bind_finish(op, binder, products, max_splits)

    def multiply(rows: int) -> None:
        splits = 1 if partials is None else splits_for(op, rows, len(partials))
        product(rows, splits)
        if finish:
            finish(rows, splits)

    return multiply


def bind_linear(op: Linear, binder: Binder) -> Step:
    scratch, limit = binder.tensors(op), binder.limits.rows(op.out.rows)
    x_scales = scratch.get("input_scales") if binder.capability >= _FP8_CAPABILITY else None
    x, prepare = binder[op.x], None
    if x_scales is not None or layout.changes_inputs(op):
        x = scratch["inputs"]
        prepare = _bind_prepare(op, binder, x, x_scales)
    if layout.uses_cublas(op):
        multipliers = {limit: _bind_cublas(op, binder, x)}
    else:
        sizes = sorted({min(size, limit) for size in (tiling_for(1).rows, layout.FEW_ROWS, limit)})
        multipliers = {size: _bind_triton(op, binder, x, x_scales, size) for size in sizes}

    def step(work: Work) -> None:
        rows = work.rows[op.out.rows]
        if prepare:
            prepare(rows)
        next(multiply for size, multiply in multipliers.items() if rows <= size)(rows)

    return step
