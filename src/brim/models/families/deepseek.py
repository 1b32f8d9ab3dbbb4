"""DeepSeek-V2 and V3: latent attention, and shared experts beside those routed in groups."""

from brim.models.family import Family

ROUTING = "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"
_DEEPSEEK = (
    Family()
    .reads(*ROUTING, "scoring_func", "topk_method", "first_k_dense_replace", "moe_layer_freq")
    .reads("attention_bias", kv_lora_rank=512, q_lora_rank=1536)
)

FAMILIES = {
    "deepseek_v2": (
        _DEEPSEEK.called("DeepseekV2")
        .reads("mlp_bias")
        .reads(n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1407)
    ),
    "deepseek_v3": (
        _DEEPSEEK.called("DeepseekV3")
        .reads(n_routed_experts=256, n_shared_experts=1, moe_intermediate_size=2048)
        .reads("rope_interleave", scoring_func="sigmoid", topk_method="noaux_tc")
        .assumes(n_group=8, topk_group=4, norm_topk_prob=True, routed_scaling_factor=2.5)
        .assumes(num_experts_per_tok=8, first_k_dense_replace=3, max_position_embeddings=4096)
    ),
}
