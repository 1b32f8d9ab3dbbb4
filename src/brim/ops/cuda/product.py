"""The matrix product in Triton, for what cuBLAS does not do: quantized weights, float32 results."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder
from brim.ops.cuda.codes import PIECE, matrix_arguments, weights
from brim.ops.cuda.kernel import jit
from brim.ops.opset import Linear


class Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


NARROW, MEDIUM, WIDE = Tiling(16, 64, 4, 4), Tiling(64, 64, 4, 3), Tiling(128, 128, 8, 3)
_LEAST_SPLIT_INPUTS = 256


@jit
def _product(
    count: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    scale: tl.tensor,
    biased: tl.tensor,
    accumulate: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """out[split] = (x @ weights.T + bias) * scale, over that split's share of the inputs.

    The tile is transposed. Hopper takes only a product's left side from registers, where the
    decoded weights are, and wants 64 rows on that side, which a few tokens would not fill.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    entry = tl.minimum(columns, outputs - 1).to(tl.int64)
    split = tl.program_id(2)
    steps = tl.cdiv(inputs, PIECES * PIECE)
    share = tl.cdiv(steps, tl.num_programs(2))

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        if x_scales is None:
            for index in tl.static_range(PIECES):
                at = (step * PIECES + index) * PIECE + tl.arange(0, PIECE)[:, None]
                right = tl.load(x + rows * inputs + at, (rows < count) & (at < inputs), 0)
                left = weights(
                    codes, scales, zeros, inputs, entry, step, index, PIECES, CODE, GROUP, RUN,
                    right.dtype,
                )  # fmt: skip
                total = tl.dot(left, right, total, input_precision="ieee")
        else:
            at = step * (PIECES * PIECE) + tl.arange(0, PIECES * PIECE)
            inside = at < inputs
            left = tl.load(codes + entry[:, None] * inputs + at[None, :], inside[None, :], 0.0)
            right = tl.load(x + rows * inputs + at[:, None], (rows < count) & inside[:, None], 0.0)
            if GROUP == 0:
                # Hopper sums FP8 products in few bits, so each step is added in float32.
                total = tl.dot(left, right, total, max_num_imprecise_acc=PIECES * PIECE)
            else:
                group = entry * tl.cdiv(inputs, GROUP) + step * (PIECES * PIECE) // GROUP
                total += tl.dot(left, right) * tl.load(scales + group)[:, None]

    if scales is not None and GROUP == 0:
        total *= tl.load(scales + entry)[:, None]
    if x_scales is not None:
        total *= tl.load(x_scales + rows, rows < count, 0)
    total += tl.load(bias + entry, (biased != 0) & (split == 0), 0).to(tl.float32)[:, None]
    target = out + (split * count + rows) * outputs + columns[:, None]
    wanted = (rows < count) & (columns < outputs)[:, None]
    earlier = tl.load(target, wanted & (accumulate != 0), 0).to(tl.float32)
    tl.store(target, total * scale + earlier, wanted)


def splits_for(op: Linear, rows: int, room_rows: int) -> int:
    """Into how many shares to cut the inputs, so that few rows still fill the card."""
    tiling = tiling_for(rows)
    tiles = ceil_div(rows, tiling.rows) * ceil_div(op.weight.outputs, tiling.outputs)
    worthwhile = min(layout.PROGRAMS // tiles, op.weight.inputs // _LEAST_SPLIT_INPUTS)
    return max(1, min(worthwhile, room_rows // rows, layout.MAX_PRODUCT_SPLITS))


def tiling_for(rows: int) -> Tiling:
    return NARROW if rows <= NARROW.rows else MEDIUM if rows <= layout.FEW_ROWS else WIDE


def bind_product(
    op: Linear,
    binder: Binder,
    tiling: Tiling,
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    out: torch.Tensor,
    accumulate: bool,
) -> Callable[[int, int], None]:
    """The result takes rows and splits. With `x_scales`, the bytes of `x` are FP8 codes."""
    arguments = matrix_arguments(binder, op.weight)
    bias = binder.tensors(op.weight).get("bias", x)  # a pointer of one type, whether read or not
    if x.dtype == torch.float32:  # no tensor cores: sums are held in registers, a few at a time
        tiling = Tiling(NARROW.rows, 32, 4, 2)
    if x_scales is not None:
        x = x.view(torch.float8_e4m3fn)
        arguments["codes"] = arguments["codes"].view(torch.float8_e4m3fn)
    pairs = x_scales is not None or op.weight.form.code == "int4" or tiling == NARROW
    product = binder.kernel(
        _product,
        warps=tiling.warps,
        stages=tiling.stages,
        x=x,
        x_scales=x_scales,
        bias=bias,
        out=out,
        scale=float(op.scale),
        biased=op.weight.bias,
        accumulate=accumulate,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        PIECES=2 if pairs else 1,
        **arguments,
    )
    columns = ceil_div(op.weight.outputs, tiling.outputs)
    return lambda rows, splits: product((ceil_div(rows, tiling.rows), columns, splits), rows)
