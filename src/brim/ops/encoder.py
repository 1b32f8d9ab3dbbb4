"""Records a vision tower as programs over tiles of patches.

A picture is encoded whole, layer by layer. Only its residual, queries, keys and values stay in the
workspace; everything else is one tile tall. So a layer is two programs, each run on every tile:
one stores the keys and values, and the other attends to them all and finishes the layer.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from brim.ops.buffers import Batch, Buffer, Extent, KVCache, Span
from brim.ops.parameters import Norm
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


class Tower(Protocol):
    """In its `batch`, `positions` has each patch's row and column, and `tokens` its number.

    Patches are numbered row by row within their picture.
    """

    @property
    def patching(self) -> Patching: ...

    @property
    def windowed(self) -> tuple[bool, ...]:
        """For each layer, whether a patch sees only its own window."""

    @property
    def cache(self) -> KVCache:
        """A transient one, which every layer uses in turn."""

    @property
    def merge_norm(self) -> Norm:
        """Applied to each patch before a token's patches are laid end to end, row by row."""

    @property
    def out_width(self) -> int: ...

    @property
    def position_axes(self) -> int:
        """How many positions the language model takes for each token."""

    @property
    def corners(self) -> Buffer | None:
        """An input of the stem, if any: each patch's weights on a square of learned positions."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose results are merged too, each for one of `Batch.deep_media`."""

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer: ...

    def project(self, ops: Ops, x: Buffer, layer: int) -> Buffer:
        """The residual to a layer's queries, keys and values."""

    def attend(self, ops: Ops, qkv: Buffer, batch: Batch) -> Buffer: ...

    def finish(self, ops: Ops, mixed: Buffer, x: Buffer, layer: int) -> Buffer:
        """What attention gave, and the residual, to the next layer's residual."""

    def merge(self, ops: Ops, patches: Buffer) -> Buffer: ...

    def tap(self, ops: Ops, patches: Buffer, number: int) -> Buffer:
        """Like `merge`, of patches that have not been normed."""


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
    members: Buffer  # [TOKENS] the patches of each token
    corners: Buffer | None
    sources: tuple[Buffer, ...] = ()  # [TOKENS] the patches of each token, in equal runs of columns
    ahead: Buffer | None = None  # an input of the body, if a picture's tokens see one another there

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
    members = Buffer(Extent.TOKENS, tower.patching.merge**2, "int32")
    indices = rows, batch.positions, batch.slots, batch.spans, batch.tables

    ops = Ops()
    x = tower.stem(ops, pixels, batch)
    residual = Buffer(Extent.PATCHES, x.width)
    queries = Buffer(Extent.PATCHES, tower.cache.heads * tower.cache.key_dim)
    ops.scatter(x, rows, residual)
    corners = (tower.corners,) if tower.corners else ()
    stem = ops.program(rows, pixels, batch.tokens, batch.positions, batch.slots, *corners)

    layers = []
    for layer, windowed in enumerate(tower.windowed):
        qkv = tower.project(ops, ops.gather(residual, rows), layer)
        ops.scatter(qkv, rows, queries)
        tower.attend(ops, qkv, batch)
        store = ops.program(*indices)
        mixed = tower.attend(ops, ops.gather(queries, rows, width=qkv.width), batch)
        ops.scatter(tower.finish(ops, mixed, ops.gather(residual, rows), layer), rows, residual)
        attend, tap = ops.program(*indices), None
        if layer in tower.taps:
            number = tower.taps.index(layer)
            tapped = tower.tap(ops, ops.gather(residual, members), number)
            ops.scatter(tapped, rows, text.deep_media[number])
            tap = ops.program(rows, members)
        layers.append(Layer(store, attend, windowed, tap))

    ops.scatter(tower.merge(ops, ops.gather(residual, members, tower.merge_norm)), rows, text.media)
    merge = ops.program(rows, members)
    inputs = pixels, rows, members, tower.corners
    return Encoder(tower.patching, stem, tuple(layers), merge, batch, *inputs, (members,))
