"""`Route`: a program ranks one row's experts, laid out as [groups, experts in a group]."""

import triton.language as tl

from brim.ops.cuda.binding import Binder, Step
from brim.ops.cuda.kernel import jit, lanes_for
from brim.ops.opset import Route


@jit
def _best(x: tl.tensor, numbers: tl.tensor, free: tl.tensor) -> tl.tensor:
    """In each row, the largest of `x` that is free, and the lowest number that has it."""
    top = tl.max(tl.where(free, x, -float("inf")), 1, keep_dims=True)
    return top, tl.min(tl.where(free & (x == top), numbers, 1 << 30), 1, keep_dims=True)


@jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    SCORE: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, lanes_for(GROUPS))[:, None], tl.arange(0, lanes_for(SIZE))
    numbers, free = groups * SIZE + members[None, :], (groups < GROUPS) & (members < SIZE)[None, :]
    x = tl.load(logits + row * GROUPS * SIZE + numbers, free, -float("inf"))
    if SCORE == "softmax":
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    ranked = scores if bias is None else scores + tl.load(bias + numbers, free, 0)
    ranked = tl.where(ranked == ranked, ranked, 0.0)  # a row of NaNs still goes to real experts

    if CHOSEN_GROUPS < GROUPS:
        worth, number = _best(ranked, numbers, free)
        if GROUP_TOP == 2:
            worth += _best(ranked, numbers, free & (numbers != number))[0]
        other, earlier = tl.trans(worth), tl.trans(groups) < groups
        ahead = (other > worth) | ((other == worth) & earlier)
        closed = tl.sum(ahead.to(tl.int32), 1, keep_dims=True) >= CHOSEN_GROUPS
        ranked = tl.where(closed, -float("inf"), ranked)

    ALL: tl.constexpr = (1, lanes_for(GROUPS) * lanes_for(SIZE))
    ranked, numbers, free = ranked.reshape(ALL), numbers.reshape(ALL), free.reshape(ALL)
    ranks = tl.zeros(ALL, tl.int32)
    for rank in range(CHOSEN):
        taken = free & (numbers == _best(ranked, numbers, free)[1])
        ranks, free = tl.where(taken, rank + 1, ranks), free & ~taken
    scores = tl.where(ranks > 0, scores.reshape(ALL), 0.0)
    if NORMALISE:
        scores /= tl.sum(scores) + 1e-20
    if gains is not None:
        scores *= tl.load(gains + numbers, ranks > 0, 0)
    tl.store(experts + row * CHOSEN + ranks - 1, numbers, ranks > 0)
    tl.store(weights + row * CHOSEN + ranks - 1, scores * scale, ranks > 0)


def bind_route(op: Route, binder: Binder) -> Step:
    routing = op.routing
    route = binder.kernel(
        _route,
        warps=1,
        logits=binder[op.logits],
        bias=binder.optional(routing.bias),
        gains=binder.optional(routing.gains),
        experts=binder[op.out.experts],
        weights=binder[op.out.weights],
        scale=float(routing.scale),
        SCORE=routing.score,
        CHOSEN=routing.chosen,
        GROUPS=routing.groups,
        SIZE=op.logits.width // routing.groups,
        CHOSEN_GROUPS=routing.chosen_groups,
        GROUP_TOP=routing.group_top,
        NORMALISE=routing.normalise,
    )
    return lambda work: route((work.rows[op.logits.rows], 1, 1))
