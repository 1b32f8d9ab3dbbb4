"""Calling a model once, on shapes, records the programs that every step replays."""

from dataclasses import dataclass
from typing import Protocol

from brim.ops.buffers import (
    Batch,
    Buffer,
    Choices,
    Draw,
    Extent,
    Limits,
    Routes,
    Scores,
    Span,
    TokenCache,
    ceil_div,
)
from brim.ops.encoder import Encoder, Tower, record_encoder
from brim.ops.listener import Listener
from brim.ops.opset import Sample, Score
from brim.ops.predictor import Predictor
from brim.ops.program import Ops, Program


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_length(self) -> int:
        """The longest context that the checkpoint was made for."""

    @property
    def tower(self) -> Tower | None:
        """The vision encoder, if it has one."""

    def body(self, ops: Ops, batch: Batch) -> Buffer:
        """Tokens to hidden states: [TOKENS, hidden]."""

    def head(self, ops: Ops, hidden: Buffer, rows: Buffer) -> Buffer:
        """Some rows of the hidden states to float32 logits, or a pooling model's vectors."""


@dataclass(frozen=True)
class Lane:
    """Layers that share a window, and blocks apart from the batch's. See `lanes`."""

    window: int
    slots: Buffer
    tables: Buffer  # as long as the batch's; the entries behind the window are not read


@dataclass(frozen=True)
class Tail:
    """The inputs of the ops that take only the wanted rows, which the head then numbers."""

    rows: Buffer  # [WANTED] their numbers among the step's
    spans: Buffer  # the batch's, each cut to its wanted rows
    packed_spans: Buffer  # the same, with those rows end to end
    copies: dict[Buffer, Buffer]  # for other inputs, their wanted rows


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
    encoder: Encoder | None = None
    listener: Listener | None = None
    vectors: Buffer | None = None  # [OUTPUTS] if the head gives these, and samples nothing
    kinds: Buffer | None = None  # [TOKENS] an input of the body: 1 in a pair's second text, else 0
    adapters: Routes | None = None  # [TOKENS, 1] inputs too: a LoRA slot or -1, and a weight of 1
    lanes: tuple[Lane, ...] = ()  # inputs too. The first is lane 1
    predictor: Predictor | None = None
    tail: Tail | None = None

    def first_seen(self, position: int) -> int:
        """The first position that the lanes' layers see from this one. They share one window."""
        return max(0, position + 1 - self.lanes[0].window) if self.lanes else position

    @property
    def programs(self) -> tuple[Program, ...]:
        seeing = self.encoder.programs if self.encoder else ()
        hearing = (self.listener.encode, self.listener.store) if self.listener else ()
        guessing = self.predictor.programs if self.predictor else ()
        return *seeing, *hearing, self.body, self.head, *guessing


def _integers(rows: Extent, width: int = 1) -> Buffer:
    return Buffer(rows, width, "int32")


def record(
    model: Model,
    limits: Limits,
    inputs: tuple[Buffer, ...] = (),
    sampling: bool = True,
    recurrent: bool = False,
) -> Recording:
    """`inputs` are any that the body reads besides its batch."""
    tower = model.tower if limits.max_media_tokens else None
    batch = Batch(
        tokens=_integers(Extent.TOKENS),
        positions=_integers(Extent.TOKENS, tower.position_axes if tower else 1),
        slots=_integers(Extent.TOKENS),
        spans=_integers(Extent.SEQUENCES, len(Span._fields)),
        tables=_integers(Extent.BLOCKS),
        latest=_integers(Extent.SEATS),
        history=TokenCache(),
        media=Buffer(Extent.MEDIA, tower.out_width) if tower else None,
        deep_media=tuple(Buffer(Extent.MEDIA, tower.out_width) for _ in tower.taps)
        if tower
        else (),
        states=_integers(Extent.SEQUENCES, 2) if recurrent else None,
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
    ops, sampled = Ops(), _integers(Extent.OUTPUTS)
    hidden = model.body(ops, batch)
    indices = batch.tokens, batch.positions, batch.slots, batch.spans, batch.tables
    optional = batch.states, tower.ahead if tower else None
    body = ops.program(*indices, *inputs, *filter(None, optional))
    out = model.head(ops, hidden, choices.rows)
    if not sampling:
        head = ops.program(choices.rows, results=(out,))
        return Recording(limits, body, head, batch, choices, sampled, scores, vectors=out)
    ops.recorded += Sample(out, batch, choices, sampled), Score(out, choices, sampled, scores)
    head = ops.program(*vars(choices).values(), results=(sampled, *vars(scores).values()))
    encoder = record_encoder(tower, batch) if tower else None
    return Recording(limits, body, head, batch, choices, sampled, scores, encoder)
