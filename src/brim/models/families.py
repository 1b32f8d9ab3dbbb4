"""How each family of decoders departs from Llama, in its fields and their defaults."""

from dataclasses import dataclass, field
from typing import Any

from brim.errors import SetupError
from brim.models.architectures import read_architecture
from brim.models.settings import Settings, check_heads
from brim.weights.fields import read_fields


@dataclass(frozen=True)
class Family:
    optional: dict[str, Any]  # the fields that only some families read, with this one's defaults
    defaults: dict[str, Any] = field(default_factory=dict)
    always: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # its names for fields, and ours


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
    {"qkv_bias": True, "multimodal_rope": "sections", "mrope_section": (16, 24, 24)},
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
_GLM = Family(
    {name: _DEEPSEEK_V3[name] for name in ("n_shared_experts", "norm_topk_prob")}
    | {"n_routed_experts": 128, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
    | {
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "qkv_bias": False,
        "qk_norm": False,
    },
    _MISTRAL | {"num_experts_per_tok": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "partial_rope": True},
    {"attention_bias": "qkv_bias", "use_qk_norm": "qk_norm"},
)
_GPT_OSS = Family(
    _WINDOW | {"sliding_window": 128, "attention_bias": True, "num_local_experts": 128},
    _MISTRAL
    | {
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150e3,
        "num_experts_per_tok": 4,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    {"norm_topk_prob": True},
)
_GEMMA = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
_GEMMA_4 = Family(
    _WINDOW
    | {
        "sliding_window": 512,
        "attention_bias": False,
        "num_experts": None,
        "moe_intermediate_size": None,
    },
    _GEMMA
    | {
        "vocab_size": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        },
    },
    {"fourth": True},
)
_QWEN3_VL = {"qk_norm": True, "multimodal_rope": "interleaved", "mrope_section": (24, 20, 20)}
_QWEN3_VL_SIZES = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_QWEN3_5 = Family(
    {"attention_bias": False, "layer_types": None},
    _QWEN | {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
    _QWEN3_VL | {"mrope_section": (11, 11, 10), "partial_rope": True, "gain_offset": 1.0},
)
FAMILIES = {
    "deepseek_v2": Family(_DEEPSEEK | _BIASES),
    "deepseek_v3": Family(
        _DEEPSEEK_V3, {"num_experts_per_tok": 8, "max_position_embeddings": 4096}
    ),
    "gemma3": Family(_WINDOW | {"attention_bias": False}, _GEMMA, {"gain_offset": 1.0}),
    "gemma4": _GEMMA_4,
    "glm4_moe": _GLM,
    "gpt_oss": _GPT_OSS,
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
    "qwen3_vl": Family(
        {"attention_bias": False}, _QWEN | _QWEN3_VL_SIZES | {"head_dim": 128}, _QWEN3_VL
    ),
    "qwen3_vl_moe": Family(
        _QWEN_MOE | {"num_experts": 60, "moe_intermediate_size": 1408},
        _QWEN3_VL_SIZES | {"num_key_value_heads": 16, "num_experts_per_tok": 4},
        _QWEN3_VL | {"norm_topk_prob": True},
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": Family(
        _QWEN3_5.optional | {"num_experts": 256, "moe_intermediate_size": 512},
        _QWEN3_5.defaults
        | {"num_key_value_heads": 2, "num_experts_per_tok": 8, "intermediate_size": 1},
        _QWEN3_5.always | {"norm_topk_prob": True},
    ),
}
_PARTICULAR = {name for family in FAMILIES.values() for name in family.optional | family.always}
_TIED = "tie_word_embeddings"


def _language_model(config: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """A vision model may nest its decoder's fields. The outer ones win, so overrides reach it."""
    model_type, where = read_architecture(config).model_type, "text_config in config.json"
    text = read_fields(config.get("text_config") or {}, dict[str, Any], where)
    if not text:
        return FAMILIES[model_type], config
    if config.get("rope_theta") and isinstance(rope := text.get("rope_parameters"), dict):
        text = text | {"rope_parameters": rope | {"rope_theta": config["rope_theta"]}}
    if model_type == "idefics3":
        decoder = str(text.get("model_type", "llama"))
        if decoder not in ("llama", "mistral", "qwen2", "qwen3"):
            raise SetupError(f"A decoder of model_type {decoder} is not supported ({where}).")
        model_type = decoder
    inner = text.get(_TIED) and model_type in ("qwen2_vl", "qwen2_5_vl")  # others' is not read
    outer = {name: value for name, value in config.items() if value is not None}
    fields = {name: value for name, value in text.items() if name != _TIED} | outer
    return FAMILIES[model_type], fields | ({_TIED: True} if inner else {})


def read_settings(config: dict[str, Any], kind: type[Settings] = Settings) -> Settings:
    """A field that belongs to other families has no effect, as in transformers."""
    family, config = _language_model(config)
    config = {family.renamed.get(name, name): value for name, value in config.items()}
    own = {k: v for k, v in config.items() if k in family.optional or k not in _PARTICULAR}
    values = family.optional | family.defaults | own | family.always
    settings = read_fields(values, kind, "config.json")
    layers = settings.num_hidden_layers

    check_heads(settings)
    if settings.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {settings.hidden_act!r} is not supported. Supported: silu.")
    if settings.layer_types and len(settings.layer_types) < layers:
        raise SetupError(
            f"layer_types has {len(settings.layer_types)} entries for {layers} layers."
        )
    plain = kind is Settings and not settings.kv_lora_rank
    if not settings.is_causal and (not plain or any(map(settings.window, range(layers)))):
        raise SetupError("is_causal: false is only supported in plain attention, with no windows.")
    return settings
