"""How a family of decoders departs from Llama: in its fields, its layers and its tower."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from brim.models.decoder import Decoder
from brim.ops.encoder import Tower
from brim.weights.fields import Json
from brim.weights.formats import Format

# From config.json, its format and the language model's width. None if it describes no tower.
ReadTower: TypeAlias = Callable[[Json, Format, int], Tower | None]

WINDOWS = "use_sliding_window", "sliding_window", "layer_types"


@dataclass(frozen=True)
class Family:
    """Each method gives a new family that differs a little."""

    stem: str = ""  # how the names of its classes begin
    decoder: type[Decoder] = Decoder
    tower: ReadTower | None = None
    text_classes: bool = True  # whether it also has classes with no tower, such as …ForCausalLM
    defaults: Json = field(default_factory=dict)
    own: frozenset[str] = frozenset()  # fields that no family reads unless they are its own
    fixed: Json = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # its names for fields, and ours

    def called(self, stem: str) -> "Family":
        return replace(self, stem=stem)

    def sees(self, tower: ReadTower, always: bool = False) -> "Family":
        """Its …ForConditionalGeneration has a vision tower."""
        return replace(self, tower=tower, text_classes=not always)

    def assumes(self, **defaults: Any) -> "Family":
        """Where transformers' defaults for it differ from those in `Settings`."""
        return replace(self, defaults=self.defaults | defaults)

    def reads(self, *names: str, **defaults: Any) -> "Family":
        """Fields that have no effect in other families, as in transformers."""
        return replace(self.assumes(**defaults), own=self.own.union(names, defaults))

    def always(self, **fixed: Any) -> "Family":
        """Whatever config.json says."""
        return replace(self, fixed=self.fixed | fixed)
