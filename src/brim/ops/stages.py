"""Cuts a model's body between layers, into the stages of a pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from brim.errors import SetupError
from brim.ops.buffers import Buffer
from brim.ops.opset import Angles, Attention, Collective, Delta, Embed, Op, operands
from brim.ops.program import Program
from brim.ops.ranks import Ranks, deal


def stage_of(body: Program, ranks: Ranks) -> list[Op]:
    ops = body.ops
    if ranks.stages == 1:
        return list(ops)
    embed = next(op for op in ops if isinstance(op, Embed))
    start, stop = list(pairwise([0, *_cuts(ops, embed.out, ranks.stages), len(ops)]))[ranks.stage]
    kept = [
        *(op for op in ops[:start] if isinstance(op, Angles)),  # cheaper made again than sent
        *(Collective("receive", (buffer,)) for buffer in _crossing(body, start)),
        *ops[start:stop],
        *(Collective("send", (buffer,)) for buffer in _crossing(body, stop)),
    ]
    if stop < len(ops):
        return kept
    # Penalties read the history that embedding writes, so the sampling stage embeds one column.
    table = embed.table.with_inputs(range(1), bias=False)
    supplied = embed.supplied and replace(embed.supplied, width=1)
    return [replace(embed, table=table, supplied=supplied, out=replace(embed.out, width=1)), *kept]


def _cuts(ops: Sequence[Op], residual: Buffer, stages: int) -> list[int]:
    """Where each later stage starts. Shares are as equal as the model allows."""
    starts, written = [], 0
    for at, op in enumerate(ops):
        if isinstance(op, Attention | Delta):
            starts.append(written)
        elif getattr(op, "out", None) is residual:
            written = at + 1
    if len(starts) < stages:
        raise SetupError(
            f"--pipeline-parallel-size {stages}: the model has only {len(starts)} layers."
        )
    # Only the first stage has pictures, and a cache must be with all the layers that read it.
    pictured = max(
        (at for at, op in enumerate(ops) if isinstance(op, Embed) and op.supplied), default=0
    )
    shared = {op.cache for op in ops if isinstance(op, Attention) and not op.stores}
    stored = (at for at, op in enumerate(ops) if isinstance(op, Attention) and op.cache in shared)
    lent = next(stored, len(ops))
    allowed = [layer for layer, at in enumerate(starts) if layer and pictured < at <= lent]
    if len(allowed) < stages - 1:
        raise SetupError(
            f"--pipeline-parallel-size {stages}: layers that share a cache, or that take in "
            f"pictures, must stay together, so this model has at most {len(allowed) + 1} stages."
        )
    equal, between = deal(len(starts), stages), stages - 2
    first = min(max(equal[1].start, allowed[0]), allowed[-1] - between)
    last = min(max(equal[-1].start, first + between), allowed[-1])
    middle = [first + run.start for run in deal(last - first, between)] if between else []
    return [starts[layer] for layer in (*middle, last)]


def _crossing(body: Program, cut: int) -> list[Buffer]:
    """What is made before an op, and used from there on."""
    made = (getattr(op, "out", None) for op in body.ops[:cut] if not isinstance(op, Angles))
    used = {operand for op in body.ops[cut:] for operand in operands(op)}
    return [x for x in dict.fromkeys(made) if isinstance(x, Buffer) and x in used]
