"""BERT, RoBERTa and XLM-R: encoders that give a vector for each token, or a text's labels."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.models.scope import Scope, activation, head_size
from brim.ops.buffers import Batch, Buffer, Extent, KVCache
from brim.ops.parameters import Matrix, Norm
from brim.ops.program import Ops
from brim.weights.fields import Depth, Size
from brim.weights.formats import Format


class BertSettings(Struct, frozen=True):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Annotated[float, Meta(ge=0)] = 1e-12
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    pad_token_id: Annotated[int, Meta(ge=0)] | None = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


@dataclass(frozen=True)
class Layer:
    qkv: Matrix
    out: Matrix
    attention_norm: Norm
    up: Matrix
    down: Matrix
    mlp_norm: Norm


class Bert:
    """With no `labels`, the head gives hidden states."""

    tower, causal, heard_rows = None, False, 0

    def __init__(self, s: BertSettings, stored: Format, roberta: bool, labels: int) -> None:
        root, width = Scope(stored, s.layer_norm_eps, layer_norms=True, biases=True), s.hidden_size
        first = (s.pad_token_id or 0) + 1 if roberta else 0  # its positions count from past padding
        self.vocab_size, self.max_length = s.vocab_size, s.max_position_embeddings - first
        if self.max_length < 1:
            raise SetupError("max_position_embeddings leaves no position after pad_token_id.")

        at = root / "embeddings"
        self.table = at.floats("word_embeddings", s.vocab_size, width)
        places = at.floats("position_embeddings", s.max_position_embeddings, width)
        self.places = places.with_outputs([range(first, s.max_position_embeddings)])
        self.kinds = Buffer(Extent.TOKENS, 1, "int32")
        (kind,) = at.floats("token_type_embeddings", s.type_vocab_size, width).parts
        self.kind_table = Matrix((kind, kind) if kind.outputs == 1 else (kind,), width)
        self.norm = at.norm("LayerNorm", width)

        self.layers = [_layer(s, root / "encoder.layer" / i) for i in range(s.num_hidden_layers)]
        self.activation, size = activation(s.hidden_act), head_size(width, s.num_attention_heads)
        # A text is encoded in one step, so no layer's keys outlive it and all can share a cache.
        self.cache = KVCache(s.num_attention_heads, size, size)
        self.classifier = None
        if labels:
            names = ("classifier.dense", "classifier.out_proj")
            dense, out = names if roberta else ("pooler.dense", "classifier")
            self.classifier = (
                root.floats(dense, width, width, bias=True),
                root.floats(out, labels, width, bias=True),
            )

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        x = ops.add_rows(ops.embed(batch, self.table), self.kind_table, self.kinds)
        x = ops.norm(ops.add_rows(x, self.places, batch.positions), self.norm)
        heads, scale = self.cache.heads, self.cache.key_dim**-0.5
        for layer in self.layers:
            qkv = ops.linear(x, layer.qkv)
            mixed = ops.attention(qkv, batch, self.cache, heads=heads, scale=scale, causal=False)
            x = ops.norm(ops.linear(mixed, layer.out, residual=x), layer.attention_norm)
            inner = ops.linear(x, layer.up, activation=self.activation)
            x = ops.norm(ops.linear(inner, layer.down, residual=x), layer.mlp_norm)
        return x

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        if not self.classifier:
            return ops.gather(hidden, rows, precise=True)
        dense, out = self.classifier
        return ops.linear(
            ops.linear(hidden, dense, rows=rows, activation="tanh"), out, precise=True
        )


def _layer(s: BertSettings, at: Scope) -> Layer:
    width, inner = s.hidden_size, s.intermediate_size
    return Layer(
        at.matrix(width, {f"attention.self.{x}": width for x in ("query", "key", "value")}),
        at.matrix(width, {"attention.output.dense": width}),
        at.norm("attention.output.LayerNorm", width),
        at.matrix(width, {"intermediate.dense": inner}),
        at.matrix(inner, {"output.dense": width}),
        at.norm("output.LayerNorm", width),
    )
