"""Once a step has stored its last key, only the rows that are sampled or scored need go on.

That spares a prompt most of its last layer, and all the layers that only read another's cache.
"""

from dataclasses import replace
from typing import Any

from brim.ops.buffers import Batch, Buffer, Extent, Routes
from brim.ops.opset import Attention, Convolve, Delta, Gather, Op, operands
from brim.ops.recorder import Recording, Tail


def _stores(op: Op) -> bool:
    return isinstance(op, Convolve | Delta) or (isinstance(op, Attention) and op.stores)


def narrow_tail(recording: Recording) -> Recording:
    body, head, spans = recording.body, recording.head, recording.batch.spans
    cut = max(at for at, op in enumerate(body.ops) if _stores(op))
    (*trunk, last), rest = body.ops[: cut + 1], body.ops[cut + 1 :]
    tail = Tail(Buffer(Extent.WANTED, 1, "int32"), replace(spans), replace(spans), {})
    twins: dict[Buffer, Buffer] = {}

    def narrowed(x: Any) -> Any:
        match x:
            case Buffer(rows=Extent.TOKENS):
                return twins.setdefault(x, replace(x, rows=Extent.WANTED))
            case tuple():
                return tuple(map(narrowed, x))
            case _ if isinstance(x, Op | Batch | Routes):
                return replace(x, **{name: narrowed(value) for name, value in vars(x).items()})
        return tail.packed_spans if x is spans else x

    rest, head = narrowed(rest), replace(head, ops=narrowed(head.ops))
    copies = {buffer: twins.pop(buffer) for buffer in body.inputs if buffer in twins}
    made = {operand for op in (*trunk, last) for operand in operands(op)}
    gathers = (Gather(x, tail.rows, None, twin) for x, twin in twins.items() if x in made)
    if isinstance(last, Attention):
        last = replace(last, batch=replace(last.batch, spans=tail.spans))
    inputs = *body.inputs, tail.rows, tail.spans, tail.packed_spans, *copies.values()
    body = replace(body, ops=(*trunk, last, *gathers, *rest), inputs=inputs)
    return replace(recording, body=body, head=head, tail=replace(tail, copies=copies))
