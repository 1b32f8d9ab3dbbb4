"""From a config.json to a model that can be recorded. No weight is read, and no array made."""

from typing import Any

from brim.models.decoder import Decoder
from brim.models.families import read_family, read_settings
from brim.models.vision import read_tower
from brim.ops.recorder import Model
from brim.weights.formats import choose_format


def build_model(
    config: dict[str, Any], quantization: str | None = None, round_head: bool = True
) -> Model:
    """`round_head` is whether quantizing on load takes in the output head, as a CPU's int10."""
    settings, stored = read_settings(config), choose_format(config, quantization, round_head)
    tower = read_tower(read_family(config).model_type, config, stored, settings.hidden_size)
    return Decoder(settings, stored, tower)
