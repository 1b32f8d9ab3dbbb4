"""What the engine asks of a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from brim.ops.buffers import Buffer
from brim.ops.opset import Collective
from brim.ops.parameters import Array, Source, Stack
from brim.ops.program import Program

Arrays: TypeAlias = Mapping[Buffer, Array]
Progress: TypeAlias = Callable[[int, int], None]  # told how much is done, and of how much
# Given a [rows, width] view of each buffer: a NumPy array, whose rows have gaps, or a torch tensor.
Communicate: TypeAlias = Callable[[Collective, Sequence[Any]], None]


class Backend(Protocol):
    """Making one claims the arena's memory. After `load` it compiles and allocates nothing."""

    @property
    def steps_in_flight(self) -> int:
        """How many steps are worth launching before the first one's results are read."""

    @property
    def cache(self) -> Any:
        """The whole arena as flat uint8, for transfers: a NumPy array or a torch tensor."""

    def load(self, source: Source, progress: Progress) -> None:
        """Read every parameter into its place, a few rows at a time."""

    def reload(self, stack: Stack, index: int, source: Source) -> None:
        """Read one of a stack's matrices again, for the runs that are started from now on."""

    def run(self, program: Program, inputs: Arrays) -> Callable[[], Arrays]:
        """Start a program, after all those started before. The callable waits for its results.

        Each input is [rows] or [rows, width], and its length sets its extent for this run. An
        input that is left out has no rows. The results are copies, [rows, width] each.
        """

    def rest(self) -> None:
        """Nothing will run for a while: stop using the processor."""
