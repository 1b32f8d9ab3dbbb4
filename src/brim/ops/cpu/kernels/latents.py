"""A latent cache holds only keys. Their first values are laid out again, as values, when read."""

from typing import Any

from numba import types

from brim.ops.cpu.arguments import Pages, Pointer
from brim.ops.cpu.formats import LANES, PANEL, STEPS
from brim.ops.cpu.kernels.instructions import shorts
from brim.ops.cpu.kernels.pointers import Ptr, Typed, i64, inline, intrinsic
from brim.ops.cpu.kernels.vectors import read, shuffle, transposed, write


@intrinsic
def _transpose(_: Any, out: Ptr, chunk: Ptr) -> Typed:
    """16 tokens by 16 dimensions, from lines that pair dimensions to lines that pair tokens."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        lines = [read(b, b.gep(args[1], [i64(i * LANES)]), shorts) for i in range(STEPS)]
        swapped = [s & ~3 | (0, 2, 1, 3)[s & 3] for s in range(PANEL)]
        for i, line in enumerate(transposed(b, lines)):
            write(b, b.gep(args[0], [i64(i * LANES)]), shuffle(b, swapped, line))

    return types.none(out, chunk), emit


@inline
def lay_out_values(out: Pointer, keys: Pointer, pages: Pages) -> None:
    """From one page's two strips of keys, the strips of values that another page would hold."""
    for half in range(2):
        strip = keys + half * pages.key_width * STEPS
        for i in range(0, pages.value_width * STEPS, LANES * STEPS):
            _transpose(out + 2 * i + half * LANES * STEPS, strip + i)


@inline
def rotate_pairs(values: Pointer, x: Pointer, angles: Pointer, half: int, factor: Any) -> None:
    for i in range(half):
        cos, sin, even, odd = angles[i], angles[half + i], x[2 * i], x[2 * i + 1]
        values[2 * i] = (even * cos - odd * sin) * factor
        values[2 * i + 1] = (odd * cos + even * sin) * factor
