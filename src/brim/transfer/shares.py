"""One rank's share of the cache: what lies where in it, and how its bytes reach a socket."""

import contextlib
import socket
import threading
from itertools import count
from typing import Any, Literal, TypeAlias

import numpy as np
from msgspec import Struct

from brim.ops.arena import Arena, Place
from brim.ops.buffers import Buffer, KVCache, TokenCache, ceil_div
from brim.ops.recorder import Recording
from brim.ops.sharding import origins
from brim.transfer.bounds import BATCH_BYTES
from brim.transfer.wire import Channel

Ranges: TypeAlias = list[tuple[int, int]]  # first byte, and how many
SectionName: TypeAlias = tuple[Literal["lane", "state"], int]


class Piece(Struct, frozen=True, array_like=True):
    """One head of one tensor of one layer, for one unit of tokens. A block's units are adjacent."""

    name: tuple[int, int, int]  # the cache, its tensor and the head, as the whole model has them
    dtype: str
    size_bytes: int
    offset_bytes: int  # in the arena, of block 0's first unit


class Section(Struct, frozen=True):
    """What one table of blocks finds: a lane's layers, or a state, whose rows are blocks."""

    block_units: int
    block_bytes: int
    pieces: list[Piece]


class Geometry(Struct, frozen=True):
    unit: int  # tokens. Every block size is a multiple of it
    sections: dict[SectionName, Section]


class Copy(Struct, frozen=True):
    """The leading rank wants these bytes or, if `inward`, will now send them."""

    ranges: Ranges
    inward: bool


class Share:
    """`cache` is `Backend.cache`."""

    def __init__(self, recording: Recording, arena: Arena, cache: Any) -> None:
        self.cache, self.on_host = cache, isinstance(cache, np.ndarray)
        self.geometry = _geometry(recording, arena)

    def send(self, channel: Channel, ranges: Ranges) -> None:
        if self.on_host:
            return channel.send(views(self.cache, ranges))
        staging, pairs = self._stage(ranges)
        for staged, cached in pairs:
            staged.copy_(cached)
        return channel.send([staging])

    def receive(self, channel: Channel, ranges: Ranges) -> None:
        if self.on_host:
            return channel.receive(views(self.cache, ranges))
        staging, pairs = self._stage(ranges)
        channel.receive([staging])
        for staged, cached in pairs:
            cached.copy_(staged)
        return None

    def _stage(self, ranges: Ranges) -> tuple[memoryview, list[tuple[Any, Any]]]:
        """A GPU's copies go on the default stream, so they do not queue behind the steps."""
        sizes = [size for _, size in ranges]
        staging = self.cache.new_empty(sum(sizes), device="cpu")
        cached = (self.cache[start : start + size] for start, size in ranges)
        return staging.numpy().data, list(zip(staging.split(sizes), cached, strict=True))


def _geometry(recording: Recording, arena: Arena) -> Geometry:
    unit, known = arena.layout.block_unit, origins(recording)
    units = recording.limits.block_size // unit
    sections: dict[SectionName, Section] = {}
    for owner, places in arena.places.items():
        if isinstance(owner, TokenCache):
            lane, number, heads = 0, -1, range(1)
        elif isinstance(owner, KVCache) and owner in known:
            number, first = known[owner]
            lane, heads = owner.lane, range(first, first + owner.heads)
        else:
            if isinstance(owner, Buffer) and owner in known:
                sections["state", known[owner][0]] = _state(places["values"])
            continue
        section = sections.setdefault(("lane", lane), Section(units, arena.block_bytes, []))
        for index, place in enumerate(places.values()):
            size = place.tensor.size_bytes // (len(heads) * units)
            for i, head in enumerate(heads):
                offset = place.offset_bytes + i * units * size
                section.pieces.append(
                    Piece((number, index, head), place.tensor.dtype, size, offset)
                )
        section.pieces.sort(key=lambda piece: piece.name)
    return Geometry(unit, sections)


def _state(place: Place) -> Section:
    """A row is cut into equal units that each fit in a batch."""
    size = place.tensor.size_bytes // place.tensor.shape[0]
    units = next(n for n in count(ceil_div(size, BATCH_BYTES)) if size % n == 0)
    piece = Piece((0, 0, 0), place.tensor.dtype, size // units, place.offset_bytes)
    return Section(units, size, [piece])


def views(array: Any, ranges: Ranges) -> list[memoryview]:
    whole = memoryview(array)
    return [whole[start : start + size] for start, size in ranges]


def offer(share: Share, leader: socket.socket) -> None:
    """Let the leading rank read and write this share, from now on."""

    def serve() -> None:
        with Channel(leader) as channel, contextlib.suppress(ConnectionError):
            channel.say(share.geometry)
            while True:
                copy: Copy = channel.hear(Copy)
                (share.receive if copy.inward else share.send)(channel, copy.ranges)
                channel.send([memoryview(b"!")])

    threading.Thread(target=serve, name="brim-share", daemon=True).start()
