"""Runs recorded programs on the CPU: each is a table of kernel calls, walked in one native call."""

from collections.abc import Callable
from itertools import chain

from brim.ops.arena import Arena
from brim.ops.backend import Arrays, Progress
from brim.ops.cpu.layout import CpuLayout
from brim.ops.cpu.library import library_for, processor
from brim.ops.cpu.loading import Loader
from brim.ops.cpu.lowering import lower
from brim.ops.cpu.memory import Memory
from brim.ops.cpu.threads import ANY_WORK, Pool, Table
from brim.ops.parameters import Source
from brim.ops.program import Program
from brim.ops.recorder import Recording


class CpuBackend:
    steps_in_flight = 1  # the thread that prepares a step also computes it

    def __init__(self, recording: Recording, arena: Arena, blocks: int) -> None:
        layout = arena.layout
        assert isinstance(layout, CpuLayout)
        self.memory = Memory(arena, blocks)
        self.library = library_for(*processor())
        self.calls = lower(recording, self.memory, layout)
        self._loader = Loader(self.memory, layout.threads)
        needed = chain.from_iterable(self.calls.values())
        self.library.addresses([ANY_WORK, *self._loader.examples(), *needed])
        self.pool = Pool(self.library, layout.threads)
        self._tables = {
            program: Table(self.library, [call for op in program.ops for call in self.calls[op]])
            for program in recording.programs
        }
        self._views = {
            buffer: self.memory.view(buffer)[:, : buffer.width]
            for program in recording.programs
            for buffer in (*program.inputs, *program.results)
        }

    def load(self, source: Source, progress: Progress) -> None:
        places, total = self.memory.arena.places, self.memory.arena.weights_bytes
        try:
            for parameter in self._loader.parameters:
                progress(min(place.offset_bytes for place in places[parameter].values()), total)
                self._loader.load(
                    parameter, source, lambda call: self.pool.run(Table(self.library, [call]))
                )
        finally:
            self.rest()
        progress(total, total)

    def run(self, program: Program, inputs: Arrays) -> Callable[[], Arrays]:
        counts = self.memory.counts
        for buffer, values in inputs.items():
            counts[buffer.rows][0] = len(values)
            self._views[buffer][: len(values)] = values.reshape(len(values), buffer.width)
        self.pool.run(self._tables[program])
        results = {b: self._views[b][: counts[b.rows][0]].copy() for b in program.results}
        return lambda: results

    def rest(self) -> None:
        self.pool.rest()
