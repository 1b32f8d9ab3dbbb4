"""Runs a recording on a GPU: binds each op to its kernels, and replays decode steps as graphs."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from brim.ops.arena import Arena
from brim.ops.backend import Arrays, Progress
from brim.ops.buffers import Extent, Span
from brim.ops.cuda import loading
from brim.ops.cuda.attention import bind_attention
from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.device import Device, Gpu
from brim.ops.cuda.embedding import bind_angles, bind_embed
from brim.ops.cuda.linear import bind_linear
from brim.ops.cuda.sampling import bind_sample
from brim.ops.cuda.scoring import bind_score
from brim.ops.cuda.staging import Stage
from brim.ops.opset import Angles, Attention, Embed, Linear, Op, Sample, Score
from brim.ops.parameters import Parameter, Source
from brim.ops.program import Program
from brim.ops.recorder import Recording

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_STAGES = 4  # for each program: two steps, with two tiles of logits each. A fifth run waits


def bind(op: Op, binder: Binder) -> Step:
    match op:
        case Embed():
            return bind_embed(op, binder)
        case Angles():
            return bind_angles(op, binder)
        case Linear():
            return bind_linear(op, binder)
        case Attention():
            return bind_attention(op, binder)
        case Sample():
            return bind_sample(op, binder)
        case Score():
            return bind_score(op, binder)


class CudaBackend:
    steps_in_flight = 2

    def __init__(
        self,
        recording: Recording,
        arena: Arena,
        blocks: int,
        enforce_eager: bool,
        device: Device | None = None,
    ) -> None:
        self._recording, self._enforce_eager = recording, enforce_eager
        self._device = device = device or Gpu()
        with device.active():
            memory = device.allocate(arena.size_bytes(blocks))
        self._binder = binder = Binder(memory, arena, recording.limits, device.capability)
        self._parameters = [owner for owner in arena.places if isinstance(owner, Parameter)]
        self._steps = {p: [bind(op, binder) for op in p.ops] for p in recording.programs}
        self._stages = {
            program: itertools.cycle([Stage(program, binder, device) for _ in range(_STAGES)])
            for program in recording.programs
        }
        self._rows = dict.fromkeys(Extent, 0) | {Extent.SEATS: recording.limits.max_num_seqs}
        self._graphs: dict[int, Callable[[], None]] = {}  # by size, smallest first

    def load(self, source: Source, progress: Progress) -> None:
        with self._device.active():
            compiled = self._device.compile(self._binder.kernels)
            loading.load(self._parameters, source, self._binder, self._device, progress)
            self._binder.launches.update(compiled())
            self._warm_up()

    def _warm_up(self) -> None:
        """Run the largest step, so that cuBLAS takes its memory now, and capture the graphs."""
        body, batch, limits = self._recording.body, self._recording.batch, self._recording.limits
        if batch.spans not in body.inputs:
            return
        tokens, sequences = limits.rows(Extent.TOKENS), limits.rows(Extent.SEQUENCES)
        idle = self._padded({}, tokens)
        self.run(body, {**idle, batch.spans: np.array([Span(0, tokens, 0, 0)], np.int32)})()
        if self._enforce_eager:
            return
        stage = next(self._stages[body])
        stage.send(self._padded({}, sequences))
        for size in sorted({min(size, sequences) for size in GRAPH_SIZES}):
            self._graphs[size] = self._device.capture(
                partial(self._launch, body, self._decode(size))
            )
        stage.fetch(self._rows)()

    def _decode(self, size: int) -> Work:
        return Work(self._rows | {Extent.TOKENS: size, Extent.SEQUENCES: size}, {})

    def _padded(self, inputs: Arrays, size: int) -> Arrays:
        """A decode step, filled up with sequences that store no key and see none."""
        batch = self._recording.batch
        rows = np.arange(len(inputs.get(batch.tokens, ())), size, dtype=np.int32)
        zeros = np.zeros_like(rows)
        fillers = {
            batch.tokens: zeros,
            batch.positions: zeros,
            batch.slots: zeros - 1,
            batch.spans: np.stack([rows, zeros + 1, zeros, zeros], axis=1),
        }
        return dict(inputs) | {
            buffer: np.append(inputs.get(buffer, zeros[:0]), filler).reshape(size, -1)
            for buffer, filler in fillers.items()
        }

    def _launch(self, program: Program, work: Work) -> None:
        for step in self._steps[program]:
            step(work)

    def _graph_size(self, program: Program) -> int | None:
        tokens = self._rows[Extent.TOKENS]
        if program is not self._recording.body or tokens != self._rows[Extent.SEQUENCES]:
            return None
        return next((size for size in self._graphs if size >= tokens), None)

    def run(self, program: Program, inputs: Arrays) -> Callable[[], Arrays]:
        self._rows |= {buffer.rows: 0 for buffer in program.inputs}
        for buffer, values in inputs.items():
            self._rows[buffer.rows] = max(self._rows[buffer.rows], len(values))
        stage, size = next(self._stages[program]), self._graph_size(program)
        with self._device.active():
            if size is None:
                stage.send(inputs)
                self._launch(program, Work(self._rows, inputs))
            else:
                stage.send(self._padded(inputs, size))
                self._graphs[size]()
            return stage.fetch(self._rows)

    def rest(self) -> None:
        """Nothing spins here."""
