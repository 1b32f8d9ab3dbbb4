"""Runs a recording on a GPU: binds each op to its kernels, and replays small steps as graphs."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from brim.ops import opset
from brim.ops.arena import Arena
from brim.ops.backend import Arrays, Communicate, Progress
from brim.ops.buffers import Extent, Span
from brim.ops.cuda import loading
from brim.ops.cuda.attention import bind_attention
from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.blend import bind_blend
from brim.ops.cuda.device import Device, Gpu
from brim.ops.cuda.embedding import bind_add_rows, bind_angles, bind_embed
from brim.ops.cuda.linear import bind_linear
from brim.ops.cuda.recurrent import bind_convolve, bind_delta
from brim.ops.cuda.routing import bind_route
from brim.ops.cuda.rows import bind_gather, bind_scatter
from brim.ops.cuda.sampling import bind_sample
from brim.ops.cuda.scoring import bind_score
from brim.ops.cuda.stacks import bind_experts, bind_per_head
from brim.ops.cuda.staging import Stage
from brim.ops.opset import Attention, Collective, Embed, Op
from brim.ops.parameters import Parameter, Source, Stack
from brim.ops.program import Program
from brim.ops.recorder import Recording

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MOST_MIXED = 128  # tokens in a graph of a step that checks drafts, or has a short prompt
_PER_TOKEN = Extent.TOKENS, Extent.WANTED  # a graph pads both to its tokens
_STAGES = 4  # two steps, with two tiles of logits each. A fifth run with the same inputs waits
BINDERS: dict[type, Callable[[Any, Binder], Step]] = {
    opset.Embed: bind_embed,
    opset.AddRows: bind_add_rows,
    opset.Linear: bind_linear,
    opset.Blend: bind_blend,
    opset.PerHead: bind_per_head,
    opset.Route: bind_route,
    opset.Experts: bind_experts,
    opset.Angles: bind_angles,
    opset.Gather: bind_gather,
    opset.Scatter: bind_scatter,
    opset.Attention: bind_attention,
    opset.Convolve: bind_convolve,
    opset.Delta: bind_delta,
    opset.Sample: bind_sample,
    opset.Score: bind_score,
}


class Size(NamedTuple):
    """Of a step."""

    tokens: int
    sequences: int

    @property
    def rows(self) -> dict[Extent, int]:
        return dict.fromkeys(_PER_TOKEN, self.tokens) | {Extent.SEQUENCES: self.sequences}

    def holds(self, step: "Size") -> bool:
        """Only a step with more tokens than sequences launches attention's wide tiles."""
        alike = (self.tokens == self.sequences) == (step.tokens == step.sequences)
        return alike and 0 < step.sequences <= self.sequences and step.tokens <= self.tokens


def _extent(op: Op) -> Extent:
    """That of the rows which it works through."""
    match op:
        case Collective():
            return op.buffers[0].rows
        case opset.Scatter():
            return op.x.rows
        case opset.Convolve() | opset.Delta():
            return op.batch.spans.rows
        case opset.Route() | opset.Score():
            return op.logits.rows
    return op.out.rows


def _fits_a_graph(op: Op) -> bool:
    """Whether a step's size settles its launches, and rows of padding do no harm."""
    if isinstance(op, Attention | opset.Convolve | opset.Delta):
        return op.batch.spans.rows is Extent.SEQUENCES
    return _extent(op) in _PER_TOKEN and not isinstance(op, Collective | opset.Scatter)


def _graph_sizes(largest: Size) -> list[Size]:
    """Those with one token for each sequence, then those with more."""
    decoding = {min(size, largest.sequences) for size in GRAPH_SIZES}
    mixed = {min(size, largest.tokens, _MOST_MIXED) for size in GRAPH_SIZES} - {1}
    return [Size(size, size) for size in sorted(decoding)] + [
        Size(size, min(size - 1, largest.sequences)) for size in sorted(mixed)
    ]


def _launch(steps: Iterable[Step], work: Work) -> None:
    for step in steps:
        step(work)


class CudaBackend:
    steps_in_flight = 2

    def __init__(
        self,
        recording: Recording,
        arena: Arena,
        blocks: int,
        enforce_eager: bool,
        device: Device | None = None,
        communicate: Communicate | None = None,
    ) -> None:
        self._recording, self._enforce_eager = recording, enforce_eager
        self._device = device = device or Gpu()
        with device.active():
            self.cache = memory = device.allocate(arena.size_bytes(blocks))
        self._binder = binder = Binder(memory, arena, recording.limits, device.capability)
        self._loader = loading.Loader(device)
        self._steps = {p: [self._bind(op, communicate) for op in p.ops] for p in recording.programs}
        self._stages = {  # an encoder's many programs share theirs
            buffers: itertools.cycle([Stage(*buffers, binder, device) for _ in range(_STAGES)])
            for buffers in {(program.inputs, program.results) for program in recording.programs}
        }
        self._slots = {
            op.batch.slots for op in recording.body.ops if isinstance(op, Embed | Attention)
        }
        self._spans = {op.batch.spans for op in recording.body.ops if isinstance(op, Attention)}
        self._rows = dict.fromkeys(Extent, 0) | {Extent.SEATS: recording.limits.max_num_seqs}
        self._graphs: dict[Size, list[Step]] = {}  # the body's steps, smallest first

    def _bind(self, op: Op, communicate: Communicate | None) -> Step:
        if isinstance(op, Collective):
            assert communicate
            whole = [(self._binder[buffer], buffer.rows) for buffer in op.buffers]
            return lambda work: communicate(op, [x[: work.rows[extent]] for x, extent in whole])
        step, extent = BINDERS[type(op)](op, self._binder), _extent(op)
        return lambda work: step(work) if work.rows[extent] else None

    def load(self, source: Source, progress: Progress) -> None:
        binder, done_bytes = self._binder, 0
        sizes = {
            owner: sum(tensor.nbytes for tensor in binder.tensors(owner).values())
            for owner in binder.arena.places
            if isinstance(owner, Parameter)
        }
        total_bytes = sum(sizes.values())
        with self._device.active():
            compiled = self._device.compile(binder.kernels)
            for parameter, size_bytes in sizes.items():
                self._loader.send(loading.pieces(parameter, binder, source))
                done_bytes += size_bytes
                progress(done_bytes, total_bytes)
            binder.launches.update(compiled())
            self._warm_up()

    def reload(self, stack: Stack, index: int, source: Source) -> None:
        with self._device.active():
            self._loader.send(loading.matrix_pieces(stack, index, self._binder, source))

    def _warm_up(self) -> None:
        """Run the largest step, so that cuBLAS takes its memory now, and capture the graphs.

        What does not fit a graph is not run here, so no rank waits for another.
        """
        body, limits = self._recording.body, self._recording.limits
        largest = Size(limits.rows(Extent.TOKENS), limits.rows(Extent.SEQUENCES))
        paired = zip(map(_fits_a_graph, body.ops), self._steps[body], strict=True)
        runs = [
            (fits, [step for _, step in run])
            for fits, run in itertools.groupby(paired, key=lambda pair: pair[0])
        ]
        stage = next(self._stages[body.inputs, body.results])
        stage.send(self._padded({}, largest))
        for steps in (steps for fits, steps in runs if fits):
            _launch(steps, Work(self._rows | dict.fromkeys(_PER_TOKEN, largest.tokens), {}))
        for size in () if self._enforce_eager else _graph_sizes(largest):
            work = Work(self._rows | size.rows, {})
            self._graphs[size] = [
                self._capture(steps, work) if fits else partial(_launch, steps)
                for fits, steps in runs
            ]
        stage.fetch(self._rows)()

    def _capture(self, steps: list[Step], work: Work) -> Step:
        replay = self._device.capture(partial(_launch, steps, work))
        return lambda _: replay()

    def _padded(self, inputs: Arrays, size: Size) -> Arrays:
        """A step's inputs, filled up with tokens that are not stored and spans that are empty."""
        padded, sizes = dict(inputs), size.rows
        for buffer in self._recording.body.inputs:
            if buffer.rows in sizes:
                kind = "float32" if buffer.kind == "activation" else buffer.kind
                shape, filler = (sizes[buffer.rows], buffer.width), -(buffer in self._slots)
                padded[buffer] = whole = np.full(shape, filler, kind)
                if buffer in self._spans:  # they stay in the order of their rows
                    whole[:] = Span(size.tokens, 0, 0, 0)
                if buffer in inputs:
                    whole[: len(inputs[buffer])] = inputs[buffer].reshape(-1, buffer.width)
        return padded

    def _graph_size(self, program: Program) -> Size | None:
        if program is not self._recording.body:
            return None
        step = Size(self._rows[Extent.TOKENS], self._rows[Extent.SEQUENCES])
        return next((size for size in self._graphs if size.holds(step)), None)

    def run(self, program: Program, inputs: Arrays) -> Callable[[], Arrays]:
        self._rows |= {buffer.rows: 0 for buffer in program.inputs}
        for buffer, values in inputs.items():
            self._rows[buffer.rows] = max(self._rows[buffer.rows], len(values))
        stage, size = next(self._stages[program.inputs, program.results]), self._graph_size(program)
        with self._device.active():
            stage.send(self._padded(inputs, size) if size else inputs)
            _launch(self._graphs[size] if size else self._steps[program], Work(self._rows, inputs))
            return stage.fetch(self._rows)

    def rest(self) -> None:
        """Nothing spins here."""
