"""LoRA as a pass over a recording: slots are experts, and each token is routed to its adapter."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from brim.errors import SetupError
from brim.ops.buffers import Buffer, Extent, Routes
from brim.ops.opset import Experts, Linear, Op
from brim.ops.parameters import Cut, Matrix, Part, Stack
from brim.ops.recorder import Recording

SLOT_PREFIX = "slot."
Recorded = TypeVar("Recorded", bound=Recording)


def slot_part(part: Part) -> tuple[str, str]:
    """Which factor it is, A or B, and of which layer."""
    _, _, factor, layer = part.name.split(".", 3)
    return factor, layer


def holds_slots(op: Experts) -> bool:
    return op.up.matrices[0].parts[0].name.startswith(SLOT_PREFIX)


def _factors(base: Matrix, slot: int, rank: int) -> tuple[Matrix, Matrix]:
    """Every part's A, stacked, and every part's B along a diagonal. They are cut as `base` is."""
    downs, ups = [], []
    for part in base.parts:
        cut = part.within(base.inputs)
        a, b = (f"{SLOT_PREFIX}{slot}.{factor}.{part.name}" for factor in "AB")
        downs.append(Part(a, rank, cut=Cut((rank, cut.shape[1]), column=cut.column)))
        ups.append(Part(b, part.outputs, cut=replace(cut, shape=(cut.shape[0], rank), column=0)))
    return Matrix(tuple(downs), base.inputs), Matrix(tuple(ups), rank * len(ups))


def adapt(recording: Recorded, slots: int, rank: int) -> Recorded:
    if recording.listener or recording.kinds:
        raise SetupError("--enable-lora is for decoders only, not for BERT or Whisper.")
    routes = Routes(Buffer(Extent.TOKENS, 1, "int32"), Buffer(Extent.TOKENS, 1, "float32"))

    def adapted(op: Op) -> Iterator[Op]:
        if isinstance(op, Linear) and op.out.kind == "activation":  # so not a router
            a, b = map(
                Stack, zip(*(_factors(op.weight, i, rank) for i in range(slots)), strict=True)
            )
            change = Buffer(op.x.rows, op.weight.outputs)
            yield Experts(op.x, op.norm, routes, a, b, 0, False, change)
            op = replace(op, addend=change)
        yield op

    body = recording.body
    ops = tuple(new for op in body.ops for new in adapted(op))
    body = replace(body, ops=ops, inputs=(*body.inputs, routes.experts, routes.weights))
    return replace(recording, body=body, adapters=routes)
