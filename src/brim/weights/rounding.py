"""Quantizing on load: to the nearest code, with one scale for each output row."""

import numpy as np

from brim.ops.parameters import Array, Codes
from brim.weights.tensors import widen

_LARGEST = {"int8": 127, "fp8": 448}
_PIECE = 1 << 16  # weights rounded at once: the temporaries stay in the processor's cache


def _int8(values: Array) -> Array:
    return np.rint(values, out=values) + np.float32(128)


def e4m3(values: Array) -> Array:
    """The nearest float8 codes, ties to even, of float32 values no larger than 448."""
    size = np.abs(values)
    # Adding 2^20 times a number's power of two leaves three bits of it, rounded by the adder.
    # Below 2^-6 the spacing stays the same, as it does for float8's subnormals.
    power = np.maximum(size.view(np.uint32) & 0x7F80_0000, 121 << 23)
    magic = power + (20 << 23)
    steps = (size + magic.view(np.float32)).view(np.uint32) - magic
    codes: Array = (power >> 20) - (121 << 3) + steps | values.view(np.uint32) >> 24 & 0x80
    return codes


def e4m3_values(codes: Array) -> Array:
    """Shifted left by seven bits, a float8's magnitude is a float16 that is 256 times too small."""
    wide = codes.astype(np.uint16)
    halves: Array = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view(np.float16)
    return halves.astype(np.float32) * 256


def round_rows(floats: Array, code: str) -> Codes:
    rows, inputs = floats.shape
    codes, scales = np.empty((rows, inputs), np.uint8), np.empty((rows, 1), np.float32)
    step = max(_PIECE // inputs, 1)
    for piece in (slice(start, start + step) for start in range(0, rows, step)):
        values = widen(floats[piece])
        peaks = np.abs(values).max(axis=1, keepdims=True)
        scales[piece] = np.where(peaks > 1e-30, peaks / _LARGEST[code], 1)
        values /= scales[piece]
        codes[piece] = e4m3(values) if code == "fp8" else _int8(values)
    return Codes(codes, scales, np.full((rows, 1), 0 if code == "fp8" else 128, np.int16))
