"""Each op as a few kernel calls on views of the arena."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from brim.ops import opset
from brim.ops.buffers import Buffer, Choices
from brim.ops.cpu import arguments, calls
from brim.ops.cpu.formats import UNBOUNDED
from brim.ops.cpu.layout import CpuLayout, head_width
from brim.ops.cpu.memory import Memory
from brim.ops.cpu.products import CURVES, Product, Products, first_weights, routes_of
from brim.ops.parameters import Matrix, Stack
from brim.ops.recorder import Recording


@dataclass(frozen=True)
class _Lowering:
    memory: Memory
    layout: CpuLayout
    block_size: int
    following: dict[Product, Matrix | Stack]

    def __call__(self, op: opset.Op) -> Iterator[calls.Call]:
        match op:
            case opset.Embed():
                yield self._embed(op)
            case opset.AddRows():
                yield self._add_rows(op)
            case opset.Linear() | opset.PerHead() | opset.Experts():
                yield from Products(self.memory, op, self.following[op]).lower()
            case opset.Blend():
                yield self._blend(op)
            case opset.Convolve() | opset.Delta():
                yield self._recurrence(op)
            case opset.Route():
                yield self._route(op)
            case opset.Angles():
                yield self._angles(op)
            case opset.Gather():
                yield self._gather(op)
            case opset.Scatter():
                yield self._scatter(op)
            case opset.Attention():
                yield from self._attention(op)
            case opset.Sample():
                yield self._sample(op)
            case opset.Score():
                logits, out = self._logits(op.logits, op.choices, op.tokens), op.out
                tokens, logprobs = self.memory.rows(out.tokens), self.memory.rows(out.logprobs)
                yield calls.Score(logits, *tokens, *logprobs, self.memory.view(out.ranks))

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
            *self.memory.rows(op.out),
        )

    def _add_rows(self, op: opset.AddRows) -> calls.AddRows:
        memory = self.memory
        ids, table = memory.view(op.ids)[:, op.column :], memory.strips(op.table)
        count = memory.counts[op.out.rows]
        return calls.AddRows(count, ids, op.ids.width, table, op.out.width, *memory.rows(op.out))

    def _blend(self, op: opset.Blend) -> calls.Blend:
        memory, (least, most) = self.memory, op.bounds or (None, None)
        return calls.Blend(
            memory.counts[op.out.rows],
            *memory.rows(op.x),
            op.x.width,
            memory.norm(op.norm),
            op.norm.gain.size if op.norm else op.x.width,
            *memory.rows(op.gate),
            op.gate.width if op.gate else 0,
            CURVES[op.activation],
            memory.optional(op.base, "float32"),
            memory.optional(op.centre, "float32"),
            memory.optional(op.gain, "float32"),
            float(op.scale),
            memory.optional(least, "float32"),
            memory.optional(most, "float32"),
            memory.view(op, "room"),
            *memory.rows(op.out),
        )

    def _recurrence(self, op: opset.Convolve | opset.Delta) -> calls.Call:
        view, rows, batch = self.memory.view, self.memory.rows, op.batch
        assert batch.states
        count = self.memory.counts[batch.spans.rows]
        states = arguments.States(count, view(batch.spans), view(batch.states), *rows(op.state))
        room, out = view(op, "room"), rows(op.out)
        if isinstance(op, opset.Convolve):
            x, taps = rows(op.x), op.kernel.size // op.x.width
            return calls.Convolve(states, *x, op.x.width, view(op.kernel), taps, room, *out)
        qkv, gates = rows(op.qkv), rows(op.gates)
        sizes = op.key_heads, op.key_dim, op.rate.size, op.out.width // op.rate.size
        return calls.Delta(states, *qkv, *gates, *sizes, view(op.rate), view(op.bias), room, *out)

    def _route(self, op: opset.Route) -> calls.Route:
        memory, routing = self.memory, op.routing
        return calls.Route(
            memory.counts[op.logits.rows],
            *memory.rows(op.logits),
            op.logits.width,
            routing.score == "sigmoid",
            memory.optional(routing.bias, "float32"),
            routing.groups,
            routing.chosen_groups,
            routing.group_top,
            routing.normalise,
            float(routing.scale),
            memory.optional(routing.gains, "float32"),
            memory.view(op, "room"),
            routes_of(memory, op.out),
        )

    def _angles(self, op: opset.Angles) -> calls.Angles:
        return calls.Angles(
            self.memory.counts[op.out.rows],
            *self.memory.rows(op.positions),
            self.memory.optional(op.axes, "float32"),
            self.memory.view(op.frequencies),
            op.out.width // 2,
            float(op.scale),
            *self.memory.rows(op.out),
        )

    def _gather(self, op: opset.Gather) -> calls.Move:
        memory = self.memory
        return calls.Move(
            memory.counts[op.out.rows],
            *memory.rows(op.source),
            op.source.width,
            memory.norm(op.norm),
            memory.optional(op.rows, "int32"),
            op.rows.width if op.rows else 1,
            memory.optional(None, "int32"),
            *memory.rows(op.out),
        )

    def _scatter(self, op: opset.Scatter) -> calls.Move:
        memory = self.memory
        return calls.Move(
            memory.counts[op.x.rows],
            *memory.rows(op.x),
            min(op.x.width, op.out.width),
            memory.norm(None),
            memory.optional(None, "int32"),
            1,
            memory.view(op.rows),
            *memory.rows(op.out),
        )

    def _attention(self, op: opset.Attention) -> Iterator[calls.Call]:
        memory, cache, format = self.memory, op.cache, self.layout.cache_format(op.cache).name
        view, counts = memory.view, memory.counts
        keys, keys_pitch = memory.rows(op.latents or op.qkv)
        heads = arguments.Heads(
            *memory.rows(op.qkv),
            keys if op.latents else keys[:, op.heads * cache.key_dim :],
            keys_pitch,
            op.heads,
            cache.heads,
            cache.key_dim,
            cache.value_dim,
            *memory.rows(op.angles),
            op.angles.width // 2 if op.angles else 0,
            *memory.rows(op, "head"),
        )
        cells = view(cache, "pages")
        pages = arguments.Pages(
            cells=arguments.Packed(cells, format),
            block_cells=memory.arena.stride_bytes(cache) // 4,
            block_pages=cells.shape[1],
            page_cells=cells.shape[2],
            key_width=head_width(cache.key_dim),
            value_width=head_width(cache.value_dim),
        )
        if op.stores:
            norms = memory.norm(op.key_norm), memory.norm(op.value_norm)
            yield calls.Remember(counts[op.qkv.rows], view(op.batch.slots), heads, *norms, pages)
        attend = calls.Attend(
            False,
            counts[op.batch.spans.rows],
            view(op.batch.spans),
            view(op.batch.tables),
            heads,
            memory.norm(op.query_norm),
            pages,
            float(op.scale),
            memory.optional(op.sinks, "float32"),
            op.causal,
            memory.optional(op.ahead, "int32"),
            cache.window or UNBOUNDED,
            view(op, "queries"),
            view(op, "results"),
            arguments.Packed(view(op, "values"), format),
            *memory.rows(op, "lists"),
            view(op, "kept"),
            len(view(op, "kept")),
            *memory.rows(op.out),
        )
        yield from (attend, attend._replace(merging=True))

    def _logits(self, logits: Buffer, choices: Choices, tokens: Buffer) -> arguments.Logits:
        count, view = self.memory.counts[logits.rows], self.memory.view
        return arguments.Logits(
            count, *self.memory.rows(logits), logits.width, view(choices.draws), view(tokens)
        )

    def _sample(self, op: opset.Sample) -> calls.Sample:
        view = self.memory.view
        return calls.Sample(
            self._logits(op.logits, op.choices, op.out),
            *self.memory.rows(op.choices.masks),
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
    """A collective has no calls: it comes between two tables."""
    ops = [op for program in recording.programs for op in program.ops]
    products = [op for op in ops if isinstance(op, Product)]
    following = {op: first_weights(after) for op, after in pairwise([*products, *products[:1]])}
    lowering = _Lowering(memory, layout, recording.limits.block_size, following)
    return {op: list(lowering(op)) for op in ops}
