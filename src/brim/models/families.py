"""The supported architectures: one set of fields, and how each family departs from Llama."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.weights.fields import Positive, Size, read_fields


class Settings(Struct, frozen=True):
    """The fields of config.json that decide a decoder's results, with Llama's defaults."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(gt=0, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    is_causal: bool = True
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False

    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: Positive | None = None
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    use_sliding_window: bool = True
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    max_window_layers: int = 0  # despite its name, the first layer that has a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive | None = None
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= self.max_window_layers
        return self.sliding_window or None if slides and self.use_sliding_window else None


@dataclass(frozen=True)
class Family:
    model_type: str
    optional: dict[str, Any]  # the fields that only some families read, with this one's defaults
    defaults: dict[str, Any] = field(default_factory=dict)
    always: dict[str, Any] = field(default_factory=dict)


_BIASES = {"attention_bias": False, "mlp_bias": False}
_WINDOW = {"use_sliding_window": True, "sliding_window": 4096, "layer_types": None}
_QWEN_WINDOW = _WINDOW | {"use_sliding_window": False, "max_window_layers": 28}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_MULTIPLIERS = dict.fromkeys(
    ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0
)
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
FAMILIES = {
    "GraniteForCausalLM": Family("granite", _BIASES | _MULTIPLIERS),
    "LlamaForCausalLM": Family("llama", _BIASES),
    "MinistralForCausalLM": Family("ministral", _WINDOW, _MISTRAL),
    "MistralForCausalLM": Family("mistral", _WINDOW, _MISTRAL),
    "Qwen2ForCausalLM": Family("qwen2", _QWEN_WINDOW, _QWEN, {"qkv_bias": True}),
    "Qwen3ForCausalLM": Family(
        "qwen3",
        _QWEN_WINDOW | {"attention_bias": False},
        _QWEN | {"head_dim": 128},
        {"qk_norm": True},
    ),
}
_PARTICULAR = {name for family in FAMILIES.values() for name in family.optional | family.always}


class _Identity(Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def _family(config: dict[str, Any]) -> Family:
    identity = read_fields(config, _Identity, "config.json")
    names = identity.architectures or []
    for name, family in FAMILIES.items():
        if name in names or (not names and family.model_type == identity.model_type):
            return family
    asked = ", ".join(names) or identity.model_type
    problem = f"The architecture {asked} is not supported" if asked else "No architecture is named"
    raise SetupError(f"{problem} (config.json). Supported: {', '.join(FAMILIES)}.")


def read_settings(config: dict[str, Any]) -> Settings:
    """A field that belongs to other families has no effect, as in transformers."""
    family = _family(config)
    own = {k: v for k, v in config.items() if k in family.optional or k not in _PARTICULAR}
    values = family.optional | family.defaults | own | family.always
    settings = read_fields(values, Settings, "config.json")
    heads, layers = settings.num_attention_heads, settings.num_hidden_layers

    if settings.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {settings.hidden_act!r} is not supported. Supported: silu.")
    if not settings.is_causal:
        raise SetupError("is_causal: false is not supported: such a model does not generate text.")
    if heads % settings.kv_heads:
        raise SetupError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads "
            f"({settings.kv_heads})."
        )
    if settings.head_size % 2 or not 0 < settings.head_size <= 1024:
        raise SetupError(f"head_dim must be even and from 2 to 1024, not {settings.head_size}.")
    if settings.layer_types and len(settings.layer_types) < layers:
        raise SetupError(
            f"layer_types has {len(settings.layer_types)} entries for {layers} layers."
        )
    return settings
