"""How each family of decoders departs from Llama, in its fields and their defaults."""

from dataclasses import dataclass, field, replace
from typing import Any

from brim.errors import SetupError
from brim.models.architectures import read_architecture
from brim.models.settings import Settings, check_heads
from brim.weights.fields import read_fields


@dataclass(frozen=True)
class Family:
    """Each method gives a new family that differs in some fields."""

    defaults: dict[str, Any] = field(default_factory=dict)
    own: frozenset[str] = frozenset()  # fields that no family reads unless they are its own
    fixed: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # its names for fields, and ours

    def assumes(self, **defaults: Any) -> "Family":
        return replace(self, defaults=self.defaults | defaults)

    def reads(self, *names: str, **defaults: Any) -> "Family":
        return replace(self.assumes(**defaults), own=self.own.union(names, defaults))

    def always(self, **fixed: Any) -> "Family":
        return replace(self, fixed=self.fixed | fixed)


_WINDOWS = "use_sliding_window", "sliding_window", "layer_types"
_BIASED = Family().reads("attention_bias")
_MISTRAL = (
    Family()
    .reads(*_WINDOWS, sliding_window=4096)
    .assumes(num_key_value_heads=8, max_position_embeddings=131072)
)
_GRANITE = _BIASED.reads(
    "embedding_multiplier", "residual_multiplier", "logits_scaling", attention_multiplier=1.0
)

_QWEN = (
    Family()
    .reads(*_WINDOWS, use_sliding_window=False, sliding_window=4096, max_window_layers=28)
    .assumes(num_key_value_heads=32, max_position_embeddings=32768)
)
_QWEN2_VL = _QWEN.assumes(
    max_window_layers=80, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6
).always(qkv_bias=True, multimodal_rope="sections", mrope_section=(16, 24, 24))
_QWEN3 = _QWEN.reads("attention_bias").always(qk_norm=True)
_QWEN3_VL = _QWEN3.assumes(max_position_embeddings=128000, rope_theta=5e5).always(
    use_sliding_window=False, multimodal_rope="interleaved", mrope_section=(24, 20, 20)
)
_QWEN3_5 = (
    _QWEN3.assumes(num_key_value_heads=4, head_dim=256, partial_rotary_factor=0.25)
    .always(multimodal_rope="interleaved", mrope_section=(11, 11, 10))
    .always(use_sliding_window=False, partial_rope=True, gain_offset=1.0)
)
_QWEN_EXPERTS = "num_local_experts", "mlp_only_layers", "decoder_sparse_step"

_SHARING = Family().reads(
    "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "first_k_dense_replace"
)
_DEEPSEEK = _SHARING.reads("attention_bias", "scoring_func", "topk_method", "moe_layer_freq").reads(
    kv_lora_rank=512, q_lora_rank=1536
)
_GLM = (
    _SHARING.reads("qkv_bias", "qk_norm", n_routed_experts=128, moe_intermediate_size=1408)
    .reads(n_shared_experts=1, n_group=1, topk_group=1, first_k_dense_replace=1)
    .assumes(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5)
    .assumes(num_experts_per_tok=8, norm_topk_prob=True, partial_rotary_factor=0.5)
    .always(scoring_func="sigmoid", topk_method="noaux_tc", partial_rope=True)
)

_GEMMA = (
    _MISTRAL.reads("attention_bias")
    .assumes(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    .assumes(tie_word_embeddings=True, rope_theta=1e6)
)
_QUARTER = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_YARN = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}

FAMILIES = {
    "deepseek_v2": _DEEPSEEK.reads(
        "mlp_bias", n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1407
    ),
    "deepseek_v3": (
        _DEEPSEEK.reads(n_routed_experts=256, n_shared_experts=1, moe_intermediate_size=2048)
        .reads("rope_interleave", scoring_func="sigmoid", topk_method="noaux_tc")
        .assumes(n_group=8, topk_group=4, norm_topk_prob=True, routed_scaling_factor=2.5)
        .assumes(num_experts_per_tok=8, first_k_dense_replace=3, max_position_embeddings=4096)
    ),
    "gemma3": _GEMMA.assumes(vocab_size=262208).always(gain_offset=1.0),
    "gemma4": (
        _GEMMA.reads("num_experts", "moe_intermediate_size", hidden_size_per_layer_input=256)
        .assumes(vocab_size=262144, sliding_window=512, rope_parameters=_QUARTER)
        .always(fourth=True)
    ),
    "glm4_moe": replace(_GLM, renamed={"attention_bias": "qkv_bias", "use_qk_norm": "qk_norm"}),
    "gpt_oss": (
        _MISTRAL.reads(attention_bias=True, num_local_experts=128, sliding_window=128)
        .assumes(head_dim=64, rms_norm_eps=1e-5, rope_theta=150e3, rope_parameters=_YARN)
        .assumes(num_experts_per_tok=4)
        .always(norm_topk_prob=True)
    ),
    "granite": _GRANITE.reads("mlp_bias"),
    "granitemoe": (
        _GRANITE.reads(num_local_experts=8)
        .assumes(num_experts_per_tok=2)
        .always(norm_topk_prob=True)
    ),
    "idefics3": _BIASED.reads("mlp_bias"),
    "llama": _BIASED.reads("mlp_bias"),
    "ministral": _MISTRAL,
    "mistral": _MISTRAL,
    "qwen2": _QWEN.always(qkv_bias=True),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3": _QWEN3.assumes(head_dim=128),
    "qwen3_moe": (
        _QWEN3.reads(*_QWEN_EXPERTS, "norm_topk_prob", num_experts=128, moe_intermediate_size=768)
        .assumes(num_key_value_heads=4, num_experts_per_tok=8)
        .always(max_window_layers=0)
    ),
    "qwen3_vl": _QWEN3_VL.assumes(head_dim=128),
    "qwen3_vl_moe": (
        _QWEN3_VL.reads(*_QWEN_EXPERTS, num_experts=60, moe_intermediate_size=1408)
        .assumes(num_key_value_heads=16, num_experts_per_tok=4)
        .always(norm_topk_prob=True)
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": (
        _QWEN3_5.reads(num_experts=256, moe_intermediate_size=512)
        .assumes(num_key_value_heads=2, num_experts_per_tok=8)
        .always(norm_topk_prob=True, intermediate_size=1)  # it has no dense layer
    ),
}
_PARTICULAR = {name for family in FAMILIES.values() for name in family.own}
_NEVER_READ = {"partial_rope", "multimodal_rope", "mrope_section", "gain_offset", "fourth"}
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
    fields = text | {name: value for name, value in config.items() if value is not None}
    if text.get(_TIED) and model_type in ("qwen2_vl", "qwen2_5_vl"):  # for these, either will do
        fields[_TIED] = True
    return FAMILIES[model_type], fields


def read_settings(config: dict[str, Any], kind: type[Settings] = Settings) -> Settings:
    """A field that belongs to other families has no effect, as in transformers."""
    family, config = _language_model(config)
    config = {family.renamed.get(name, name): value for name, value in config.items()}
    unread = _PARTICULAR - family.own | _NEVER_READ
    given = {name: value for name, value in config.items() if name not in unread}
    settings = read_fields(family.defaults | given | family.fixed, kind, "config.json")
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
