"""SmolLM3: Llama, but every fourth layer knows no positions."""

from typing import Literal

from brim.models.attention import GroupedAttention
from brim.models.decoder import Decoder, Layer
from brim.models.family import Family
from brim.models.feedforward import Dense
from brim.models.scope import Scope
from brim.models.settings import Settings
from brim.weights.fields import Size


class SmolLm3Settings(Settings, frozen=True):
    use_sliding_window: Literal[False] = False
    no_rope_layer_interval: Size = 4
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has RoPE

    def rotates(self, layer: int) -> bool:
        given = (self.no_rope_layers or [])[layer : layer + 1]
        return bool(given[0] if given else (layer + 1) % self.no_rope_layer_interval)


class SmolLm3(Decoder):
    fields = SmolLm3Settings
    settings: SmolLm3Settings

    def layer(self, at: Scope, index: int) -> Layer:
        attention = GroupedAttention(self.settings, at, index)
        attention.rotates = self.settings.rotates(index)
        return Layer(attention, Dense(self.settings, at))


FAMILIES = {
    "smollm3": (
        Family("SmolLM3", SmolLm3)
        .reads("attention_bias", "mlp_bias", "use_sliding_window")
        .assumes(num_key_value_heads=4, max_position_embeddings=32768)
        .assumes(rope_theta=2e6, tie_word_embeddings=True)
    )
}
