"""The decoder that every text-generating family is, with either kind of attention and of MLP."""

from brim.models.attention import GroupedAttention, LatentAttention
from brim.models.families import Settings
from brim.models.feedforward import Dense, Mixture
from brim.models.rope import read_rope
from brim.models.scope import Scope
from brim.ops.buffers import Batch, Buffer
from brim.ops.encoder import Tower
from brim.ops.program import Ops
from brim.weights.formats import Format
from brim.weights.names import EMBEDDINGS, HEAD


class Layer:
    def __init__(self, s: Settings, at: Scope, index: int, score_scale: float) -> None:
        scale = s.attention_multiplier or s.head_size**-0.5
        self.attention = (
            LatentAttention(s, at, s.kv_lora_rank, scale * score_scale)
            if s.kv_lora_rank
            else GroupedAttention(s, at, index, scale)
        )
        outputs = {"self_attn.o_proj": s.hidden_size}
        self.out = at.matrix(self.attention.width, outputs, bias=s.attention_bias)
        self.scale = s.residual_multiplier
        self.mlp = Mixture(s, at) if s.sparse(index) else Dense(s, at)

    def __call__(self, ops: Ops, x: Buffer, batch: Batch, angles: Buffer) -> Buffer:
        mixed = self.attention(ops, x, batch, angles)
        return self.mlp(ops, ops.linear(mixed, self.out, scale=self.scale, residual=x))


class Decoder:
    heard_rows = 0

    def __init__(self, s: Settings, stored: Format, tower: Tower | None = None) -> None:
        self.settings, self.rope, self.tower = s, read_rope(s), tower
        self.vocab_size, self.max_length, self.causal = (
            s.vocab_size,
            self.rope.max_length,
            s.is_causal,
        )

        root = Scope(stored, s.rms_norm_eps)
        self.table = root.floats(EMBEDDINGS, s.vocab_size, s.hidden_size, unit=1)
        self.layers = [
            Layer(s, root / "model.layers" / i, i, self.rope.score_scale)
            for i in range(s.num_hidden_layers)
        ]
        self.norm = root.norm("model.norm", s.hidden_size)
        self.lm_head = root.matrix(s.hidden_size, {HEAD: s.vocab_size}, unit=1)
        if s.tie_word_embeddings:
            self.lm_head = stored.as_head(self.table)

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        x = ops.embed(batch, self.table, self.settings.embedding_multiplier, batch.media)
        axes = self.rope.axes if batch.positions.width > 1 else None
        angles = ops.angles(batch.positions, self.rope.frequencies, self.rope.scale, axes)
        for layer in self.layers:
            x = layer(ops, x, batch, angles)
        return x

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        scale = 1 / self.settings.logits_scaling
        return ops.linear(
            hidden, self.lm_head, rows=rows, norm=self.norm, scale=scale, precise=True
        )


class Embedder(Decoder):
    """Its head gives the last hidden states."""

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        return ops.gather(hidden, rows, self.norm, precise=True)


class Classifier(Embedder):
    def __init__(self, s: Settings, stored: Format, labels: int) -> None:
        super().__init__(s, stored)
        self.score = Scope(stored, 0).floats("score", labels, s.hidden_size)

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        return ops.linear(hidden, self.score, rows=rows, norm=self.norm, precise=True)
