"""The decoders: one set of fields, and how each family departs from Llama."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.models.architectures import read_architecture
from brim.weights.fields import Count, Depth, Positive, Size, read_fields


class Settings(Struct, frozen=True):
    """The fields of config.json that decide a decoder's results, with Llama's defaults."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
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
    multimodal_rope: bool = False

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

    kv_lora_rank: Size | None = None  # latent attention
    q_lora_rank: Size | None = None
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: Literal[True] = True

    n_routed_experts: Count | None = None  # three names for one number
    num_local_experts: Count | None = None
    num_experts: Count | None = None
    num_experts_per_tok: Size = 1
    n_shared_experts: Count | None = None
    moe_intermediate_size: Size | None = None
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    n_group: Size | None = None
    topk_group: Size | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: int = 0  # DeepSeek's way to say which layers have experts
    moe_layer_freq: Size = 1
    mlp_only_layers: list[int] | None = None  # Qwen's
    decoder_sparse_step: Size = 1

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        if self.kv_lora_rank:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotated_size(self) -> int:
        return self.qk_rope_head_dim if self.kv_lora_rank else self.head_size

    @property
    def experts(self) -> int:
        return self.num_local_experts or self.n_routed_experts or self.num_experts or 0

    def sparse(self, layer: int) -> bool:
        dense = layer < self.first_k_dense_replace or layer in (self.mlp_only_layers or ())
        skipped = layer % self.moe_layer_freq or (layer + 1) % self.decoder_sparse_step
        return self.experts > 0 and not dense and not skipped

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= self.max_window_layers
        return self.sliding_window or None if slides and self.use_sliding_window else None


@dataclass(frozen=True)
class Family:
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
_QWEN_VL = Family(
    _QWEN_WINDOW | {"max_window_layers": 80},
    _QWEN | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    {"qkv_bias": True, "multimodal_rope": True},
)
_DEEPSEEK = {
    "attention_bias": False,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "n_group": None,
    "topk_group": None,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
}
_DEEPSEEK_V3 = _DEEPSEEK | {
    "rope_interleave": True,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
_QWEN_MOE = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "attention_bias": False,
    "num_experts": 128,
    "num_local_experts": None,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "mlp_only_layers": None,
    "decoder_sparse_step": 1,
}
FAMILIES = {
    "deepseek_v2": Family(_DEEPSEEK | _BIASES),
    "deepseek_v3": Family(
        _DEEPSEEK_V3, {"num_experts_per_tok": 8, "max_position_embeddings": 4096}
    ),
    "granite": Family(_BIASES | _MULTIPLIERS),
    "granitemoe": Family(
        _MULTIPLIERS | {"attention_bias": False, "num_local_experts": 8},
        {"num_experts_per_tok": 2},
        {"norm_topk_prob": True},
    ),
    "idefics3": Family(_BIASES),
    "llama": Family(_BIASES),
    "ministral": Family(_WINDOW, _MISTRAL),
    "mistral": Family(_WINDOW, _MISTRAL),
    "qwen2": Family(_QWEN_WINDOW, _QWEN, {"qkv_bias": True}),
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "qwen3": Family(
        _QWEN_WINDOW | {"attention_bias": False},
        _QWEN | {"head_dim": 128},
        {"qk_norm": True},
    ),
    "qwen3_moe": Family(
        _QWEN_MOE,
        _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
        {"qk_norm": True},
    ),
}
_PARTICULAR = {name for family in FAMILIES.values() for name in family.optional | family.always}


def _language_model(config: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """A vision model may nest its decoder's fields. The outer ones win, so overrides reach it."""
    model_type, where = read_architecture(config).model_type, "text_config in config.json"
    text = read_fields(config.get("text_config") or {}, dict[str, Any], where)
    if not text:
        return FAMILIES[model_type], config
    if config.get("rope_theta") and isinstance(rope := text.get("rope_parameters"), dict):
        text = text | {"rope_parameters": rope | {"rope_theta": config["rope_theta"]}}
    fields = text | {name: value for name, value in config.items() if value is not None}
    tied = config.get("tie_word_embeddings", False)
    if model_type == "idefics3":
        model_type = str(text.get("model_type", "llama"))
        if model_type not in FAMILIES:
            raise SetupError(f"A decoder of model_type {model_type} is not supported ({where}).")
    else:
        tied = tied or text.get("tie_word_embeddings", False)
    return FAMILIES[model_type], fields | {"tie_word_embeddings": tied}


def read_settings(config: dict[str, Any]) -> Settings:
    """A field that belongs to other families has no effect, as in transformers."""
    family, config = _language_model(config)
    own = {k: v for k, v in config.items() if k in family.optional or k not in _PARTICULAR}
    values = family.optional | family.defaults | own | family.always
    settings = read_fields(values, Settings, "config.json")
    heads, layers = settings.num_attention_heads, settings.num_hidden_layers

    if settings.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {settings.hidden_act!r} is not supported. Supported: silu.")
    if not settings.is_causal and (
        settings.kv_lora_rank or any(map(settings.window, range(layers)))
    ):
        raise SetupError("is_causal: false is not supported with windows or latent attention.")
    if heads % settings.kv_heads:
        raise SetupError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads "
            f"({settings.kv_heads})."
        )
    if (size := settings.rotated_size) % 2 or not 0 < size <= 1024:
        raise SetupError(f"head_dim must be even and from 2 to 1024, not {size}.")
    if settings.layer_types and len(settings.layer_types) < layers:
        raise SetupError(
            f"layer_types has {len(settings.layer_types)} entries for {layers} layers."
        )
    return settings
