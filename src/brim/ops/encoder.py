"""Records a vision tower as programs over tiles of patches.

A picture is encoded whole, layer by layer. Only its residual, queries, keys and values stay in the
workspace; everything else is one tile tall. So a layer is two programs, each run on every tile:
one stores the keys and values, and the other attends to them all and finishes the layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from brim.ops.buffers import Batch, Buffer, Extent, KVCache, Span
from brim.ops.program import Ops, Program


@dataclass(frozen=True)
class Patching:
    """How a picture is cut. A patch's values run by channel, frame, row, then column."""

    size: int  # pixels along a patch's side
    merge: int  # patches along the side of the square that becomes one token
    frames: int = 1  # a still picture is repeated to fill them
    window: int = 0  # tokens along the side of a window, in the layers that have them
    channels_last: bool = False  # if so, they run by frame, row, column, then channel

    @property
    def values(self) -> int:
        return 3 * self.frames * self.size**2


class Block(Protocol):
    """One of a tower's layers."""

    @property
    def cache(self) -> KVCache:
        """A transient one, which every layer uses in turn."""

    @property
    def windowed(self) -> bool:
        """Whether a patch sees only its own window."""

    def project(self, ops: Ops, x: Buffer) -> Buffer:
        """The residual to queries, keys and values."""

    def attend(self, ops: Ops, qkv: Buffer, batch: Batch) -> Buffer: ...

    def finish(self, ops: Ops, mixed: Buffer, x: Buffer) -> Buffer:
        """What attention gave, and the residual, to the next layer's residual."""


class Tower(ABC):
    """In its `batch`, `positions` has each patch's row and column, and `tokens` its number.

    Patches are numbered row by row within their picture.
    """

    blocks: Sequence[Block] = ()
    position_axes = 1  # how many positions the language model takes for each token
    corners: Buffer | None = None  # an input: each patch's weights on a square of learned positions
    ahead: Buffer | None = None  # an input of the body, if a picture's tokens see one another there
    taps: tuple[int, ...] = ()  # the layers that are merged too, each for one of `Batch.deep_media`

    def __init__(self, patching: Patching, out_width: int, apart: bool = False) -> None:
        """`sources` list each token's patches, row by row: in one buffer, or each `apart`."""
        self.patching, self.out_width = patching, out_width
        widths = [1] * patching.merge**2 if apart else [patching.merge**2]
        self.sources = tuple(Buffer(Extent.TOKENS, width, "int32") for width in widths)

    @abstractmethod
    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer: ...

    @abstractmethod
    def merge(self, ops: Ops, patches: Buffer) -> Buffer:
        """The rows of `patches` that `sources` name, to a row for each token."""

    def tap(self, ops: Ops, patches: Buffer, number: int) -> Buffer:
        """Like `merge`, for one of `taps`."""
        return self.merge(ops, patches)


@dataclass(frozen=True)
class Layer:
    store: Program  # run with no spans
    attend: Program  # run with negative slots
    windowed: bool
    tap: Program | None  # run after them, as `Encoder.merge` is


@dataclass(frozen=True)
class Encoder:
    patching: Patching
    stem: Program
    layers: tuple[Layer, ...]
    merge: Program
    batch: Batch
    pixels: Buffer  # [TOKENS] normalised patches
    rows: Buffer  # [TOKENS] a tile's rows among PATCHES or, when merging, among MEDIA
    sources: tuple[Buffer, ...]  # these three are the tower's
    corners: Buffer | None
    ahead: Buffer | None

    @property
    def programs(self) -> tuple[Program, ...]:
        middle = (program for x in self.layers for program in (x.store, x.attend, x.tap) if program)
        return self.stem, *middle, self.merge


def record_encoder(tower: Tower, text: Batch) -> Encoder:
    assert text.media
    batch = replace(
        text,
        positions=Buffer(Extent.TOKENS, 2, "int32"),
        spans=Buffer(Extent.GROUPS, len(Span._fields), "int32"),
        tables=Buffer(Extent.GROUP_BLOCKS, 1, "int32"),
        media=None,
        deep_media=(),
        states=None,
    )
    pixels = Buffer(Extent.TOKENS, tower.patching.values, "float32")
    rows = Buffer(Extent.TOKENS, 1, "int32")
    indices = rows, batch.positions, batch.slots, batch.spans, batch.tables

    ops = Ops()
    x = tower.stem(ops, pixels, batch)
    residual = Buffer(Extent.PATCHES, x.width)
    ops.scatter(x, rows, residual)
    corners = (tower.corners,) if tower.corners else ()
    stem = ops.program(rows, pixels, batch.tokens, batch.positions, batch.slots, *corners)

    layers = []
    width = max((block.cache.heads * block.cache.key_dim for block in tower.blocks), default=0)
    queries = Buffer(Extent.PATCHES, width)
    for index, block in enumerate(tower.blocks):
        qkv = block.project(ops, ops.gather(residual, rows))
        ops.scatter(qkv, rows, queries)
        block.attend(ops, qkv, batch)
        store = ops.program(*indices)
        mixed = block.attend(ops, ops.gather(queries, rows, width=qkv.width), batch)
        ops.scatter(block.finish(ops, mixed, ops.gather(residual, rows)), rows, residual)
        attend, tap = ops.program(*indices), None
        if index in tower.taps:
            number = tower.taps.index(index)
            ops.scatter(tower.tap(ops, residual, number), rows, text.deep_media[number])
            tap = ops.program(rows, *tower.sources)
        layers.append(Layer(store, attend, block.windowed, tap))

    ops.scatter(tower.merge(ops, residual), rows, text.media)
    merge = ops.program(rows, *tower.sources)
    inputs = pixels, rows, tower.sources, tower.corners, tower.ahead
    return Encoder(tower.patching, stem, tuple(layers), merge, batch, *inputs)
