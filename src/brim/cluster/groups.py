"""What some ranks can do together, all in terms of one exchange; and that, in shared memory.

Arrays are [rows, width], NumPy's or torch's, and every operation works in place.
"""

import mmap
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from brim.cluster.sizes import SLOT_BYTES
from brim.cluster.wire import Wire
from brim.ops.ranks import deal_columns


class Group(ABC):
    """Sums go in the ranks' order, so that a row's bits do not depend on where it is."""

    slot_bytes = SLOT_BYTES

    def __init__(self, size: int, index: int) -> None:
        self.size, self.index = size, index

    @abstractmethod
    def exchange(self, own: Any, width: int) -> Any:
        """Everyone's rows, padded to [size, rows, width]. They last until the next call."""

    def _exchanges(self, own: Any, width: int = 0) -> Iterator[tuple[slice, Any]]:
        width = width or own.shape[1]
        step = self.slot_bytes // (width * own.itemsize)
        for start in range(0, len(own), step):
            rows = slice(start, start + step)
            yield rows, self.exchange(own[rows], width)

    def run(self, pooled: Any, index: int) -> Any:
        """One rank's share of rows that are dealt out equally."""
        rows = len(pooled) // self.size
        return pooled[index * rows : (index + 1) * rows]

    def sum(self, x: Any) -> None:
        for rows, parts in self._exchanges(x):
            _add_up(parts, x[rows])

    def join(self, piece: Any, whole: Any) -> None:
        runs = deal_columns(whole.shape[1], self.size)
        for rows, parts in self._exchanges(piece, len(runs[0])):
            for run, part in zip(runs, parts, strict=True):
                whole[rows, run.start : run.stop] = part[:, : len(run)]

    def gather(self, pooled: Any) -> None:
        """Each rank's run, to all."""
        for rows, parts in self._exchanges(self.run(pooled, self.index)):
            for index, part in enumerate(parts):
                if index != self.index:
                    self.run(pooled, index)[rows] = part

    def reduce(self, pooled: Any) -> None:
        """Each rank's own run becomes the sum of everyone's."""
        for index in range(self.size):
            run = self.run(pooled, index)
            for rows, parts in self._exchanges(run):
                if index == self.index:
                    _add_up(parts, run[rows])

    def hand_over(self, x: Any) -> None:
        """From the first of two ranks to the second."""
        for rows, parts in self._exchanges(x):
            if self.index:
                x[rows] = parts[0]


def _add_up(parts: Any, out: Any) -> None:
    np.add(parts[0], parts[1], out=out)
    for part in parts[2:]:
        out += part


class SharedGroup(Group):
    """Ranks on one machine. Each writes its slot, then tells the others, which read it.

    The telling goes by socket, which orders memory, lets a waiter sleep and shows a peer's death.
    Two sets of slots alternate, so nobody overwrites what a slower rank is still reading.
    """

    def __init__(self, index: int, wires: Sequence[Wire]) -> None:
        super().__init__(len(wires) + 1, index)
        self._wires, self._turn = wires, 0
        size_bytes = 2 * self.size * SLOT_BYTES
        if index:
            files = socket.recv_fds(wires[0].socket, 1, 1)[1]
            if not files:
                raise wires[0].lost()
        else:
            files = [os.memfd_create("brim")]
            os.ftruncate(files[0], size_bytes)
            for wire in wires:
                socket.send_fds(wire.socket, [b"!"], files)
        self._memory = mmap.mmap(files[0], size_bytes)
        os.close(files[0])

    def exchange(self, own: Any, width: int) -> Any:
        self._turn ^= 1
        parts: Any = np.ndarray(
            (self.size, len(own), width),
            own.dtype,
            self._memory,
            self._turn * self.size * SLOT_BYTES,
            (SLOT_BYTES, width * own.itemsize, own.itemsize),
        )
        parts[self.index, :, : own.shape[1]] = own
        for wire in self._wires:
            wire.write(b"!")
        for wire in self._wires:
            wire.read(1)
        return parts
