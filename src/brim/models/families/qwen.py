"""Qwen2 and Qwen3: Llama with biases or norms on queries and keys."""

from brim.models.family import WINDOWS, Family

_QWEN = (
    Family()
    .reads(*WINDOWS, use_sliding_window=False, sliding_window=4096, max_window_layers=28)
    .assumes(num_key_value_heads=32, max_position_embeddings=32768)
)
QWEN2 = _QWEN.called("Qwen2").always(qkv_bias=True)
QWEN3 = _QWEN.called("Qwen3").reads("attention_bias").always(qk_norm=True)
EXPERTS = "num_local_experts", "mlp_only_layers", "decoder_sparse_step"

FAMILIES = {
    "qwen2": QWEN2,
    "qwen3": QWEN3.assumes(head_dim=128),
    "qwen3_moe": (
        QWEN3.called("Qwen3Moe")
        .reads(*EXPERTS, "norm_topk_prob", num_experts=128, moe_intermediate_size=768)
        .assumes(num_key_value_heads=4, num_experts_per_tok=8)
        .always(max_window_layers=0)
    ),
}
