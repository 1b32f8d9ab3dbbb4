"""Llama, and those that add only windows or multipliers: Mistral and Granite."""

from brim.models.family import WINDOWS, Family

_LLAMA = Family("Llama").reads("attention_bias", "mlp_bias")
_MISTRAL = (
    Family("Mistral")
    .reads(*WINDOWS, sliding_window=4096)
    .assumes(num_key_value_heads=8, max_position_embeddings=131072)
)
_GRANITE = (
    Family("Granite")
    .reads("attention_bias", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    .reads(attention_multiplier=1.0)
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL.called("Ministral"),
    "granite": _GRANITE.reads("mlp_bias"),
    "granitemoe": (
        _GRANITE.called("GraniteMoe")
        .reads(num_local_experts=8)
        .assumes(num_experts_per_tok=2)
        .always(norm_topk_prob=True)
    ),
}
