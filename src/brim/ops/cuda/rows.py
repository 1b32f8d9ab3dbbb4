"""One kernel that copies rows: `Gather`, `Scatter`, and all that a product's inputs go through."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import triton.language as tl

from brim.ops.cuda.arithmetic import normed
from brim.ops.cuda.binding import Binder, Step
from brim.ops.cuda.codes import encode_rows
from brim.ops.cuda.kernel import jit, power_of_two, warps_for
from brim.ops.opset import Gather, Scatter
from brim.ops.parameters import Norm

ForRows: TypeAlias = Callable[[int], None]  # queues launches for that many rows


@jit
def _copy(
    x: tl.tensor,
    picks: tl.tensor,
    order: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    width: tl.tensor,
    x_width: tl.tensor,
    out_width: tl.tensor,
    epsilon: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = row
    if picks is not None:
        source = tl.load(picks + row * tl.num_programs(1) + member).to(tl.int64)
    lanes = tl.arange(0, LANES)[None, :]
    inside = lanes < width
    present = inside & (source >= 0)
    columns = lanes if order is None else tl.load(order + lanes, inside, 0)
    values = tl.load(x + source * x_width + columns, present, 0)
    if gain is not None:
        values = normed(values.to(tl.float32), columns, present, width, gain, shift, epsilon)
    if out_scales is not None:
        values, scale = encode_rows(values.to(tl.float32), tl.uint8)
        tl.store(out_scales + row + tl.arange(0, 1), scale)
    if targets is not None:
        row = tl.load(targets + row).to(tl.int64)
    tl.store(out + row * out_width + member * width + lanes, values, inside)


def bind_copy(
    binder: Binder,
    x: torch.Tensor,
    out: torch.Tensor,
    *,
    picks: torch.Tensor | None = None,
    order: torch.Tensor | None = None,
    norm: Norm | None = None,
    targets: torch.Tensor | None = None,
    out_scales: torch.Tensor | None = None,
) -> ForRows:
    """As much of each row as fits. With `out_scales`, `out` is bytes and receives FP8 codes.

    The rows that a row of `picks` names go end to end, and `order` shuffles their columns.
    """
    width, members = min(x.shape[1], out.shape[1]), 1 if picks is None else picks.shape[1]
    lanes = power_of_two(width, 128)
    copy = binder.kernel(
        _copy,
        warps=warps_for(lanes),
        x=x,
        picks=picks,
        order=order,
        targets=targets,
        out=out,
        out_scales=out_scales,
        width=width,
        x_width=x.stride(0),
        out_width=out.stride(0),
        LANES=lanes,
        **binder.norm(norm),
    )
    return lambda rows: copy((rows, members, 1))


def bind_gather(op: Gather, binder: Binder) -> Step:
    picks = binder.optional(op.rows)
    copy = bind_copy(binder, binder[op.source], binder[op.out], picks=picks, norm=op.norm)
    return lambda work: copy(work.rows[op.out.rows])


def bind_scatter(op: Scatter, binder: Binder) -> Step:
    copy = bind_copy(binder, binder[op.x], binder[op.out], targets=binder[op.rows])
    return lambda work: copy(work.rows[op.x.rows])
