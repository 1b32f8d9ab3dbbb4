"""`Linear` in three stages: prepare the inputs, multiply, then sum the splits and activate."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.arithmetic import activate
from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.kernel import jit
from brim.ops.cuda.product import NARROW, Inputs, Sorting, bind_inputs, bind_product, splits_for
from brim.ops.cuda.rows import ForRows
from brim.ops.opset import Gate, Linear
from brim.ops.parameters import Matrix, Stack

_LANES = 1024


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
    GATED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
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
    if ACTIVATION == "clamped":
        x = activate(tl.minimum(x, 7.0), "quick_gelu") * (tl.clamp(gated, -7.0, 7.0) + 1)
    elif GATED:
        x = activate(x, ACTIVATION) * gated
    else:
        x = activate(x, ACTIVATION)
    target = out + row * width + columns
    x += tl.load(target, inside & (accumulate != 0), 0).to(tl.float32)
    tl.store(target, x, inside)


class Ending(NamedTuple):
    """What follows a product."""

    activation: Gate | None = None
    addend: torch.Tensor | None = None
    scale: float = 1.0
    accumulate: bool = False


def _bind_finish(
    binder: Binder, products: torch.Tensor, out: torch.Tensor, ending: Ending, max_splits: int = 1
) -> Callable[[int, int], None]:
    """The result takes rows and splits. The products have been scaled already."""
    gated = products.shape[1] > out.shape[1]
    finish = binder.kernel(
        _finish,
        products=products,
        addend=ending.addend,
        out=out,
        width=out.shape[1],
        scale=ending.scale,
        accumulate=ending.accumulate,
        ACTIVATION=ending.activation or ("silu" if gated else None),
        GATED=gated,
        MAX_SPLITS=max_splits,
        LANES=_LANES,
    )
    columns = ceil_div(out.shape[1], _LANES)
    return lambda rows, splits: finish((rows, columns, 1), splits)


def _bind_cublas(op: Linear, binder: Binder, x: torch.Tensor, ending: Ending) -> ForRows:
    tensors, scale, result = binder.tensors(op.weight), op.scale, binder[op.out]
    weight, bias = tensors["codes"].T, tensors.get("bias")
    products = binder.tensors(op).get("products", result)
    finish = None if products is result else _bind_finish(binder, products, result, ending)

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


def bind_multiply(
    binder: Binder,
    weight: Matrix | Stack,
    inputs: Inputs,
    out: torch.Tensor,
    scratch: Mapping[str, torch.Tensor],
    ending: Ending,
    sorting: Sorting | None = None,
) -> ForRows:
    """In Triton, with the tiling that suits a run's rows, and split if there are `partials`."""
    matrices = weight.matrices
    room_rows = len(scratch.get("partials", ()))

    def bind(most_rows: int) -> ForRows:
        split = most_rows * len(matrices) <= min(room_rows, layout.FEW_ROWS)
        products = scratch["partials"] if split else scratch.get("products", out)
        max_splits = layout.MAX_PRODUCT_SPLITS if split else 1
        finish = (
            None if products is out else _bind_finish(binder, products, out, ending, max_splits)
        )
        adds = ending.accumulate and not finish
        product = bind_product(
            binder, weight, most_rows, inputs, products, ending.scale, adds, sorting
        )

        def multiply(rows: int) -> None:
            splits = splits_for(matrices[0], rows, room_rows) if split else 1
            product(rows, splits)
            if finish:
                finish(rows, splits)

        return multiply

    most = ceil_div(len(out), len(matrices))  # for each matrix, if they have equal shares
    sizes = sorted({min(size, most) for size in (NARROW.rows, layout.FEW_ROWS, most)})
    bound = {size * len(matrices): bind(size) for size in sizes}
    return lambda rows: next(run for size, run in bound.items() if rows <= size)(rows)


def bind_linear(op: Linear, binder: Binder) -> Step:
    picks, scratch = binder.optional(op.rows), binder.tensors(op)
    inputs = bind_inputs(binder, op.weight, binder[op.x], scratch, picks, op.norm)
    ending = Ending(op.activation, binder.optional(op.addend), float(op.scale), op.accumulate)
    if layout.uses_cublas(op):
        multiply = _bind_cublas(op, binder, inputs.x, ending)
    else:
        multiply = bind_multiply(binder, op.weight, inputs, binder[op.out], scratch, ending)

    def step(work: Work) -> None:
        inputs.prepare(work.rows[op.out.rows])
        multiply(work.rows[op.out.rows])

    return step
