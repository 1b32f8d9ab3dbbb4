"""Puts a LoRA adapter in a slot, while the engine serves."""

from pathlib import Path

from brim.errors import SetupError
from brim.ops.adapters import holds_slots, slot_part
from brim.ops.backend import Backend
from brim.ops.opset import Collective, Experts
from brim.ops.recorder import Recording
from brim.weights.adapters import Adapter


def load_adapter(backend: Backend, recording: Recording, slot: int, folder: str) -> None:
    """Slots count from zero. A refusal leaves the slot as it was."""
    ops = recording.body.ops
    changes = [op for op in ops if isinstance(op, Experts) and holds_slots(op)]
    shapes, max_rank = {}, 0
    for op in changes:
        a, b = op.up.matrices[slot], op.down.matrices[slot]
        for down, up in zip(a.parts, b.parts, strict=True):
            inputs, max_rank = down.within(a.inputs).shape[1], down.outputs
            shapes[slot_part(up)[1]] = up.within(b.inputs).shape[0], inputs

    adapter = Adapter(Path(folder))
    staged = any(isinstance(op, Collective) and op.kind in ("send", "receive") for op in ops)
    blocks = set(map(_block, shapes))
    for layer in sorted(adapter.ranks.keys() - shapes.keys()):
        if not (staged and layer.startswith("model.layers.") and _block(layer) not in blocks):
            raise SetupError(
                f"The adapter changes {layer}, which is not one of this model's attention or "
                "dense MLP projections."
            )
    adapter.check(shapes, max_rank)
    for op in changes:
        backend.reload(op.up, slot, adapter)
        backend.reload(op.down, slot, adapter)


def _block(layer: str) -> tuple[str, ...]:
    """A pipeline's stage answers only for its own `model.layers.N`."""
    return tuple(layer.split(".")[:3])
