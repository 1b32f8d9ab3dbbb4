"""Random weights, for `--load-format dummy`: of a size that keeps every activation finite."""

import zlib

import numpy as np

from brim.ops.buffers import ceil_div
from brim.ops.parameters import Array, Codes, Matrix, Part, Vector
from brim.weights.rounding import e4m3, round_rows

_POOL = 1 << 18


class DummySource:
    """Each row is a stretch of one pool of noise, since copying is far faster than drawing."""

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**64
        self._noise = np.random.default_rng(self._seed).random(_POOL, np.float32) * 2 - 1
        self._pools: dict[tuple[str, int], Array] = {}

    def vector(self, vector: Vector) -> Array:
        if vector.name.endswith(("input_min", "output_min")):  # Gemma 4's bounds
            return np.full(vector.size, -1, np.float32)
        noise = 0.1 * np.resize(self._noise[self._salt(vector.name) % 4096 :], vector.size)
        return noise if vector.name.endswith(("bias", "conv1d.weight")) else 1 + noise

    def floats(self, matrix: Matrix, part: Part, start: int, stop: int) -> Array:
        return self._rows("float", matrix.inputs, part, start, stop)

    def codes(self, matrix: Matrix, part: Part, start: int, stop: int) -> Codes:
        form, inputs = matrix.form, matrix.inputs
        if form.on_load:
            return round_rows(self.floats(matrix, part, start, stop), form.code)
        codes = self._rows(form.code, inputs, part, start, stop)
        shape = len(codes), ceil_div(inputs, form.group or inputs)
        zero = {"int4": 8, "int8": 128, "fp8": 0, "fp4": 0}[form.code]
        reach = {"int4": 8, "int8": 128, "fp8": 256, "fp4": 4}[form.code]
        scale = 2.0 ** -(inputs.bit_length() // 2) / reach
        return Codes(codes, np.full(shape, scale, np.float32), np.full(shape, zero, np.int16))

    def order(self, matrix: Matrix) -> Array:
        random = np.random.default_rng(self._salt(matrix.parts[0].name))
        return random.permutation(matrix.inputs).astype(np.int32)

    def _salt(self, name: str) -> int:
        return zlib.crc32(f"{self._seed} {name}".encode())

    def _rows(self, code: str, inputs: int, part: Part, start: int, stop: int) -> Array:
        if (code, inputs) not in self._pools:
            self._pools[code, inputs] = _encode(
                np.resize(self._noise, _POOL + inputs), code, inputs
            )
        stretches = np.lib.stride_tricks.sliding_window_view(self._pools[code, inputs], inputs)
        rows = np.arange(start, min(stop, part.outputs))
        chosen: Array = stretches[(rows * 40_503 + self._salt(part.name)) % _POOL]
        return chosen


def _encode(noise: Array, code: str, inputs: int) -> Array:
    if code == "float":
        return np.asarray((noise * inputs**-0.5).view(np.uint32) >> 16, np.uint16)
    if code == "fp8":
        return e4m3(noise * 256).astype(np.uint8)
    half = 8 if code in ("int4", "fp4") else 128
    codes: Array = np.rint(noise * (half - 1) + half).astype(np.uint8)
    return codes
