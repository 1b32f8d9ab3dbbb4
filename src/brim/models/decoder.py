"""The dense decoder that Llama, Mistral, Granite, Qwen2 and Qwen3 all are."""

from dataclasses import replace

from brim.models.families import Settings
from brim.models.rope import read_rope
from brim.ops.buffers import Batch, Buffer, KVCache
from brim.ops.parameters import Matrix, Norm, Part, Vector
from brim.ops.recorder import Ops
from brim.weights.formats import EMBEDDINGS, HEAD, Format


class Decoder:
    def __init__(self, settings: Settings, stored: Format) -> None:
        self.settings, self.stored, self.rope = settings, stored, read_rope(settings)
        self.vocab_size, self.max_length = settings.vocab_size, self.rope.max_length

        self.table = Matrix((Part(EMBEDDINGS, self.vocab_size),), settings.hidden_size)
        self.unembedding = self._matrix("", {HEAD: self.vocab_size}, settings.hidden_size)
        form = self.unembedding.form
        if settings.tie_word_embeddings:
            self.unembedding = replace(self.table, form=form) if form.on_load else self.table

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        x = ops.embed(batch, self.table, self.settings.embedding_multiplier)
        angles = ops.angles(batch.positions, self.rope.frequencies, self.rope.scale)
        for layer in range(self.settings.num_hidden_layers):
            x = self._attention(ops, x, layer, batch, angles)
            x = self._mlp(ops, x, layer)
        return x

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        norm, scale = self._norm("model.norm", hidden.width), 1 / self.settings.logits_scaling
        return ops.linear(hidden, self.unembedding, rows=rows, norm=norm, scale=scale, precise=True)

    def _attention(self, ops: Ops, x: Buffer, layer: int, batch: Batch, angles: Buffer) -> Buffer:
        s, at = self.settings, f"model.layers.{layer}.self_attn."
        heads, size = s.num_attention_heads, s.head_size
        widths = {"q_proj": heads * size, "k_proj": s.kv_heads * size, "v_proj": s.kv_heads * size}
        qkv = self._matrix(at, widths, x.width, s.attention_bias or s.qkv_bias)
        out = self._matrix(at, {"o_proj": x.width}, heads * size, s.attention_bias)
        norm = self._norm(f"model.layers.{layer}.input_layernorm", x.width)

        mixed = ops.attention(
            ops.linear(x, qkv, norm=norm),
            batch,
            KVCache(s.kv_heads, size, size, s.window(layer)),
            heads=heads,
            scale=size**-0.5 if s.attention_multiplier is None else s.attention_multiplier,
            angles=angles,
            query_norm=self._norm(f"{at}q_norm", size) if s.qk_norm else None,
            key_norm=self._norm(f"{at}k_norm", size) if s.qk_norm else None,
        )
        return ops.linear(mixed, out, scale=s.residual_multiplier, residual=x)

    def _mlp(self, ops: Ops, x: Buffer, layer: int) -> Buffer:
        s, at = self.settings, f"model.layers.{layer}.mlp."
        widths = dict.fromkeys(("gate_proj", "up_proj"), s.intermediate_size)
        gate_up = replace(self._matrix(at, widths, x.width, s.mlp_bias), gated=True)
        down = self._matrix(at, {"down_proj": x.width}, s.intermediate_size, s.mlp_bias)
        norm = self._norm(f"model.layers.{layer}.post_attention_layernorm", x.width)

        inner = ops.linear(x, gate_up, norm=norm)
        return ops.linear(inner, down, scale=s.residual_multiplier, residual=x)

    def _matrix(self, at: str, widths: dict[str, int], inputs: int, bias: bool = False) -> Matrix:
        parts = tuple(Part(at + name, outputs) for name, outputs in widths.items())
        return Matrix(parts, inputs, bias, form=self.stored.form(parts, inputs))

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(Vector(f"{name}.weight", size), self.settings.rms_norm_eps)
