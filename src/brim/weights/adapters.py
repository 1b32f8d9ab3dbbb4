"""A LoRA adapter, as PEFT saves it, as the source of one slot's matrices."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from brim.errors import SetupError
from brim.ops.adapters import slot_part
from brim.ops.parameters import Array, Codes, Matrix, Part, Vector
from brim.weights.fields import Positive, read_fields
from brim.weights.files import ModelFiles
from brim.weights.formats import matches
from brim.weights.tensors import FLOATS, Tensors, widen

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")


class _Settings(Struct):
    peft_type: Literal["LORA"] = "LORA"
    lora_alpha: Positive = 8
    alpha_pattern: dict[str, Positive] | None = None
    use_rslora: bool = False
    init_lora_weights: Any = True

    # Variants that compute something else, without always having tensors that show it.
    use_dora: Any = None
    use_qalora: Any = None
    use_bdlora: Any = None
    kasa_config: Any = None
    arrow_config: Any = None
    layer_replication: Any = None
    alora_invocation_tokens: Any = None

    def __post_init__(self) -> None:
        names = self.__struct_fields__
        for name in names[names.index("use_dora") :]:
            if getattr(self, name):
                raise ValueError(f"{name} is not supported")
        if self.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
            raise ValueError(
                f"init_lora_weights {self.init_lora_weights!r} changed the base model's weights. "
                "Convert the adapter to plain LoRA with PEFT"
            )

    def scale(self, layer: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for key, alpha in patterns if matches(rf"(.*\.)?({key})$", layer, CONFIG))
        return next(own, self.lora_alpha) / (np.sqrt(rank).item() if self.use_rslora else rank)


class Adapter:
    """It has zeros for the layers that it leaves alone, and past its own rank."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG).is_file() or not (folder / WEIGHTS).is_file():
            raise SetupError(f"{folder} is not a LoRA adapter: it needs {CONFIG} and {WEIGHTS}.")
        self._settings = read_fields(ModelFiles(folder).json(CONFIG), _Settings, CONFIG)
        self._tensors = Tensors(folder, [folder / WEIGHTS], {})
        self._scales: dict[str, float] = {}
        self.ranks: dict[str, int] = {}
        for name in self._tensors.stored:
            if not (factor := _FACTOR.fullmatch(name)):
                raise SetupError(f"The adapter has {name}. Only lora_A and lora_B are supported.")
            shape = self._tensors.find(f"{factor[1]}.lora_A.weight").shape
            self.ranks[factor[1]] = max(shape[0], 1) if shape else 1
        if not self.ranks:
            raise SetupError(f"{folder / WEIGHTS} has no tensors.")

    def check(self, shapes: Mapping[str, tuple[int, int]], max_rank: int) -> None:
        """Once this passes, reading the layers that `shapes` names cannot fail."""
        for layer in self.ranks.keys() & shapes.keys():
            (outputs, inputs), rank = shapes[layer], self.ranks[layer]
            if rank > max_rank:
                raise SetupError(f"The adapter has rank {rank}, but --max-lora-rank is {max_rank}.")
            self._scales[layer] = self._settings.scale(layer, rank)
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                if not np.isfinite(self._read(layer, factor, shape)).all():
                    raise SetupError(f"The adapter's weights for {layer} are not all finite.")

    def _read(self, layer: str, factor: str, shape: tuple[int, int]) -> Array:
        return widen(self._tensors.read(f"{layer}.lora_{factor}.weight", FLOATS, shape))

    def floats(self, matrix: Matrix, part: Part, start: int, stop: int) -> Array:
        (factor, layer), cut = slot_part(part), part.within(matrix.inputs)
        rows = np.zeros((min(stop, part.outputs) - start, matrix.inputs), np.float32)
        if (rank := self.ranks.get(layer)) and factor == "A":
            own = self._read(layer, "A", (rank, cut.shape[1]))[start:stop, cut.column :]
            rows[: len(own)] = own[:, : matrix.inputs]
        elif rank:
            own = self._read(layer, "B", (cut.shape[0], rank))[
                list(cut.rows(start, start + len(rows)))
            ]
            first = matrix.parts.index(part) * cut.shape[1]
            rows[:, first : first + rank] = own * self._scales[layer]
        return rows

    def vector(self, vector: Vector) -> Array:
        raise TypeError("A slot has no vectors.")

    def codes(self, matrix: Matrix, part: Part, start: int, stop: int) -> Codes:
        raise TypeError("A slot is not quantized.")

    def order(self, matrix: Matrix) -> Array:
        raise TypeError("A slot is not quantized.")
