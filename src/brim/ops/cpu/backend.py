"""Runs recorded programs on the CPU: each is a table of kernel calls, walked in one native call."""

from collections.abc import Callable, Iterator
from itertools import chain

from brim.ops.arena import Arena
from brim.ops.backend import Arrays, Communicate, Progress
from brim.ops.buffers import Buffer
from brim.ops.cpu.calls import Call
from brim.ops.cpu.layout import CpuLayout
from brim.ops.cpu.library import library_for, processor
from brim.ops.cpu.loading import Loader
from brim.ops.cpu.lowering import lower
from brim.ops.cpu.memory import Memory
from brim.ops.cpu.threads import ANY_WORK, Pool, Table
from brim.ops.opset import Collective
from brim.ops.parameters import Array, Source, Stack
from brim.ops.program import Program
from brim.ops.recorder import Recording


class CpuBackend:
    steps_in_flight = 1  # the thread that prepares a step also computes it

    def __init__(
        self,
        recording: Recording,
        arena: Arena,
        blocks: int,
        communicate: Communicate | None = None,
    ) -> None:
        layout = arena.layout
        assert isinstance(layout, CpuLayout)
        self.memory, self._communicate = Memory(arena, blocks), communicate
        self.cache = self.memory.bytes
        self.library = library_for(*processor())
        self.calls = lower(recording, self.memory, layout)
        self._loader = Loader(self.memory, layout.threads, self._run_one)
        needed = chain.from_iterable(self.calls.values())
        self.library.addresses([ANY_WORK, *self._loader.examples(), *needed])
        self.pool = Pool(self.library, layout.threads)
        self._segments = {program: list(self._cut(program)) for program in recording.programs}
        self._views = {
            buffer: (self.memory.view(buffer)[:, : buffer.width], self.memory.counts[buffer.rows])
            for buffer in arena.places
            if isinstance(buffer, Buffer)
        }

    def _cut(self, program: Program) -> Iterator[Table | Collective]:
        calls: list[Call] = []
        for op in program.ops:
            calls += self.calls[op]
            if isinstance(op, Collective):
                yield from (Table(self.library, calls), op)
                calls = []
        yield Table(self.library, calls)

    def _run_one(self, call: Call) -> None:
        self.pool.run(Table(self.library, [call]))

    def load(self, source: Source, progress: Progress) -> None:
        places, total = self.memory.arena.places, self.memory.arena.weights_bytes
        try:
            for parameter in self._loader.parameters:
                progress(min(place.offset_bytes for place in places[parameter].values()), total)
                self._loader.load(parameter, source)
        finally:
            self.rest()
        progress(total, total)

    def reload(self, stack: Stack, index: int, source: Source) -> None:
        self._loader.load_matrix(stack, index, source)

    def run(self, program: Program, inputs: Arrays) -> Callable[[], Arrays]:
        for buffer in program.inputs:
            self._views[buffer][1][0] = 0
        for buffer, values in inputs.items():
            view, count = self._views[buffer]
            count[0] = len(values)
            view[: len(values)] = values.reshape(len(values), buffer.width)
        for segment in self._segments[program]:
            if isinstance(segment, Table):
                self.pool.run(segment)
            else:
                assert self._communicate
                self._communicate(segment, [self._in_use(buffer) for buffer in segment.buffers])
        results = {buffer: self._in_use(buffer).copy() for buffer in program.results}
        return lambda: results

    def _in_use(self, buffer: Buffer) -> Array:
        view, count = self._views[buffer]
        return view[: count[0]]

    def rest(self) -> None:
        self.pool.rest()
