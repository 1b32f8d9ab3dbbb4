"""What a step starts from: each token's embedding, and each position's angles."""

import math

import numpy as np

from brim.ops.cpu.calls import Angles, Embed
from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.pointers import cast, inline, share


@inline
def embed(a: Embed, part: int, parts: int) -> None:
    """The table is packed like any matrix, so a tied output head shares it."""
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        token, slot, out = a.tokens[row], a.slots[row], a.out + row * a.out_pitch
        if token < 0:
            token = a.latest[~token]
        if slot >= 0:
            a.history[slot // a.block_size * a.block_cells + slot % a.block_size] = token
        if token >= a.table_rows:
            for i in range(a.width):
                out[i] = a.supplied[(token - a.table_rows) * a.out_pitch + i]
            continue
        pairs = cast(a.table.cells + token // LANES * a.table.strip_cells + token % LANES, "i2")
        scale = np.float32(a.table.scales[token] * a.scale)
        for i in range(0, a.width, 2):
            out[i], out[i + 1] = pairs[i * LANES] * scale, pairs[i * LANES + 1] * scale


@inline
def angles(a: Angles, part: int, parts: int) -> None:
    start, stop = share(a.count[0], part, parts)
    for row in range(start, stop):
        out = a.out + row * a.out_pitch
        for i in range(a.half):
            angle = np.float32(a.positions[row]) * a.frequencies[i]
            out[i], out[a.half + i] = math.cos(angle) * a.scale, math.sin(angle) * a.scale
