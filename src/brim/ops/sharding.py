"""Turns a whole model's recording into one rank's. Models know nothing of ranks.

A layer is a few blocks that each read the residual and add to it. The last product of a block is
cut by its inputs, and whatever made those inputs is narrowed to match, back to the first product.
Each shard then holds a part of the residual, and the parts are summed before it is next read.

The kinds of `Collective`, which brim.cluster.collectives carries out:

    sum (x)                 over the shards, in place
    join (piece, whole)     the shards' columns, side by side as `deal_columns` deals them
    pool (pooled..., own...)    every replica's rows, in equal runs; an idle replica has no `own`
    unpool (pooled, own)    own = the sum over the replicas of this one's run; `unpool_add` adds it
    send (x), receive (x)   from one stage to the next
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias, TypeVar

from brim.errors import SetupError
from brim.ops.buffers import Buffer, Extent, KVCache, Routes
from brim.ops.encoder import Encoder, Layer
from brim.ops.opset import (
    Attention,
    Blend,
    Collective,
    Embed,
    Experts,
    Linear,
    Op,
    PerHead,
    operands,
)
from brim.ops.parameters import Made, Matrix, Stack
from brim.ops.program import Program
from brim.ops.ranks import Ranks, deal, deal_columns
from brim.ops.recorder import Recording
from brim.ops.stages import stage_of

_Node = TypeVar("_Node", Encoder, Layer)
# For each cache and recurrent state: its number among the whole model's, and its first head there.
Origins: TypeAlias = Mapping[KVCache | Buffer, tuple[int, int]]


@dataclass(frozen=True, kw_only=True)
class Shard(Recording):
    """It has all the programs of the whole, with the same inputs, though some may have no ops."""

    origins: Origins
    pooled: Buffer | None  # an input that only sets the extent, if replicas pool their tokens
    idle: Program  # what a replica with no tokens does for the others

    @property
    def programs(self) -> tuple[Program, ...]:
        return self.idle, *super().programs


def origins(recording: Recording) -> Origins:
    if isinstance(recording, Shard):
        return recording.origins
    kept = dict.fromkeys(
        x
        for program in recording.programs
        for op in program.ops
        for x in operands(op)
        if (isinstance(x, KVCache) and not x.transient)
        or (isinstance(x, Buffer) and x.rows is Extent.STATES)
    )
    return {x: (number, 0) for number, x in enumerate(kept)}


def shard(whole: Recording, ranks: Ranks) -> Shard:
    body, head, encoder = whole.body, whole.head, whole.encoder
    if whole.listener or whole.kinds:
        raise SetupError(
            "BERT and Whisper models are not divided among ranks. Use --data-parallel-size alone."
        )
    pooled = None
    if ranks.pools and any(isinstance(op, Experts) for op in body.ops):
        pooled = Buffer(Extent.POOLED, 1, "int32")
        whole = replace(whole, limits=replace(whole.limits, pooled_ranks=ranks.replicas))
    extra = (pooled,) if pooled else ()

    cutter = _Cutter(ranks, origins(whole))
    body = replace(body, ops=cutter.body(stage_of(body, ranks)), inputs=body.inputs + extra)
    last = ranks.stage == ranks.stages - 1
    head = replace(head, ops=cutter.head(head.ops)) if last else Program((), head.inputs)
    if encoder and ranks.stage:
        encoder = _emptied(encoder)
    found = cutter.origins
    if predictor := whole.predictor:  # Replicas draft at different times, so they share nothing.
        own = _Cutter(replace(ranks, replicas=1, replica=0), found)
        layer = replace(predictor.layer, ops=own.body(predictor.layer.ops))
        guess = replace(predictor.head, ops=own.head(predictor.head.ops))
        predictor, found = replace(predictor, layer=layer, head=guess), own.origins
    return Shard(
        **vars(replace(whole, body=body, head=head, encoder=encoder, predictor=predictor)),
        origins=found,
        pooled=pooled,
        idle=Program(tuple(cutter.idle), extra),
    )


def _emptied(encoder: Encoder) -> Encoder:
    def without_ops(node: _Node) -> _Node:
        programs = (entry for entry in vars(node).items() if isinstance(entry[1], Program))
        return replace(node, **{name: replace(program, ops=()) for name, program in programs})

    return replace(without_ops(encoder), layers=tuple(map(without_ops, encoder.layers)))


class _Cutter:
    def __init__(self, ranks: Ranks, whole: Origins) -> None:
        self._ranks = ranks
        self._makers: dict[Buffer, Op] = {}
        self._narrowed: dict[Op, Op] = {}
        self._gatings: dict[Buffer, Blend] = {}
        self._caches: dict[KVCache, KVCache] = {}
        self.origins = dict(whole)
        self.idle: list[Op] = []

    def body(self, ops: Sequence[Op]) -> tuple[Op, ...]:
        cut: list[Op] = []
        partial: list[Buffer] = []  # those of which each shard has only a part of the sum
        whole = True
        for op in ops:
            divisible = self._is_divisible(op)
            whole &= not divisible
            adds_a_part = divisible and isinstance(op, Linear) and not op.weight.form.shuffled
            if not adds_a_part:
                for buffer in [buffer for buffer in partial if buffer in operands(op)]:
                    cut.append(Collective("sum", (buffer,)))
                    partial.remove(buffer)
            if isinstance(op, Embed) and not op.supplied and op.out.width > 1:
                cut += self._embed(op)
            elif divisible and isinstance(op, Linear) and op.weight.form.shuffled:
                # Its groups are scattered over its inputs, so only what makes those is divided.
                piece = self._narrow(op.x, [self._columns(op)[self._ranks.shard]])
                cut += Collective("join", (piece, op.x)), op
            elif divisible and isinstance(op, Linear | Experts):
                adds = op.accumulate and (op.out in partial or not self._ranks.shard)
                cut += self._linear(op, adds) if isinstance(op, Linear) else self._experts(op, adds)
                if self._ranks.shards > 1 and op.out not in partial:
                    partial.append(op.out)
            else:
                cut.append(op)
                self._note(op)
        if self._ranks.shards > 1 and whole:
            raise SetupError(
                "--tensor-parallel-size: this model's weights are quantized in too few groups to "
                "be divided. Use --pipeline-parallel-size."
            )
        cut += [Collective("sum", (buffer,)) for buffer in partial]
        return tuple(self._narrowed.get(op, op) for op in cut)

    def _note(self, op: Op) -> None:
        """Of an op that is whole so far: what it makes could be narrowed, if nothing mixes it."""
        if isinstance(op, Attention | PerHead) or (isinstance(op, Linear) and not op.accumulate):
            self._makers[op.out] = op
        elif isinstance(op, Blend) and not (op.norm or op.base or op.gain):
            self._gatings[op.out] = op
        elif isinstance(op, Blend):
            self._makers.pop(op.out, None)

    def head(self, ops: Sequence[Op]) -> tuple[Op, ...]:
        """Every shard gets all the logits and samples alike, so that none waits to be told."""
        op, *rest = ops
        if self._ranks.shards == 1 or not isinstance(op, Linear) or not op.weight.parts[0].unit:
            return tuple(ops)
        rows = self._mine(deal_columns(op.out.width, self._ranks.shards), "tokens")
        piece = replace(op.out, width=len(rows))
        own = replace(op, weight=op.weight.with_outputs([rows]), out=piece)
        return own, Collective("join", (piece, op.out)), *rest

    def _mine(self, runs: list[range], what: str) -> range:
        if not runs[-1]:
            raise SetupError(
                f"--tensor-parallel-size {len(runs)}: the model's {runs[-1].stop} {what} do not "
                "go round."
            )
        return runs[self._ranks.shard]

    def _embed(self, op: Embed) -> list[Op]:
        if self._ranks.shards == 1:
            return [op]
        columns = self._mine(deal_columns(op.out.width, self._ranks.shards), "hidden values")
        piece = replace(op.out, width=len(columns))
        own = replace(op, table=op.table.with_inputs(columns, bias=False), out=piece)
        return [own, Collective("join", (piece, op.out))]

    def _is_divisible(self, op: Op) -> bool:
        """A block that is not stays whole on every shard."""
        several = self._ranks.shards > 1
        if isinstance(op, Experts):
            return self._ranks.whole_experts or (several and not op.down.matrices[0].form.shuffled)
        if not (several and isinstance(op, Linear) and self._can_narrow(op.x)):
            return False
        runs = self._columns(op)
        if op.weight.form.shuffled:
            return all(runs) and runs == deal_columns(op.x.width, len(runs))
        aligned = all(run and run.start % op.weight.input_unit == 0 for run in runs)
        return aligned and not (op.norm or op.activation)

    def _can_narrow(self, buffer: Buffer) -> bool:
        gate = self._gatings[buffer].gate if buffer in self._gatings else None
        if gate and gate.width > 1 and not self._can_narrow(gate):
            return False
        match self._makers.get(buffer):
            case Linear(weight=weight):
                return all(part.unit for part in weight.parts)
            case Attention(qkv=x) | PerHead(x=x):
                return self._can_narrow(x)
        return False

    def _linear(self, op: Linear, adds: bool) -> list[Op]:
        columns = self._columns(op)[self._ranks.shard]
        weight = op.weight.with_inputs(columns, bias=not self._ranks.shard)
        return [replace(op, x=self._narrow(op.x, [columns]), weight=weight, accumulate=adds)]

    def _columns(self, op: Linear) -> list[range]:
        """Each shard's run of a product's inputs."""
        maker = self._makers[op.x]
        if isinstance(maker, Linear):
            return self._inner(op.weight)
        return [_scaled(heads, op.x.width // _heads(maker)) for heads in self._queries(maker)]

    def _inner(self, down: Matrix) -> list[range]:
        if down.form.shuffled:
            return deal_columns(down.inputs, self._ranks.shards)
        unit = down.form.group if down.form.group % 64 == 0 < down.form.group else 64
        return deal_columns(down.inputs, self._ranks.shards, unit, down.input_unit)

    def _queries(self, op: Op) -> list[range]:
        """Whole groups of heads or, if there are too few to go round, parts of one group."""
        while isinstance(op, PerHead):
            op = self._makers[op.x]
        assert isinstance(op, Attention)
        shards, groups = self._ranks.shards, op.cache.heads
        size = op.heads // groups
        if groups >= shards:
            return [_scaled(run, size) for run in deal(groups, shards)]
        if shards % groups or op.heads < shards:
            rule = f"at most {op.heads}" if op.heads < shards else f"a multiple, or under {groups}"
            raise SetupError(
                f"--tensor-parallel-size {shards}: the model has {op.heads} attention heads, and "
                f"{groups} in its cache, so it must be {rule}."
            )
        runs = deal(size, shards // groups)
        return [_scaled(run, 1, group * size) for group in range(groups) for run in runs]

    def _narrow(self, buffer: Buffer, runs: list[range]) -> Buffer:
        """Have whatever makes a buffer make only some runs of its columns."""
        op, out = self._makers[buffer], replace(buffer, width=sum(map(len, runs)))
        if blend := self._gatings.get(buffer):
            gate = blend.gate
            gate = self._narrow(gate, runs) if gate and gate.width > 1 else gate
            self._narrowed[blend] = replace(blend, x=out, gate=gate, out=out)
        if isinstance(op, Linear):
            self._narrowed[op] = replace(op, weight=_rows(op.weight, runs), out=out)
            return out
        width = buffer.width // _heads(op)
        heads = range(runs[0].start // width, runs[0].stop // width)
        if isinstance(op, PerHead):
            x = self._narrow(op.x, [_scaled(heads, op.x.width // _heads(op))])
            weights = Stack(op.weights.matrices[heads.start : heads.stop])
            self._narrowed[op] = replace(op, x=x, weights=weights, out=out)
            return out
        assert isinstance(op, Attention)
        cache, size = op.cache, op.heads // op.cache.heads
        groups = range(heads.start // size, heads[-1] // size + 1)
        keys_at = op.heads * cache.key_dim
        runs = [
            _scaled(heads, cache.key_dim),
            _scaled(groups, cache.key_dim, keys_at),
            _scaled(groups, cache.value_dim, keys_at + cache.heads * cache.key_dim),
        ]
        qkv = self._narrow(op.qkv, runs if op.stores and not cache.latent else runs[:1])
        cache = self._caches.setdefault(cache, replace(cache, heads=len(groups)))
        self.origins[cache] = self.origins[op.cache][0], groups.start
        sinks = op.sinks and replace(op.sinks, size=len(heads), first=heads.start, whole=op.heads)
        self._narrowed[op] = replace(
            op, qkv=qkv, cache=cache, heads=len(heads), sinks=sinks, out=out
        )
        return out

    def _experts(self, op: Experts, adds: bool) -> list[Op]:
        ranks, ups, downs = self._ranks, op.up.matrices, op.down.matrices
        if not ranks.whole_experts:
            inner = self._mine(self._inner(downs[0]), "inner values of an expert")
            every = range(len(ups))
            up = Stack(Made(every, lambda at: _rows(ups[at], [inner])))
            down = Stack(Made(every, lambda at: downs[at].with_inputs(inner, not ranks.shard)))
            return [replace(op, up=up, down=down, accumulate=adds)]
        holders = ranks.replicas * ranks.shards
        if len(ups) < holders:
            raise SetupError(
                f"--enable-expert-parallel: {len(ups)} experts do not go round {holders} ranks."
            )
        run = deal(len(ups), holders)[ranks.replica * ranks.shards + ranks.shard]
        up, down = Stack(ups[run.start : run.stop]), Stack(downs[run.start : run.stop])
        op = replace(op, up=up, down=down, first=run.start, accumulate=adds)
        if not ranks.pools:
            return [op]
        self.idle += _pooled(op, idle=True)
        return list(_pooled(op, idle=False))


def _pooled(op: Experts, idle: bool) -> Iterator[Op]:
    own = op.x, op.routes.experts, op.routes.weights
    x, experts, weights = (replace(buffer, rows=Extent.POOLED) for buffer in own)
    yield Collective("pool", (x, experts, weights, *(() if idle else own)))
    yield replace(op, x=x, routes=Routes(experts, weights), accumulate=False, out=x)
    yield Collective("unpool_add" if op.accumulate else "unpool", (x,) if idle else (x, op.out))


def _heads(op: Op) -> int:
    assert isinstance(op, Attention | PerHead)
    return op.heads if isinstance(op, Attention) else len(op.weights.matrices)


def _scaled(run: range, width: int, start: int = 0) -> range:
    return range(start + run.start * width, start + run.stop * width)


def _rows(matrix: Matrix, runs: list[range]) -> Matrix:
    """`runs` are of the result's columns: one in each part, or the same in both of a gate's."""
    if matrix.gated:
        return matrix.with_outputs(runs * 2)
    starts = accumulate((part.outputs for part in matrix.parts[:-1]), initial=0)
    rows = [range(run.start - at, run.stop - at) for run, at in zip(runs, starts, strict=True)]
    return matrix.with_outputs(rows)
