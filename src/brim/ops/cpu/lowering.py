"""Each op as one or two kernel calls on views of the arena."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from brim.ops import opset
from brim.ops.buffers import Buffer, Choices
from brim.ops.cpu import calls
from brim.ops.cpu.formats import UNBOUNDED, packing_of
from brim.ops.cpu.layout import CpuLayout, head_width
from brim.ops.cpu.memory import Memory
from brim.ops.parameters import Array, Matrix, Norm
from brim.ops.recorder import Recording


@dataclass(frozen=True)
class _Lowering:
    memory: Memory
    layout: CpuLayout
    block_size: int
    following: dict[opset.Op, Matrix]

    def __call__(self, op: opset.Op) -> Iterator[calls.Call]:
        match op:
            case opset.Embed():
                yield self._embed(op)
            case opset.Linear():
                yield from self._linear(op)
            case opset.Angles():
                yield self._angles(op)
            case opset.Attention():
                yield from self._attention(op)
            case opset.Sample():
                yield self._sample(op)
            case opset.Score():
                logits, out = self._logits(op.logits, op.choices, op.tokens), op.out
                tokens, logprobs = self._rows(out.tokens), self._rows(out.logprobs)
                yield calls.Score(logits, *tokens, *logprobs, self.memory.view(out.ranks))

    def _rows(self, buffer: Buffer | None) -> tuple[Array, int]:
        view = self.memory.optional(buffer, "float32")
        return view, view.shape[1]

    def _norm(self, norm: Norm | None) -> tuple[Array, float]:
        gain, epsilon = (norm.gain, norm.epsilon) if norm else (None, 0)
        return self.memory.optional(gain, "float32"), float(epsilon)

    @property
    def _block_cells(self) -> int:
        return self.memory.arena.block_bytes // 4

    def _embed(self, op: opset.Embed) -> calls.Embed:
        view = self.memory.view
        return calls.Embed(
            self.memory.counts[op.out.rows],
            view(op.batch.tokens),
            view(op.batch.latest),
            view(op.batch.slots),
            view(op.batch.history, "tokens"),
            self.block_size,
            self._block_cells,
            self.memory.strips(op.table),
            op.table.outputs,
            op.table.inputs,
            float(op.scale),
            self.memory.optional(op.supplied, "float32"),
            *self._rows(op.out),
        )

    def _linear(self, op: opset.Linear) -> Iterator[calls.Call]:
        memory, packing = self.memory, packing_of(op.weight)
        count, format = memory.counts[op.out.rows], packing.format
        staged, scales = memory.view(op, "staged"), memory.view(op, "scales")
        bounds, room = format.inputs, memory.view(op, "room")
        yield calls.Stage(
            count,
            *self._rows(op.x),
            memory.optional(op.rows, "int32"),
            *self._norm(op.norm),
            memory.optional(op.weight, "int32", "order"),
            calls.Rounding(
                op.x.width, packing.depth, bounds.peak, bounds.norm, format.rotated, room
            ),
            staged.view(format.input_dtype),
            staged.shape[1],
            scales,
        )
        following = memory.view(self.following[op], "strips")
        yield calls.Multiply(
            count,
            staged,
            staged.shape[1],
            scales,
            memory.strips(op.weight),
            memory.optional(op.weight, "float32", "bias"),
            float(op.scale),
            op.weight.gated,
            op.accumulate,
            *self._rows(op.out),
            following,
            following.size,
        )

    def _angles(self, op: opset.Angles) -> calls.Angles:
        return calls.Angles(
            self.memory.counts[op.out.rows],
            self.memory.view(op.positions),
            self.memory.view(op.frequencies),
            op.out.width // 2,
            float(op.scale),
            *self._rows(op.out),
        )

    def _attention(self, op: opset.Attention) -> Iterator[calls.Call]:
        view, counts, cache = self.memory.view, self.memory.counts, op.cache
        room, cells, runs = view(op, "head"), view(cache, "pages"), view(op, "runs")
        heads = calls.Heads(
            *self._rows(op.qkv),
            op.heads,
            cache.heads,
            cache.key_dim,
            cache.value_dim,
            *self._rows(op.angles),
            op.angles.width // 2 if op.angles else 0,
            room,
            room.shape[1],
        )
        pages = calls.Pages(
            cells=calls.Packed(cells, self.layout.cache_format.name),
            block_cells=self._block_cells,
            block_pages=cells.shape[1],
            page_cells=cells.shape[2],
            key_width=head_width(cache.key_dim),
            value_width=head_width(cache.value_dim),
        )
        yield calls.Remember(
            counts[op.qkv.rows], view(op.batch.slots), heads, *self._norm(op.key_norm), pages
        )
        yield calls.Attend(
            counts[op.batch.spans.rows],
            view(op.batch.spans),
            view(op.batch.tables),
            heads,
            *self._norm(op.query_norm),
            pages,
            float(op.scale),
            float(op.soft_cap or 0),
            op.causal,
            cache.window or UNBOUNDED,
            view(op, "queries"),
            view(op, "results"),
            runs,
            runs.shape[1],
            *self._rows(op.out),
        )

    def _logits(self, logits: Buffer, choices: Choices, tokens: Buffer) -> calls.Logits:
        count, view = self.memory.counts[logits.rows], self.memory.view
        return calls.Logits(
            count, *self._rows(logits), logits.width, view(choices.draws), view(tokens)
        )

    def _sample(self, op: opset.Sample) -> calls.Sample:
        view = self.memory.view
        return calls.Sample(
            self._logits(op.logits, op.choices, op.out),
            *self._rows(op.choices.masks),
            view(op.choices.edit_tokens),
            view(op.choices.edit_values),
            view(op.batch.tables),
            view(op.batch.history, "tokens"),
            self.block_size,
            self._block_cells,
            view(op.batch.latest),
            view(op, "room"),
        )


def lower(
    recording: Recording, memory: Memory, layout: CpuLayout
) -> dict[opset.Op, list[calls.Call]]:
    ops = [op for program in recording.programs for op in program.ops]
    linears = [op for op in ops if isinstance(op, opset.Linear)]
    following: dict[opset.Op, Matrix] = {
        op: after.weight for op, after in pairwise([*linears, *linears[:1]])
    }
    lowering = _Lowering(memory, layout, recording.limits.block_size, following)
    return {op: list(lowering(op)) for op in ops}
