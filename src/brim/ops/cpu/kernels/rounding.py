"""Turns a row of floats into integers with one scale. Inputs, weights and the cache all use it."""

import math
from typing import Any

import numpy as np

from brim.ops.cpu.arguments import Norm, Pointer
from brim.ops.cpu.formats import DEPTH_UNIT, LANES, PANEL
from brim.ops.cpu.kernels.pointers import holds, inline, outline, present
from brim.ops.cpu.kernels.vectors import (
    absolute,
    fma,
    hadamard,
    keep_between,
    largest,
    load,
    maximum,
    splat,
    store,
    store_pair,
    total,
)

ROTATION_GAIN = math.sqrt(DEPTH_UNIT)


@outline
def gather(out: Pointer, x: Pointer, width: int, padded: int, gain: Pointer, epsilon: float) -> Any:
    """Copy a row, times `gain` if there is one, and pad it with zeros.

    Returns the factor that completes RMSNorm, which callers fold into the row's scale.
    """
    squares = splat(0)
    for i in range(0, padded, LANES):
        v = splat(0)
        if i < width:
            v = load(x + i)
            if i + LANES > width:
                v = keep_between(0, width - i, v, splat(0))
            if present(gain):
                squares = fma(v, v, squares)
                v = v * load(gain + i)
        store(out + i, v)
    return 1 / math.sqrt(total(squares) / width + epsilon) if present(gain) else 1.0


@outline
def take_row(out: Pointer, x: Pointer, width: int, padded: int, norm: Norm) -> Any:
    """`gather`, for either kind of norm."""
    if not present(norm.bias):
        return gather(out, x, width, padded, norm.gain, norm.epsilon)
    sums = splat(0)
    for i in range(0, width, LANES):
        sums += keep_between(0, width - i, load(x + i), splat(0))
    mean = splat(total(sums) / width)
    for i in range(0, width, LANES):
        store(out + i, load(x + i) - mean)
    scale = splat(gather(out, out, width, padded, norm.gain, norm.epsilon))
    for i in range(0, padded, LANES):
        store(out + i, fma(load(out + i), scale, load(norm.bias + i)))
    return 1.0


@inline
def rotate(values: Pointer, depth: int) -> None:
    """A Hadamard transform of each 64 values. Done to both operands, it only scales a product."""
    for i in range(0, depth, DEPTH_UNIT):
        at = values + i
        a, b, c, d = load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES)
        a, b, c, d = a + b, a - b, c + d, c - d
        store(at, hadamard(a + c))
        store(at + LANES, hadamard(b + d))
        store(at + 2 * LANES, hadamard(a - c))
        store(at + 3 * LANES, hadamard(b - d))


@outline
def fit(values: Pointer, width: int, peak: int, norm: int) -> Any:
    """The largest factor that keeps `values` within both bounds, or a NaN if they hold one."""
    top = squares = splat(1e-24)
    for i in range(0, width, PANEL):
        left, right = load(values + i), load(values + i + LANES)
        top = maximum(top, maximum(absolute(left), absolute(right)))
        squares += fma(left, left, right * right)
    by_peak, by_norm = np.float32(peak) / largest(top), np.float32(norm) / np.sqrt(total(squares))
    return by_peak if by_peak < by_norm else by_norm


@inline
def store_lines(
    out: Pointer, rows: int, values: Pointer, width: int, factor: Any, offset: int
) -> None:
    """Write `values * factor + offset` as one row of the layout [line][rows][64 bytes]."""
    if holds(out, "i1"):
        for i in range(0, width, 64):
            for j in range(0, 64, LANES):
                store(out + i * rows + j, fma(load(values + i + j), splat(factor), splat(offset)))
    else:
        for i in range(0, width, PANEL):
            store_pair(out + i * rows, load(values + i), load(values + i + LANES), splat(factor))
