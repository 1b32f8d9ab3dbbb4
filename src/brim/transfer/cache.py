"""The cache of all ranks as one stream of bytes, whatever their number and their block size.

The stream has a unit of tokens at a time: the tokens' ids, then each layer's tensors, head by head.
Values are as the back end stores them, so nothing is rounded on the way. On one CPU rank that is
how a block lies in memory, and the socket reads and writes the cache itself.
"""

import hashlib
import socket
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from brim.errors import EngineError
from brim.ops.parameters import Array
from brim.transfer.bounds import BATCH_BYTES
from brim.transfer.shares import Copy, Geometry, Piece, Ranges, Share, offer, views
from brim.transfer.wire import Channel


class Map:
    """Where some pieces lie in a rank's memory."""

    def __init__(
        self, block_bytes: int, block_units: int, offsets: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self._block_bytes, self._block_units = block_bytes, block_units
        self.offsets, self.sizes = np.array(offsets, np.int64), np.array(sizes, np.int64)

    @classmethod
    def of(cls, geometry: Geometry, pieces: list[Piece]) -> "Map":
        offsets, sizes = [p.offset_bytes for p in pieces], [p.size_bytes for p in pieces]
        return cls(geometry.block_bytes, geometry.block_units, offsets, sizes)

    def starts(self, blocks: Array, units: range) -> Array:
        """[units, pieces], for a sequence that has these blocks."""
        block, unit = np.divmod(np.arange(units.start, units.stop)[:, None], self._block_units)
        starts: Array = blocks[block] * self._block_bytes + self.offsets + unit * self.sizes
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


class Cache:
    """May be used from several threads, for blocks that no step in flight writes."""

    def __init__(self, share: Share, followers: Sequence[socket.socket] = ()) -> None:
        self.share, self.unit = share, share.geometry.unit
        self.map = Map.of(share.geometry, share.geometry.pieces)
        ranks: list[_Rank] = []
        if followers:
            ours, theirs = socket.socketpair()
            offer(share, theirs)
            ranks = [_Rank(connection) for connection in (ours, *followers)]
        self.whole = not ranks  # whether this rank has all of it
        # With nothing to stage, a batch is only what must move within one timeout.
        self._batch_bytes = BATCH_BYTES * (16 if self.whole and share.on_host else 1)

        geometries = [rank.geometry for rank in ranks] or [share.geometry]
        owned = {p.name: p for geometry in reversed(geometries) for p in geometry.pieces}
        self.unit_bytes, streamed = 0, {}
        for name in sorted(owned):
            streamed[name] = self.unit_bytes
            self.unit_bytes += owned[name].size_bytes
        described = self.unit, [(n, owned[n].dtype, owned[n].size_bytes) for n in streamed]
        self.layout = hashlib.blake2b(repr(described).encode(), digest_size=16).digest()

        # A piece that several ranks have is read from the first of them, and written to all.
        self._parts: dict[bool, list[tuple[_Rank, Map, Array]]] = {False: [], True: []}
        for rank in ranks:
            for inward, parts in self._parts.items():
                if pieces := [p for p in rank.geometry.pieces if inward or owned[p.name] is p]:
                    offsets = np.array([streamed[piece.name] for piece in pieces])
                    parts.append((rank, Map.of(rank.geometry, pieces), offsets))

    def send(self, channel: Channel, blocks: Sequence[int], units: range) -> None:
        for table, batch in self.batches(blocks, units, self._batch_bytes):
            if self.whole:
                self.share.send(channel, self._own(table, batch))
            else:
                staging = bytearray(len(batch) * self.unit_bytes)
                self._relay(table, batch, staging, inward=False)
                channel.send([memoryview(staging)])

    def receive(self, channel: Channel, blocks: Sequence[int], units: range) -> None:
        for table, batch in self.batches(blocks, units, self._batch_bytes):
            if self.whole:
                self.share.receive(channel, self._own(table, batch))
            else:
                staging = bytearray(len(batch) * self.unit_bytes)
                channel.receive([memoryview(staging)])
                self._relay(table, batch, staging, inward=True)

    def batches(
        self, blocks: Sequence[int], units: range, most_bytes: int
    ) -> Iterator[tuple[Array, range]]:
        table, count = np.array(blocks, np.int64), max(1, most_bytes // self.unit_bytes)
        return ((table, units[at : at + count]) for at in range(0, len(units), count))

    def _own(self, table: Array, units: range) -> Ranges:
        starts = self.map.starts(table, units)
        return paired(starts, starts, self.map.sizes)[0]

    def _relay(self, table: Array, units: range, staging: bytearray, inward: bool) -> None:
        firsts = np.arange(len(units))[:, None] * self.unit_bytes
        for rank, its_map, offsets in self._parts[inward]:
            cached, staged = paired(its_map.starts(table, units), firsts + offsets, its_map.sizes)
            rank.copy(cached, views(staging, staged), inward)
