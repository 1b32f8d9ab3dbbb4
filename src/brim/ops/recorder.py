"""Calling a model once, on shapes, records the programs that every step replays."""

from dataclasses import dataclass
from typing import Protocol

from brim.ops.buffers import (
    Batch,
    Buffer,
    Choices,
    Draw,
    Extent,
    KVCache,
    Limits,
    Scores,
    Span,
    TokenCache,
    ceil_div,
)
from brim.ops.opset import Angles, Attention, Embed, Linear, Op, Sample, Score
from brim.ops.parameters import Constant, Matrix, Norm


@dataclass(frozen=True, eq=False)
class Program:
    """Ops that run with no Python between them. The host writes `inputs` and reads `results`."""

    ops: tuple[Op, ...]
    inputs: tuple[Buffer, ...]
    results: tuple[Buffer, ...] = ()


class Ops:
    """What a model calls. Each method notes one op of `opset` and returns its output."""

    def __init__(self) -> None:
        self.recorded: list[Op] = []

    def embed(
        self, batch: Batch, table: Matrix, scale: float = 1.0, supplied: Buffer | None = None
    ) -> Buffer:
        out = Buffer(batch.tokens.rows, table.inputs)
        self.recorded.append(Embed(batch, table, scale, supplied, out))
        return out

    def linear(
        self,
        x: Buffer,
        weight: Matrix,
        *,
        rows: Buffer | None = None,
        norm: Norm | None = None,
        scale: float = 1.0,
        residual: Buffer | None = None,
        precise: bool = False,
    ) -> Buffer:
        """`residual` is updated in place and returned. A `precise` result is float32."""
        width = weight.outputs // 2 if weight.gated else weight.outputs
        out = residual or Buffer((rows or x).rows, width, "float32" if precise else "activation")
        assert (x.width, out.width) == (weight.inputs, width)
        self.recorded.append(Linear(x, rows, norm, weight, scale, residual is not None, out))
        return out

    def angles(self, positions: Buffer, frequencies: Constant, scale: float = 1.0) -> Buffer:
        out = Buffer(positions.rows, 2 * len(frequencies.values), "float32")
        self.recorded.append(Angles(positions, frequencies, scale, out))
        return out

    def attention(
        self,
        qkv: Buffer,
        batch: Batch,
        cache: KVCache,
        *,
        heads: int,
        scale: float,
        angles: Buffer | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        causal: bool = True,
        soft_cap: float | None = None,
    ) -> Buffer:
        assert qkv.width == (heads + cache.heads) * cache.key_dim + cache.heads * cache.value_dim
        out = Buffer(qkv.rows, heads * cache.value_dim)
        self.recorded.append(
            Attention(
                qkv, batch, cache, heads, scale, angles, query_norm, key_norm, causal, soft_cap, out
            )
        )
        return out


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_length(self) -> int:
        """The longest context that the checkpoint was made for."""

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        """Tokens to hidden states: [TOKENS, hidden]."""

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        """Some rows of the hidden states to float32 logits: [OUTPUTS, vocab_size]."""


@dataclass(frozen=True)
class Recording:
    """A step runs `body` once, then `head` for each tile of the rows that need logits."""

    limits: Limits
    body: Program
    head: Program
    batch: Batch
    choices: Choices
    sampled: Buffer
    scores: Scores

    @property
    def programs(self) -> tuple[Program, ...]:
        return self.body, self.head


def _integers(rows: Extent, width: int = 1) -> Buffer:
    return Buffer(rows, width, "int32")


def record(model: Model, limits: Limits) -> Recording:
    batch = Batch(
        tokens=_integers(Extent.TOKENS),
        positions=_integers(Extent.TOKENS),
        slots=_integers(Extent.TOKENS),
        spans=_integers(Extent.SEQUENCES, len(Span._fields)),
        tables=_integers(Extent.BLOCKS),
        latest=_integers(Extent.SEATS),
        history=TokenCache(),
    )
    choices = Choices(
        rows=_integers(Extent.OUTPUTS),
        draws=Buffer(Extent.OUTPUTS, len(Draw._fields), "int64"),
        masks=_integers(Extent.MASKS, ceil_div(model.vocab_size, 32)),
        edit_tokens=_integers(Extent.EDITS),
        edit_values=Buffer(Extent.EDITS, 1, "float32"),
    )
    scores = Scores(
        tokens=_integers(Extent.OUTPUTS, 1 + limits.max_logprobs),
        logprobs=Buffer(Extent.OUTPUTS, 1 + limits.max_logprobs, "float32"),
        ranks=_integers(Extent.OUTPUTS),
    )
    body, head, sampled = Ops(), Ops(), _integers(Extent.OUTPUTS)
    logits = model.head(head, model.body(body, batch), choices.rows)
    choosing = Sample(logits, batch, choices, sampled), Score(logits, choices, sampled, scores)
    indices = batch.tokens, batch.positions, batch.slots, batch.spans, batch.tables
    return Recording(
        limits,
        Program(tuple(body.recorded), indices),
        Program(
            (*head.recorded, *choosing),
            tuple(vars(choices).values()),
            (sampled, *vars(scores).values()),
        ),
        batch,
        choices,
        sampled,
        scores,
    )
