"""The fields of config.json that decoders read."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.weights.fields import Count, Depth, Json, Positive, Size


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
    rope_scaling: Json | None = None
    rope_parameters: Json | None = None
    partial_rope: bool = False
    multimodal_rope: Literal["sections", "interleaved"] | None = None
    mrope_section: tuple[int, ...] = ()  # unless the RoPE parameters have it

    use_sliding_window: bool = True
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    max_window_layers: int = 0  # despite its name, the first layer that has a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gain_offset: float = 0.0  # added to the saved gain of each norm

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


def check_heads(settings: Settings) -> None:
    if (heads := settings.num_attention_heads) % settings.kv_heads:
        raise SetupError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads "
            f"({settings.kv_heads})."
        )
    if (size := settings.rotated_size) % 2 or not 0 < size <= 1024:
        raise SetupError(f"head_dim must be even and from 2 to 1024, not {size}.")
