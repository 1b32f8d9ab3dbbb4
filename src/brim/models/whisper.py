"""Whisper: an encoder of 30 seconds of sound, and a decoder that attends to what it gave."""

from dataclasses import dataclass, replace
from typing import Literal

from msgspec import Struct

from brim.errors import SetupError
from brim.models.scope import Scope, activation, head_size
from brim.models.vision import PlainBlock
from brim.ops.buffers import Batch, Buffer, Extent, KVCache, Span
from brim.ops.listener import Listener
from brim.ops.parameters import Matrix, Norm
from brim.ops.program import Ops
from brim.weights.fields import Depth, Size
from brim.weights.formats import Format

_TAPS = 3  # of both convolutions


class WhisperSettings(Struct, frozen=True):
    vocab_size: Size = 51865
    num_mel_bins: Size = 80
    d_model: Size = 384
    encoder_layers: Depth = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_layers: Depth = 4
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    activation_function: str = "gelu"
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    tie_word_embeddings: bool = True
    scale_embedding: Literal[False] = False


@dataclass(frozen=True)
class Layer:
    block: PlainBlock  # its cache has the sound's keys and values, then the text's
    cross_norm: Norm
    cross_queries: Matrix
    cross_qkv: Matrix  # of the sound. Its queries only fill their place in a row
    cross_out: Matrix


class Whisper:
    tower, causal = None, True

    def __init__(self, s: WhisperSettings, stored: Format) -> None:
        if s.encoder_attention_heads != s.decoder_attention_heads:
            raise SetupError("encoder_attention_heads and decoder_attention_heads must be equal.")
        self.vocab_size, self.max_length = s.vocab_size, s.max_target_positions
        self.heard_rows, width = s.max_source_positions, s.d_model
        root = Scope(stored, 1e-5, layer_norms=True, biases=True)

        at = root / "model.encoder"
        self.conv1 = at.floats("conv1", width, _TAPS * s.num_mel_bins, bias=True)
        conv2 = at.floats("conv2", width, _TAPS * width, bias=True)
        taps = (range(tap * width, (tap + 1) * width) for tap in range(_TAPS))
        self.conv2 = [conv2.with_inputs(columns, bias=not columns.start) for columns in taps]
        self.times = at.floats("embed_positions", self.heard_rows, width)
        layers = root / "model.decoder.layers"
        self.layers = [_layer(s, layers / i) for i in range(s.decoder_layers)]
        # The encoder borrows the slots that the first layer's keys will fill.
        inner, cache = s.encoder_ffn_dim, self.layers[0].block.cache
        self.blocks = [_block(s, at / "layers" / i, inner, cache) for i in range(s.encoder_layers)]
        self.heard_norm = at.norm("layer_norm", width)

        at = root / "model.decoder"
        self.table = at.floats("embed_tokens", s.vocab_size, width)
        self.places = at.floats("embed_positions", self.max_length, width)
        self.norm = at.norm("layer_norm", width)
        untied = root.floats("proj_out", s.vocab_size, width)
        self.lm_head = stored.as_head(self.table if s.tie_word_embeddings else untied)
        self.spans = Buffer(Extent.SEQUENCES, len(Span._fields), "int32")
        self.slots = Buffer(Extent.TOKENS, 1, "int32")

    def listener(self, batch: Batch) -> Listener:
        even, odd = (Buffer(Extent.TOKENS, self.conv1.inputs, "float32") for _ in range(2))
        ops, previous = Ops(), Buffer(Extent.TOKENS, 1, "int32")
        first, second = (ops.linear(x, self.conv1, activation="gelu") for x in (even, odd))
        # With its stride of two, the second convolution reads a row's frames and the one before.
        x = ops.linear(ops.gather(second, previous), self.conv2[0])
        x = ops.linear(first, self.conv2[1], residual=x)
        x = ops.linear(second, self.conv2[2], addend=x, activation="gelu")
        x = ops.add_rows(x, self.times, batch.positions)
        for block in self.blocks:
            x = block.finish(ops, block.attend(ops, block.project(ops, x), batch), x)
        indices = batch.slots, batch.spans, batch.tables
        encode = ops.program(even, odd, previous, batch.positions, *indices)
        for layer in self.layers:
            layer.block.attend(ops, ops.linear(x, layer.cross_qkv, norm=self.heard_norm), batch)
        store = ops.program(*indices)
        return Listener(self.heard_rows, encode, store, even, odd, previous, self.spans, self.slots)

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        sound = replace(batch, spans=self.spans, slots=self.slots)
        x = ops.add_rows(ops.embed(batch, self.table), self.places, batch.positions)
        for layer in self.layers:
            mixed = layer.block.attend(ops, layer.block.project(ops, x), batch, causal=True)
            x = ops.linear(mixed, layer.block.out, residual=x)
            queries = ops.linear(x, layer.cross_queries, norm=layer.cross_norm)
            qkv = ops.gather(queries, None, width=layer.cross_qkv.outputs)
            mixed = layer.block.attend(ops, qkv, sound)
            x = layer.block.feed(ops, ops.linear(mixed, layer.cross_out, residual=x))
        return x

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        return ops.linear(hidden, self.lm_head, rows=rows, norm=self.norm, precise=True)


def _block(s: WhisperSettings, at: Scope, inner: int, cache: KVCache) -> PlainBlock:
    width = s.d_model
    return PlainBlock(
        at.norm("self_attn_layer_norm", width),
        at.matrix(width, {f"self_attn.{x}_proj": width for x in "qkv"}),
        at.matrix(width, {"self_attn.out_proj": width}),
        at.norm("final_layer_norm", width),
        at.matrix(width, {"fc1": inner}),
        at.matrix(inner, {"fc2": width}),
        activation(s.activation_function),
        cache,
    )


def _layer(s: WhisperSettings, at: Scope) -> Layer:
    width, size = s.d_model, head_size(s.d_model, s.decoder_attention_heads)
    return Layer(
        _block(s, at, s.decoder_ffn_dim, KVCache(s.decoder_attention_heads, size, size)),
        at.norm("encoder_attn_layer_norm", width),
        at.matrix(width, {"encoder_attn.q_proj": width}),
        at.matrix(width, {f"encoder_attn.{x}_proj": width for x in "qkv"}),
        at.matrix(width, {"encoder_attn.out_proj": width}),
    )
