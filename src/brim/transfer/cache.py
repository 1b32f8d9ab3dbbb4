"""The cache of all ranks as streams of bytes, whatever their number and their block size.

There is a stream for each lane, and for each recurrent state. A lane's has a unit of tokens at a
time: each layer's tensors, head by head, and in the first lane the tokens' ids before those. Values
are as the back end stores them, so nothing is rounded on the way. On one CPU rank that is how a
block lies in memory, and the socket reads and writes the cache itself.
"""

import hashlib
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from brim.engine.store import Loan
from brim.errors import EngineError
from brim.ops.parameters import Array
from brim.transfer.bounds import BATCH_BYTES
from brim.transfer.shares import Copy, Geometry, Piece, Ranges, Section, Share, offer, views
from brim.transfer.wire import Channel, Units


class Map:
    """Where some pieces lie in a rank's memory."""

    def __init__(
        self, block_bytes: int, block_units: int, offsets: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self.block_bytes, self.block_units = block_bytes, block_units
        self.offsets, self.sizes = np.array(offsets, np.int64), np.array(sizes, np.int64)

    @classmethod
    def of(cls, section: Section, pieces: list[Piece]) -> "Map":
        offsets, sizes = [p.offset_bytes for p in pieces], [p.size_bytes for p in pieces]
        return cls(section.block_bytes, section.block_units, offsets, sizes)

    def starts(self, blocks: Array, units: range) -> Array:
        """[units, pieces], for a sequence that has these blocks."""
        block, unit = np.divmod(np.arange(units.start, units.stop)[:, None], self.block_units)
        starts: Array = blocks[block] * self.block_bytes + self.offsets + unit * self.sizes
        return starts


def paired(here: Array, there: Array, sizes: Array) -> tuple[Ranges, Ranges]:
    """The same pieces in two places, joined wherever they are adjacent in both."""
    sizes, here, there = np.tile(sizes, len(here)), here.ravel(), there.ravel()
    breaks = (np.diff(here) != sizes[:-1]) | (np.diff(there) != sizes[:-1])
    firsts = np.flatnonzero(np.append(True, breaks))
    joined = np.add.reduceat(sizes, firsts).tolist()
    ours, theirs = (list(zip(at[firsts].tolist(), joined, strict=True)) for at in (here, there))
    return ours, theirs


class _Rank:
    def __init__(self, connection: socket.socket) -> None:
        self._channel, self._turn = Channel(connection), threading.Lock()
        self.geometry: Geometry = self._channel.hear(Geometry)

    def copy(self, ranges: Ranges, staged: list[memoryview], inward: bool) -> None:
        try:
            with self._turn:
                self._channel.say(Copy(ranges, inward))
                (self._channel.send if inward else self._channel.receive)(staged)
                self._channel.receive([memoryview(bytearray(1))])
        except OSError as error:  # not the peer's fault, and no cause to fall back
            raise EngineError("a rank has stopped sharing its cache") from error


class Stream:
    """One section, of all the ranks that have a part of it."""

    def __init__(self, sections: Sequence[tuple[_Rank | None, Section]]) -> None:
        owned = {p.name: p for _, section in reversed(sections) for p in section.pieces}
        self.unit_bytes, streamed = 0, {}
        for name in sorted(owned):
            streamed[name] = self.unit_bytes
            self.unit_bytes += owned[name].size_bytes
        self.described = [(name, owned[name].dtype, owned[name].size_bytes) for name in streamed]
        self.map = Map.of(sections[0][1], sections[0][1].pieces)  # of all, if there is one rank

        # A piece that several ranks have is read from the first of them, and written to all.
        self._parts: dict[bool, list[tuple[_Rank, Map, Array]]] = {False: [], True: []}
        for rank, section in sections:
            for inward, parts in self._parts.items():
                if rank and (pieces := [p for p in section.pieces if inward or owned[p.name] is p]):
                    offsets = np.array([streamed[piece.name] for piece in pieces])
                    parts.append((rank, Map.of(section, pieces), offsets))

    def relay(self, blocks: Array, units: range, staging: bytearray, inward: bool) -> None:
        firsts = np.arange(len(units))[:, None] * self.unit_bytes
        for rank, its_map, offsets in self._parts[inward]:
            cached, staged = paired(its_map.starts(blocks, units), firsts + offsets, its_map.sizes)
            rank.copy(cached, views(staging, staged), inward)


@dataclass(frozen=True)
class Stretch:
    """Some of a stream's units, counted from the start of the first of `blocks`."""

    stream: Stream
    blocks: Array
    units: range

    @property
    def size_bytes(self) -> int:
        return len(self.units) * self.stream.unit_bytes

    @property
    def is_held(self) -> bool:
        held = len(self.blocks) * self.stream.map.block_units
        return 0 <= self.units.start <= self.units.stop <= held

    def batches(self, most_bytes: int) -> Iterator["Stretch"]:
        count = max(1, most_bytes // self.stream.unit_bytes)
        for at in range(0, len(self.units), count):
            yield Stretch(self.stream, self.blocks, self.units[at : at + count])

    def ranges(self) -> Ranges:
        starts = self.stream.map.starts(self.blocks, self.units)
        return paired(starts, starts, self.stream.map.sizes)[0]


class Cache:
    """May be used from several threads, for blocks that no step in flight writes."""

    def __init__(self, share: Share, followers: Sequence[socket.socket] = ()) -> None:
        self.share, self.unit = share, share.geometry.unit
        self.whole = not followers  # whether this rank has all of it
        # With nothing to stage, a batch is only what must move within one timeout.
        self._batch_bytes = BATCH_BYTES * (16 if self.whole and share.on_host else 1)
        geometries: list[tuple[_Rank | None, Geometry]] = [(None, share.geometry)]
        if followers:
            ours, theirs = socket.socketpair()
            offer(share, theirs)
            geometries = [(rank, rank.geometry) for rank in map(_Rank, (ours, *followers))]
        self._streams = {
            name: Stream([(rank, g.sections[name]) for rank, g in geometries if name in g.sections])
            for name in sorted({name for _, geometry in geometries for name in geometry.sections})
        }
        described = self.unit, {name: each.described for name, each in self._streams.items()}
        self.layout = hashlib.blake2b(repr(described).encode(), digest_size=16).digest()

    def stretches(self, loan: Loan, wanted: Units) -> list[Stretch]:
        """What a pull moves, in its order."""
        found = []
        for (kind, number), stream in self._streams.items():
            blocks: Sequence[int] = loan.blocks
            units, block_units = range(wanted.first, wanted.stop), stream.map.block_units
            if kind == "state":
                assert loan.state is not None
                blocks, units = [loan.state], range(block_units)
            elif number:
                blocks, skipped = loan.windows[number - 1], loan.skipped * block_units
                units = range(wanted.first_seen - skipped, wanted.stop - skipped)
            found.append(Stretch(stream, np.array(blocks, np.int64), units))
        return found

    def send(self, channel: Channel, stretches: Sequence[Stretch]) -> None:
        for batch in self._batches(stretches):
            if self.whole:
                self.share.send(channel, batch.ranges())
            else:
                staging = bytearray(batch.size_bytes)
                batch.stream.relay(batch.blocks, batch.units, staging, inward=False)
                channel.send([memoryview(staging)])

    def receive(self, channel: Channel, stretches: Sequence[Stretch]) -> None:
        for batch in self._batches(stretches):
            if self.whole:
                self.share.receive(channel, batch.ranges())
            else:
                staging = bytearray(batch.size_bytes)
                channel.receive([memoryview(staging)])
                batch.stream.relay(batch.blocks, batch.units, staging, inward=True)

    def _batches(self, stretches: Sequence[Stretch]) -> Iterator[Stretch]:
        return (batch for stretch in stretches for batch in stretch.batches(self._batch_bytes))
