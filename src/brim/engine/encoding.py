"""Runs a vision tower: cuts pictures into patches, and the patches into tiles for its programs."""

import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from brim.engine.media import Supply
from brim.ops.backend import Arrays, Backend
from brim.ops.buffers import Extent, Limits, Span, ceil_div
from brim.ops.encoder import Encoder, Patching
from brim.ops.parameters import Array
from brim.ops.program import Program

Item = TypeVar("Item")


def _batches(sized: Iterable[tuple[Item, int]], capacity: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    used = 0
    for item, size in sized:
        if used + size > capacity:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size
    if batch:
        yield batch


class _Cut:
    """A picture's patches, ordered so that those of a token, and of a window, are adjacent."""

    def __init__(self, supply: Supply, patching: Patching) -> None:
        self._media, self._patching = supply.picture.media, patching
        merge, side = patching.merge, patching.size * patching.merge
        across = self._media.width // side
        row, column = np.divmod(np.arange(len(supply.rows)), across)
        reach = patching.window or len(supply.rows)
        window = row // reach * ceil_div(across, reach) + column // reach
        order = np.argsort(window, kind="stable")
        down, right = np.divmod(np.arange(merge**2), merge)
        self.row = (row[order, None] * merge + down).ravel()
        self.column = (column[order, None] * merge + right).ravel()
        self.numbers = self.row * across * merge + self.column
        self.windows: list[int] = (np.bincount(window) * merge**2).tolist()
        self.outputs = np.frombuffer(supply.rows, np.int32)[order]

    def pixels(self, start: int, stop: int) -> Array:
        media, size = self._media, self._patching.size
        row, column = self.row[start:stop], self.column[start:stop]
        values = np.empty((len(row), 3, self._patching.frames, size, size), np.float32)
        mean, deviation = np.array([media.mean, media.deviation], np.float32)[..., None, None]
        for i in range(self._patching.frames):
            frame = np.frombuffer(media.frames[min(i, len(media.frames) - 1)], np.uint8)
            patches = frame.reshape(-1, size, media.width // size, size, 3)[row, :, column]
            values[:, :, i] = (patches.transpose(0, 3, 1, 2) - mean) / deviation
        if self._patching.channels_last:
            values = np.moveaxis(values, 1, -1)
        return values.reshape(len(row), self._patching.values)

    def corners(self, start: int, stop: int, side: int) -> Array:
        """Each patch's bilinear weights on a square grid that is stretched over the picture."""
        shares = []
        for at, pixels in ((self.row, self._media.height), (self.column, self._media.width)):
            place = at[start:stop, None] * (side - 1) / max(pixels // self._patching.size - 1, 1)
            shares.append(np.maximum(1 - np.abs(place - np.arange(side)), 0, dtype=np.float32))
        weights: Array = shares[0][:, :, None] * shares[1][:, None]
        return weights.reshape(-1, side**2)


class _Batch:
    """Pictures whose patches lie end to end in the workspace, and are encoded together."""

    def __init__(self, encoder: Encoder, limits: Limits, supplies: list[Supply]) -> None:
        self._encoder, self._limits = encoder, limits
        self._cuts = [_Cut(supply, encoder.patching) for supply in supplies]
        self._sizes = [len(cut.row) for cut in self._cuts]
        self._rows = np.arange(sum(self._sizes), dtype=np.int32)
        places = [np.stack([cut.row, cut.column], axis=1) for cut in self._cuts]
        self._positions = np.concatenate(places, dtype=np.int32)

    def run(self, backend: Backend) -> None:
        encoder, batch = self._encoder, self._encoder.batch
        for inputs in self._stem_tiles():
            backend.run(encoder.stem, inputs)
        windows = [size for cut in self._cuts for size in cut.windows]
        loads = {False: self._loads(self._sizes), True: self._loads(windows)}
        for layer in encoder.layers:
            for tiles in loads[layer.windowed]:
                for inputs in tiles:
                    backend.run(layer.store, {b: inputs[b] for b in inputs if b is not batch.spans})
                for inputs in tiles:
                    unwritten = np.full_like(inputs[batch.slots], -1)
                    backend.run(layer.attend, {**inputs, batch.slots: unwritten})
            if layer.tap:
                self._merge(backend, layer.tap)
        self._merge(backend, encoder.merge)

    def _merge(self, backend: Backend, program: Program) -> None:
        encoder = self._encoder
        outputs = np.concatenate([cut.outputs for cut in self._cuts])
        members = self._rows.reshape(len(outputs), -1)
        for tile in self._tiles(len(outputs)):
            columns = map(np.ascontiguousarray, np.hsplit(members[tile], len(encoder.sources)))
            sources = dict(zip(encoder.sources, columns, strict=True))
            backend.run(program, {encoder.rows: outputs[tile], **sources})

    def _tiles(self, count: int) -> Iterator[slice]:
        height = self._limits.rows(Extent.TOKENS)
        return (slice(start, start + height) for start in range(0, count, height))

    def _stem_tiles(self) -> Iterator[Arrays]:
        numbers = np.concatenate([cut.numbers for cut in self._cuts], dtype=np.int32)
        firsts = np.cumsum([0, *self._sizes[:-1]]).tolist()
        for tile in self._tiles(len(self._rows)):
            runs = [
                (cut, max(0, tile.start - first), tile.stop - first)
                for cut, first in zip(self._cuts, firsts, strict=True)
                if tile.start - len(cut.row) < first < tile.stop
            ]
            inputs = {
                self._encoder.rows: self._rows[tile],
                self._encoder.pixels: np.concatenate([cut.pixels(a, b) for cut, a, b in runs]),
                self._encoder.batch.tokens: numbers[tile],
                self._encoder.batch.positions: self._positions[tile],
                self._encoder.batch.slots: np.full_like(numbers[tile], -1),
            }
            if corners := self._encoder.corners:
                side = math.isqrt(corners.width)
                inputs[corners] = np.concatenate([cut.corners(a, b, side) for cut, a, b in runs])
            yield inputs

    def _loads(self, groups: list[int]) -> list[list[Arrays]]:
        """Patches see only their own group. A load is as many groups as the cache holds."""
        sized = ((size, ceil_div(size, self._limits.block_size)) for size in groups)
        loads, first = [], 0
        for sizes in _batches(sized, self._limits.rows(Extent.GROUP_BLOCKS)):
            loads.append(list(self._attention_tiles(first, sizes)))
            first += sum(sizes)
        return loads

    def _attention_tiles(self, first: int, sizes: list[int]) -> Iterator[Arrays]:
        limits, batch = self._limits, self._encoder.batch
        tables = np.arange(limits.rows(Extent.GROUP_BLOCKS), dtype=np.int32)
        height, most_spans = limits.rows(Extent.TOKENS), limits.rows(Extent.GROUPS)
        group = done = block = 0
        while group < len(sizes):
            spans: list[Span] = []
            slots: list[int] = []
            while group < len(sizes) and len(slots) < height and len(spans) < most_spans:
                count = min(sizes[group] - done, height - len(slots))
                spans.append(Span(len(slots), count, sizes[group], block))
                slots += range(
                    block * limits.block_size + done, block * limits.block_size + done + count
                )
                done += count
                if done == sizes[group]:
                    group, done, block = group + 1, 0, block + ceil_div(done, limits.block_size)
            tile = slice(first, first + len(slots))
            first = tile.stop
            yield {
                self._encoder.rows: self._rows[tile],
                batch.positions: self._positions[tile],
                batch.slots: np.array(slots, np.int32),
                batch.spans: np.array(spans, np.int32),
                batch.tables: tables,
            }


def encode(backend: Backend, encoder: Encoder, limits: Limits, supplies: list[Supply]) -> None:
    """Fill each supply's rows of the media cache."""
    sized = ((supply, len(supply.rows) * limits.patches_per_token) for supply in supplies)
    for batch in _batches(sized, limits.rows(Extent.PATCHES)):
        _Batch(encoder, limits, batch).run(backend)
