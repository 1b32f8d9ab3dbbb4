"""Replicas that share their experts take every step together. Here their leaders agree on it.

Before a step each says how many tokens it has. One that has none still runs its experts on those of
the others.
"""

from collections.abc import Callable, Sequence

from brim.cluster.wire import Wire, readable

_LEAVING, _BUSY = 2**32 - 1, 2**32 - 2  # what a partner may say in place of a count


class Partners:
    """`progressed` is called whenever one that keeps the others waiting shows that it is busy."""

    def __init__(self, wires: Sequence[Wire], progressed: Callable[[], None]) -> None:
        self.wires, self._progressed = wires, progressed
        self._leaving: set[Wire] = set()

    @property
    def all_leaving(self) -> bool:
        return len(self._leaving) == len(self.wires)

    def agree(self, tokens: int) -> int:
        """Wait until all are ready for a step, and give the most tokens that any has."""
        self._say(tokens)
        for wire in self.wires:
            while (count := self._hear(wire)) is None:
                self._progressed()
            tokens = max(tokens, count)
        return tokens

    def want_a_step(self) -> bool:
        """Whether one waits in `agree`. All else that they have said is taken in."""
        wanted = False
        for wire in self.wires:
            while readable([wire], 0):
                if int.from_bytes(wire.peek(4)) < _BUSY:
                    wanted = True
                    break
                self._hear(wire)
        return wanted

    def say_busy(self) -> None:
        """With work of its own, such as a large picture, which they must not take for a stall."""
        self.want_a_step()  # or two that are both busy would fill each other's wires
        self._say(_BUSY)

    def say_leaving(self) -> None:
        self._say(_LEAVING)

    def _hear(self, wire: Wire) -> int | None:
        word = int.from_bytes(wire.read(4))
        if word == _LEAVING:
            self._leaving.add(wire)
        return word if word < _BUSY else None

    def _say(self, word: int) -> None:
        for wire in self.wires:
            wire.write(word.to_bytes(4))
