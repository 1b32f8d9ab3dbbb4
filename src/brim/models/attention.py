"""The first half of a decoder's layer: the residual to what attention gives."""

from dataclasses import replace

from brim.models.scope import Scope
from brim.models.settings import Settings
from brim.ops.buffers import Batch, Buffer, KVCache
from brim.ops.parameters import Cut, Matrix, Norm, Part, Stack, Vector
from brim.ops.program import Ops


class GroupedAttention:
    """`stored` names the layers that give keys and values. With none, it only reads its cache.

    A family changes its attributes where it differs.
    """

    def __init__(
        self, s: Settings, layer: Scope, index: int, stored: tuple[str, ...] = ("k_proj", "v_proj")
    ) -> None:
        at, size, self.heads = layer / "self_attn", s.head_size, s.num_attention_heads
        sizes = {"q_proj": self.heads * size} | dict.fromkeys(stored, s.kv_heads * size)
        parts = tuple(Part(at.path(name), sizes[name], size) for name in ("q_proj", *stored))
        self.norm = layer.norm("input_layernorm", s.hidden_size)
        self.qkv = at.stored.matrix(parts, s.hidden_size, s.attention_bias or s.qkv_bias)
        self.query_norm = at.norm("q_norm", size) if s.qk_norm else None
        self.key_norm = at.norm("k_norm", size) if s.qk_norm and stored else None
        self.value_norm: Norm | None = None
        self.sinks: Vector | None = None
        self.rotates = True
        self.cache, self.stores = KVCache(s.kv_heads, size, size, s.window(index)), bool(stored)
        self.scale, self.causal = s.attention_multiplier or size**-0.5, s.is_causal
        self.out = at.matrix(self.heads * size, {"o_proj": s.hidden_size}, bias=s.attention_bias)

    def __call__(
        self, ops: Ops, x: Buffer, batch: Batch, angles: Buffer, ahead: Buffer | None = None
    ) -> Buffer:
        return ops.attention(
            ops.linear(x, self.qkv, norm=self.norm),
            batch,
            self.cache,
            heads=self.heads,
            scale=self.scale,
            angles=angles if self.rotates else None,
            query_norm=self.query_norm,
            key_norm=self.key_norm,
            value_norm=self.value_norm,
            causal=self.causal,
            sinks=self.sinks,
            stores=self.stores,
            ahead=ahead,
        )


class LatentAttention:
    """DeepSeek's. Only the compressed latent is cached, and it is never expanded.

    `kv_b_proj` would turn it into each head's keys and values. Instead, its key half is applied to
    the queries, transposed, and its value half to what attention gives.
    """

    def __init__(self, s: Settings, layer: Scope, rank: int, sharpening: float) -> None:
        at = replace(layer / "self_attn", epsilon=1e-6)  # whatever config.json has
        hidden, heads, bias = s.hidden_size, s.num_attention_heads, s.attention_bias
        plain, values, key = s.qk_nope_head_dim, s.v_head_dim, rank + s.qk_rope_head_dim
        self.heads, self.scale = heads, sharpening * s.head_size**-0.5
        self.norm = layer.norm("input_layernorm", hidden)
        self.squeeze, self.query_norm, inputs, name = None, self.norm, hidden, "q_proj"
        if s.q_lora_rank:
            inputs, name = s.q_lora_rank, "q_b_proj"
            self.squeeze = at.matrix(hidden, {"q_a_proj": inputs}, bias=bias)
            self.query_norm = at.norm("q_a_layernorm", inputs)
        self.queries = at.matrix(inputs, {name: heads * s.head_size}, unit=s.head_size)
        self.latents = at.matrix(hidden, {"kv_a_proj_with_mqa": key}, bias=bias)
        self.key_norm = at.norm("kv_a_layernorm", rank)
        self.cache = KVCache(1, key, rank, latent=True)
        self.out = at.matrix(heads * values, {"o_proj": hidden}, bias=bias)

        def each_head(first: int, outputs: int, inputs: int, transposed: bool) -> Stack:
            shape = heads * (plain + values), rank
            cuts = (
                Cut(shape, row, 0, transposed) for row in range(first, shape[0], plain + values)
            )
            parts = (Part(at.path("kv_b_proj"), outputs, cut=cut) for cut in cuts)
            return Stack(tuple(Matrix((part,), inputs) for part in parts))

        self.absorb = each_head(0, rank, plain, transposed=True)
        self.expand = each_head(plain, values, rank, transposed=False)

    def __call__(self, ops: Ops, x: Buffer, batch: Batch, angles: Buffer) -> Buffer:
        squeezed = ops.linear(x, self.squeeze, norm=self.norm) if self.squeeze else x
        queries = ops.linear(squeezed, self.queries, norm=self.query_norm)
        latents = ops.linear(x, self.latents, norm=self.norm)
        mixed = ops.attention(
            ops.per_head(queries, self.absorb),
            batch,
            self.cache,
            heads=self.heads,
            scale=self.scale,
            angles=angles,
            key_norm=self.key_norm,
            latents=latents,
        )
        return ops.per_head(mixed, self.expand)
