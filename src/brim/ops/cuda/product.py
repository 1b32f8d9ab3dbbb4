"""The matrix product in Triton, for what cuBLAS does not do: codes, stacks, float32 results."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder, front
from brim.ops.cuda.codes import PIECE, weights
from brim.ops.cuda.kernel import jit, power_of_two
from brim.ops.cuda.rows import ForRows, bind_copy
from brim.ops.parameters import Matrix, Norm, Stack


class Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


class Inputs(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None  # with these, one for each row, `x` holds FP8 codes
    prepare: ForRows  # fills both


class Sorting(NamedTuple):
    """Routes, numbered row by row, in the order of the matrices that they go to."""

    counts: torch.Tensor  # for each matrix
    routes: torch.Tensor
    per_input: int  # how many routes share a row of the inputs


NARROW, MEDIUM, WIDE = Tiling(16, 64, 4, 4), Tiling(64, 64, 4, 3), Tiling(128, 128, 8, 3)
_LEAST_SPLIT_INPUTS = 256
_FP8_CAPABILITY = 89


@jit
def _product(
    count: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    per_input: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    x_width: tl.tensor,
    out_width: tl.tensor,
    scale: tl.tensor,
    biased: tl.tensor,
    accumulate: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """out[split] = (x @ weights.T + bias) * scale, over that split's share of the inputs.

    A tile's rows share a matrix: that of their routes, or else rows take the matrices in turn.

    The tile is transposed. Hopper takes only a product's left side from registers, where the
    decoded weights are, and wants 64 rows on that side, which a few tokens would not fill.
    """
    tile, lanes = tl.program_id(0), tl.arange(0, ROWS)[None, :]
    if routes is None:
        matrix = tile % matrices
        rows = (tile // matrices * ROWS + lanes).to(tl.int64) * matrices + matrix
        live, sources = rows < count, rows
    else:
        each = tl.arange(0, MATRICES)
        sizes = tl.load(counts + each, each < matrices, 0)
        tiles = tl.cdiv(sizes, ROWS)
        passed = tl.cumsum(tiles, 0) <= tile
        matrix = tl.sum(passed.to(tl.int32), 0)
        if matrix >= matrices:
            return
        lanes += (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
        live = lanes < tl.load(counts + matrix)
        rows = tl.load(routes + tl.sum(tl.where(passed, sizes, 0), 0) + lanes, live, 0)
        sources, rows = (rows // per_input).to(tl.int64), rows.to(tl.int64)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    entry = (matrix * outputs + tl.minimum(columns, outputs - 1)).to(tl.int64)
    split = tl.program_id(2)
    steps = tl.cdiv(inputs, PIECES * PIECE)
    share = tl.cdiv(steps, tl.num_programs(2))

    x += sources * x_width
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        if x_scales is None:
            for index in tl.static_range(PIECES):
                at = (step * PIECES + index) * PIECE + tl.arange(0, PIECE)[:, None]
                inside = at < inputs
                if order is not None:
                    at = tl.load(order + matrix * inputs + at, inside, 0)
                right = tl.load(x + at, live & inside, 0)
                left = weights(
                    codes, scales, zeros, inputs, entry, step, index, PIECES, CODE, GROUP, RUN,
                    right.dtype,
                )  # fmt: skip
                total = tl.dot(left, right, total, input_precision="ieee")
        else:
            at = step * (PIECES * PIECE) + tl.arange(0, PIECES * PIECE)
            inside = at < inputs
            left = tl.load(codes + entry[:, None] * inputs + at[None, :], inside[None, :], 0.0)
            right = tl.load(x + at[:, None], live & inside[:, None], 0.0)
            if GROUP == 0:
                # Hopper sums FP8 products in few bits, so each step is added in float32.
                total = tl.dot(left, right, total, max_num_imprecise_acc=PIECES * PIECE)
            else:
                group = entry * tl.cdiv(inputs, GROUP) + step * (PIECES * PIECE) // GROUP
                total += tl.dot(left, right) * tl.load(scales + group)[:, None]

    if scales is not None and GROUP == 0:
        total *= tl.load(scales + entry)[:, None]
    if x_scales is not None:
        total *= tl.load(x_scales + sources, live, 0)
    total += tl.load(bias + entry, (biased != 0) & (split == 0), 0).to(tl.float32)[:, None]
    target = out + (split * count + rows) * out_width + columns[:, None]
    wanted = live & (columns < outputs)[:, None]
    earlier = tl.load(target, wanted & (accumulate != 0), 0).to(tl.float32)
    tl.store(target, total * scale + earlier, wanted)


def _tiling_for(rows: int) -> Tiling:
    return NARROW if rows <= NARROW.rows else MEDIUM if rows <= layout.FEW_ROWS else WIDE


def splits_for(matrix: Matrix, rows: int, room_rows: int) -> int:
    """Into how many shares to cut the inputs, so that few rows still fill the card."""
    tiling = _tiling_for(rows)
    tiles = ceil_div(rows, tiling.rows) * ceil_div(matrix.outputs, tiling.outputs)
    worthwhile = min(layout.PROGRAMS // tiles, matrix.inputs // _LEAST_SPLIT_INPUTS)
    return max(1, min(worthwhile, room_rows // rows, layout.MAX_PRODUCT_SPLITS))


def bind_inputs(
    binder: Binder,
    weight: Matrix | Stack,
    x: torch.Tensor,
    scratch: Mapping[str, torch.Tensor],
    picks: torch.Tensor | None = None,
    norm: Norm | None = None,
) -> Inputs:
    """`x` as the product takes it: itself, or a copy in the scratch."""
    order = binder.tensors(weight).get("order") if isinstance(weight, Matrix) else None
    rounded = layout.may_round_inputs(weight) and binder.capability >= _FP8_CAPABILITY
    if not rounded and x.dtype == binder.dtype and picks is None and order is None and not norm:
        return Inputs(x, None, lambda rows: None)
    scales = scratch["input_scales"] if rounded else None
    room = scratch["inputs"].view(torch.uint8 if rounded else binder.dtype)
    out = front(room, len(x if picks is None else picks), x.shape[1])
    copy = bind_copy(binder, x, out, picks=picks, order=order, norm=norm, out_scales=scales)
    return Inputs(out, scales, copy)


def bind_product(
    binder: Binder,
    weight: Matrix | Stack,
    most_rows: int,
    inputs: Inputs,
    out: torch.Tensor,
    scale: float,
    accumulate: bool,
    sorting: Sorting | None,
) -> Callable[[int, int], None]:
    """Tiled for `most_rows` to a matrix. The result takes the rows of `out`, and splits."""
    tensors, matrix = binder.tensors(weight), weight.matrices[0]
    x, codes, form = inputs.x, tensors["codes"], matrix.form
    matrices, tiling = len(weight.matrices), _tiling_for(most_rows)
    if x.dtype == torch.float32:  # no tensor cores: sums are held in registers, a few at a time
        tiling = Tiling(NARROW.rows, 32, 4, 2)
    if inputs.scales is not None:
        x, codes = x.view(torch.float8_e4m3fn), codes.view(torch.float8_e4m3fn)
    pairs = inputs.scales is not None or form.code in layout.NIBBLES or tiling == NARROW
    product = binder.kernel(
        _product,
        warps=tiling.warps,
        stages=tiling.stages,
        x=x,
        x_scales=inputs.scales,
        counts=sorting and sorting.counts,
        routes=sorting and sorting.routes,
        codes=codes,
        scales=tensors.get("scales"),
        zeros=tensors.get("zeros"),
        order=tensors.get("order") if isinstance(weight, Stack) else None,  # each has its own
        bias=tensors.get("bias", binder.unread),
        out=out,
        matrices=matrices,
        per_input=sorting and sorting.per_input,
        inputs=matrix.inputs,
        outputs=matrix.outputs,
        x_width=x.stride(0),
        out_width=out.stride(0),
        scale=scale,
        biased="bias" in tensors,
        accumulate=accumulate,
        CODE=form.code,
        GROUP=form.group,
        RUN=math.gcd(form.group, layout.PIECE),
        MATRICES=power_of_two(matrices, 128) if sorting else 0,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        PIECES=2 if pairs else 1,
    )
    columns = ceil_div(matrix.outputs, tiling.outputs)

    def launch(rows: int, splits: int) -> None:
        if sorting:  # however they are routed, each matrix has at most one tile that is not full
            tiles = min(rows, rows // tiling.rows + matrices)
        else:
            tiles = ceil_div(rows // matrices, tiling.rows) * matrices
        product((tiles, columns, splits), rows)

    return launch
