"""The decoder that every text-generating family is, with its own attention and MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from brim.models.attention import GroupedAttention, LatentAttention
from brim.models.feedforward import Dense, Mixture
from brim.models.rope import read_rope
from brim.models.scope import Scope
from brim.models.settings import Settings
from brim.ops.buffers import Batch, Buffer
from brim.ops.encoder import Tower
from brim.ops.parameters import Matrix
from brim.ops.program import Ops
from brim.weights.formats import Format
from brim.weights.names import EMBEDDINGS, HEAD


class Mixer(Protocol):
    """From the residual to what its `out` then multiplies."""

    out: Matrix

    def __call__(self, ops: Ops, x: Buffer, batch: Batch, angles: Buffer) -> Buffer: ...


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: Callable[[Ops, Buffer], Buffer]


class Decoder:
    fields: ClassVar[type[Settings]] = Settings
    heard_rows = 0  # positions of sound that come before the text, as in Whisper
    recurrent = False

    def __init__(self, s: Settings, stored: Format, tower: Tower | None = None) -> None:
        self.settings, self.tower = s, tower
        self.vocab_size, self.causal = s.vocab_size, s.is_causal
        root = self.root = Scope(stored, s.rms_norm_eps, gain_offset=s.gain_offset)
        self.table = root.floats(EMBEDDINGS, s.vocab_size, s.hidden_size, unit=1)
        self.max_length = self.build(root)
        self.norm = root.norm("model.norm", s.hidden_size)
        self.lm_head = root.matrix(s.hidden_size, {HEAD: s.vocab_size}, unit=1)
        if s.tie_word_embeddings:
            self.lm_head = stored.as_head(self.table)

    def build(self, root: Scope) -> int:
        """Make the layers, and return the longest context that their positions allow."""
        self.rope, depth = read_rope(self.settings), self.settings.num_hidden_layers
        self.layers = [self.layer(root / "model.layers" / i, i) for i in range(depth)]
        return self.rope.max_length

    def layer(self, at: Scope, index: int) -> Layer:
        s = self.settings
        mlp = Mixture(s, at) if s.sparse(index) else Dense(s, at)
        if s.kv_lora_rank:
            return Layer(LatentAttention(s, at, s.kv_lora_rank, self.rope.score_scale), mlp)
        return Layer(GroupedAttention(s, at, index), mlp)

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        s = self.settings
        x = ops.embed(batch, self.table, s.embedding_multiplier, batch.media)
        angles = self.rope.angles(ops, batch)
        for index, layer in enumerate(self.layers):
            mixed = layer.mixer(ops, x, batch, angles)
            x = ops.linear(mixed, layer.mixer.out, scale=s.residual_multiplier, residual=x)
            x = layer.mlp(ops, x)
            if index < len(batch.deep_media):  # with a scale of zero, only pictures' rows are left
                x = ops.blend(ops.embed(batch, self.table, 0, batch.deep_media[index]), base=x)
        return x

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        scale = 1 / self.settings.logits_scaling
        return ops.linear(
            hidden, self.lm_head, rows=rows, norm=self.norm, scale=scale, precise=True
        )


class Pooler:
    """A decoder whose head gives its labels' logits or, with none, its last hidden states."""

    tower, heard_rows = None, 0

    def __init__(self, decoder: Decoder, stored: Format, labels: int) -> None:
        self.decoder, self.causal = decoder, decoder.causal
        self.vocab_size, self.max_length = decoder.vocab_size, decoder.max_length
        width = decoder.table.inputs
        self.score = Scope(stored).floats("score", labels, width) if labels else None

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        return self.decoder.body(ops, batch)

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        if self.score:
            return ops.linear(hidden, self.score, rows=rows, norm=self.decoder.norm, precise=True)
        return ops.gather(hidden, rows, self.decoder.norm, precise=True)
