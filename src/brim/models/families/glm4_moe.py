"""GLM-4 MoE: DeepSeek-V3's experts, with plain attention that rotates half of each head."""

from brim.models.families.deepseek import ROUTING
from brim.models.family import Family

FAMILIES = {
    "glm4_moe": (
        Family("Glm4Moe", renamed={"attention_bias": "qkv_bias", "use_qk_norm": "qk_norm"})
        .reads(*ROUTING, "qkv_bias", "qk_norm", n_routed_experts=128, moe_intermediate_size=1408)
        .reads(n_shared_experts=1, n_group=1, topk_group=1, first_k_dense_replace=1)
        .assumes(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5)
        .assumes(num_experts_per_tok=8, norm_topk_prob=True, partial_rotary_factor=0.5)
        .always(scoring_func="sigmoid", topk_method="noaux_tc", partial_rope=True)
    )
}
