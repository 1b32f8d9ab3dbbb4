"""The dense decoder that Llama, Mistral, Granite, Qwen2 and Qwen3 all are."""

from dataclasses import dataclass, replace

from brim.models.families import Settings
from brim.models.rope import read_rope
from brim.ops.buffers import Batch, Buffer, KVCache
from brim.ops.parameters import Matrix, Norm, Part, Vector
from brim.ops.program import Ops
from brim.weights.formats import EMBEDDINGS, HEAD, Format


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    cache: KVCache
    out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Decoder:
    tower = None

    def __init__(self, settings: Settings, stored: Format) -> None:
        self.settings, self.rope = settings, read_rope(settings)
        self.vocab_size, self.max_length = settings.vocab_size, self.rope.max_length

        self.table = Matrix((Part(EMBEDDINGS, self.vocab_size),), settings.hidden_size)
        self.layers = [_layer(settings, stored, i) for i in range(settings.num_hidden_layers)]
        self.norm = Norm(Vector("model.norm.weight", settings.hidden_size), settings.rms_norm_eps)
        self.lm_head = stored.matrix((Part(HEAD, self.vocab_size),), settings.hidden_size)
        if settings.tie_word_embeddings:
            form = self.lm_head.form
            self.lm_head = replace(self.table, form=form) if form.on_load else self.table

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        s = self.settings
        x = ops.embed(batch, self.table, s.embedding_multiplier)
        angles = ops.angles(batch.positions, self.rope.frequencies, self.rope.scale)
        for layer in self.layers:
            mixed = ops.attention(
                ops.linear(x, layer.qkv, norm=layer.attention_norm),
                batch,
                layer.cache,
                heads=s.num_attention_heads,
                scale=s.attention_multiplier or s.head_size**-0.5,
                angles=angles,
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
            )
            x = ops.linear(mixed, layer.out, scale=s.residual_multiplier, residual=x)
            inner = ops.linear(x, layer.gate_up, norm=layer.mlp_norm)
            x = ops.linear(inner, layer.down, scale=s.residual_multiplier, residual=x)
        return x

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        scale = 1 / self.settings.logits_scaling
        return ops.linear(
            hidden, self.lm_head, rows=rows, norm=self.norm, scale=scale, precise=True
        )


def _layer(s: Settings, stored: Format, index: int) -> Layer:
    at, hidden, inner = f"model.layers.{index}", s.hidden_size, s.intermediate_size
    queries, keys = s.num_attention_heads * s.head_size, s.kv_heads * s.head_size

    def norm(name: str, size: int) -> Norm:
        return Norm(Vector(f"{at}.{name}.weight", size), s.rms_norm_eps)

    def matrix(block: str, inputs: int, bias: bool, **outputs: int) -> Matrix:
        parts = tuple(Part(f"{at}.{block}.{name}_proj", size) for name, size in outputs.items())
        return stored.matrix(parts, inputs, bias)

    return Layer(
        attention_norm=norm("input_layernorm", hidden),
        qkv=matrix("self_attn", hidden, s.attention_bias or s.qkv_bias, q=queries, k=keys, v=keys),
        query_norm=norm("self_attn.q_norm", s.head_size) if s.qk_norm else None,
        key_norm=norm("self_attn.k_norm", s.head_size) if s.qk_norm else None,
        cache=KVCache(s.kv_heads, s.head_size, s.head_size, s.window(index)),
        out=matrix("self_attn", queries, s.attention_bias, o=hidden),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=replace(matrix("mlp", hidden, s.mlp_bias, gate=inner, up=inner), gated=True),
        down=matrix("mlp", inner, s.mlp_bias, down=hidden),
    )
