"""`Linear` in three stages: prepare the inputs, multiply, then sum the splits and activate."""

import math
from collections.abc import Callable

import torch
import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.kernel import jit
from brim.ops.cuda.product import Inputs, bind_inputs, bind_product, by_tiling, splits_for
from brim.ops.cuda.rows import ForRows
from brim.ops.opset import Linear

_LANES = 1024
ROOT_HALF, ROOT_8_OVER_PI = tl.constexpr(math.sqrt(0.5)), tl.constexpr(math.sqrt(8 / math.pi))


@jit
def _finish(
    splits: tl.tensor,
    products: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    accumulate: tl.tensor,
    ACTIVATION: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION == "gate"
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside, outputs = columns < width, width * (2 if GATED else 1)
    x, gated = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    if addend is not None:
        at = addend + row * outputs + columns
        x = tl.load(at, inside, 0).to(tl.float32) * scale
        if GATED:
            gated = tl.load(at + width, inside, 0).to(tl.float32) * scale
    for split in tl.static_range(MAX_SPLITS):
        at = products + (split * tl.num_programs(0) + row) * outputs + columns
        x += tl.load(at, inside & (split < splits), 0).to(tl.float32)
        if GATED:
            gated += tl.load(at + width, inside & (split < splits), 0).to(tl.float32)
    if GATED:
        x *= tl.sigmoid(x) * gated
    elif ACTIVATION == "gelu":
        x *= (1 + tl.erf(x * ROOT_HALF)) / 2
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid((x + 0.044715 * x * x * x) * ROOT_8_OVER_PI)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    target = out + row * width + columns
    x += tl.load(target, inside & (accumulate != 0), 0).to(tl.float32)
    tl.store(target, x, inside)


def bind_finish(
    binder: Binder,
    products: torch.Tensor,
    out: torch.Tensor,
    activation: str | None,
    *,
    addend: torch.Tensor | None = None,
    scale: float = 1.0,
    accumulate: bool = False,
    max_splits: int = 1,
) -> Callable[[int, int], None]:
    """The result takes rows and splits. `scale` is for the addend: the products have had it."""
    finish = binder.kernel(
        _finish,
        products=products,
        addend=addend,
        out=out,
        width=out.shape[1],
        scale=float(scale),
        accumulate=accumulate,
        ACTIVATION=activation,
        MAX_SPLITS=max_splits,
        LANES=_LANES,
    )
    columns = ceil_div(out.shape[1], _LANES)
    return lambda rows, splits: finish((rows, columns, 1), splits)


def _bind_ending(
    op: Linear, binder: Binder, products: torch.Tensor, max_splits: int = 1
) -> Callable[[int, int], None] | None:
    if products is binder[op.out]:
        return None
    return bind_finish(
        binder,
        products,
        binder[op.out],
        "gate" if op.weight.gated else op.activation,
        addend=binder.optional(op.addend),
        scale=op.scale,
        accumulate=op.accumulate,
        max_splits=max_splits,
    )


def _bind_cublas(op: Linear, binder: Binder, x: torch.Tensor) -> ForRows:
    tensors, scale = binder.tensors(op.weight), op.scale
    weight, bias = tensors["codes"].T, tensors.get("bias")
    products = binder.tensors(op).get("products", binder[op.out])
    finish = _bind_ending(op, binder, products)

    def multiply(rows: int) -> None:
        out = products[:rows]
        if op.accumulate and not finish:
            if bias is not None:
                out.add_(bias, alpha=scale)
            out.addmm_(x[:rows], weight, alpha=scale)
        elif bias is not None:
            torch.addmm(bias, x[:rows], weight, beta=scale, alpha=scale, out=out)
        else:
            out.addmm_(x[:rows], weight, beta=0, alpha=scale)  # what `out` held is not read
        if finish:
            finish(rows, 1)

    return multiply


def _bind_triton(op: Linear, binder: Binder, inputs: Inputs, most_rows: int) -> ForRows:
    scratch = binder.tensors(op)
    partials = scratch.get("partials") if most_rows <= layout.FEW_ROWS else None
    products = scratch.get("products", binder[op.out]) if partials is None else partials
    max_splits = 1 if partials is None else layout.MAX_PRODUCT_SPLITS
    finish = _bind_ending(op, binder, products, max_splits)
    accumulate = op.accumulate and not finish
    product = bind_product(
        binder, op.weight, most_rows, inputs, products, scale=op.scale, accumulate=accumulate
    )

    def multiply(rows: int) -> None:
        splits = 1 if partials is None else splits_for(op.weight, rows, len(partials))
        product(rows, splits)
        if finish:
            finish(rows, splits)

    return multiply


def bind_linear(op: Linear, binder: Binder) -> Step:
    picks, scratch = binder.optional(op.rows), binder.tensors(op)
    inputs = bind_inputs(binder, op.weight, binder[op.x], scratch, picks, op.norm)
    if layout.uses_cublas(op):
        multiply = _bind_cublas(op, binder, inputs.x)
    else:
        most = binder.limits.rows(op.out.rows)
        multiply = by_tiling(most, lambda rows: _bind_triton(op, binder, inputs, rows))

    def step(work: Work) -> None:
        inputs.prepare(work.rows[op.out.rows])
        multiply(work.rows[op.out.rows])

    return step
