"""One rank's share of the cache: what lies where in it, and how its bytes reach a socket."""

import contextlib
import socket
import threading
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

from brim.ops.arena import Arena
from brim.ops.buffers import Buffer, Extent, KVCache, Limits, TokenCache
from brim.transfer.bounds import BATCH_BYTES
from brim.transfer.wire import Channel

Ranges: TypeAlias = list[tuple[int, int]]  # first byte, and how many


class Piece(Struct, frozen=True, array_like=True):
    """One head of one tensor of one layer, for one unit of tokens. A block's units are adjacent."""

    name: tuple[int, int, int]  # the model's layer, the tensor and the head
    dtype: str
    size_bytes: int
    offset_bytes: int  # in the arena, of block 0's first unit


class Geometry(Struct, frozen=True):
    unit: int  # tokens. Every block size is a multiple of it
    block_units: int
    block_bytes: int
    pieces: list[Piece]


class Copy(Struct, frozen=True):
    """The leading rank wants these bytes or, if `inward`, will now send them."""

    ranges: Ranges
    inward: bool


class Share:
    """`cache` is `Backend.cache`. Layers and heads are numbered as in the whole model."""

    def __init__(
        self, arena: Arena, limits: Limits, cache: Any, first_layer: int = 0, first_head: int = 0
    ) -> None:
        self.cache, self.on_host = cache, isinstance(cache, np.ndarray)
        unit = arena.layout.block_unit
        self._states = [
            (place.offset_bytes, place.tensor.size_bytes // limits.rows(Extent.STATES))
            for owner, places in arena.places.items()
            if isinstance(owner, Buffer) and owner.rows is Extent.STATES
            for place in places.values()
        ]
        units, layer, pieces = limits.block_size // unit, first_layer - 1, []
        for owner, places in arena.places.items():
            if isinstance(owner, TokenCache):
                number, heads = -1, range(1)
            elif isinstance(owner, KVCache) and not owner.transient:
                number = layer = layer + 1
                heads = range(first_head, first_head + owner.heads)
            else:
                continue
            for index, place in enumerate(places.values()):
                size = place.tensor.size_bytes // (len(heads) * units)
                for i, head in enumerate(heads):
                    offset = place.offset_bytes + i * units * size
                    pieces.append(Piece((number, index, head), place.tensor.dtype, size, offset))
        pieces.sort(key=lambda piece: piece.name)
        self.geometry = Geometry(unit, units, arena.block_bytes, pieces)

    def state(self, row: int | None) -> list[Ranges]:
        """One row of every recurrent layer's state, in batches."""
        return [
            [(offset + row * size + at, min(BATCH_BYTES, size - at))]
            for offset, size in self._states
            for at in range(0, size, BATCH_BYTES)
            if row is not None
        ]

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
