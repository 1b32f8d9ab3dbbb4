"""Kernels that fetch rows: of a table, of another buffer, or of the positions' angles."""

import math

import numpy as np

from brim.ops.cpu.arguments import Pointer, Strips
from brim.ops.cpu.calls import AddRows, Angles, Embed, Move
from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.pointers import cast, inline, present, share
from brim.ops.cpu.kernels.rounding import take_row
from brim.ops.cpu.kernels.vectors import load, splat, store


@inline
def _read_row(out: Pointer, table: Strips, row: int, width: int, scale: float, add: bool) -> None:
    """A table is packed like any matrix, so a tied output head shares it."""
    pairs = cast(table.cells + row // LANES * table.strip_cells + row % LANES, "i2")
    factor = np.float32(table.scales[row] * scale)
    for i in range(0, width, 2):
        for j in range(2):
            value = pairs[i * LANES + j] * factor
            out[i + j] = out[i + j] + value if add else value


@inline
def embed(a: Embed, part: int, parts: int) -> None:
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        token, slot, out = a.tokens[row], a.slots[row], a.out + row * a.out_pitch
        if token < 0:
            token = a.latest[~token]
        if slot >= 0:
            a.history[slot // a.block_size * a.block_cells + slot % a.block_size] = token
        if token < a.table_rows or not present(a.supplied):
            _read_row(out, a.table, token if token < a.table_rows else 0, a.width, a.scale, False)
        else:
            for i in range(0, a.width, LANES):
                store(out + i, load(a.supplied + (token - a.table_rows) * a.out_pitch + i))


@inline
def add_rows(a: AddRows, part: int, parts: int) -> None:
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        _read_row(a.out + row * a.out_pitch, a.table, a.ids[row * a.ids_pitch], a.width, 1.0, True)


@inline
def move(a: Move, part: int, parts: int) -> None:
    """Whole vectors are written, so each member runs into the next, which then overwrites it."""
    start, stop = share(a.count[0], part, parts)
    padded = (a.width + LANES - 1) // LANES * LANES
    for row in range(start, stop):
        for member in range(a.members):
            source = a.sources[row * a.members + member] if present(a.sources) else row
            out = a.out + (a.targets[row] if present(a.targets) else row) * a.out_pitch
            out += member * a.width
            if source < 0:
                for i in range(0, padded, LANES):
                    store(out + i, splat(0))
                continue
            scale = take_row(out, a.x + source * a.x_pitch, a.width, padded, a.norm)
            for i in range(0, padded if scale != 1 else 0, LANES):
                store(out + i, load(out + i) * splat(scale))


@inline
def angles(a: Angles, part: int, parts: int) -> None:
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        out, positions = a.out + row * a.out_pitch, a.positions + row * a.positions_pitch
        for i in range(a.half):
            position = positions[int(a.axes[i]) if present(a.axes) else 0]
            angle = np.float32(position) * a.frequencies[i]
            out[i], out[a.half + i] = math.cos(angle) * a.scale, math.sin(angle) * a.scale
