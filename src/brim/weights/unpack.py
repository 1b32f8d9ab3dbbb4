"""Each quantized format's tensors, read into `Codes` a few output rows at a time."""

from dataclasses import dataclass

import numpy as np

from brim.errors import SetupError
from brim.ops.buffers import ceil_div
from brim.ops.parameters import Array, Codes
from brim.weights.formats import Scheme
from brim.weights.rounding import e4m3_values
from brim.weights.tensors import FLOATS, WINDOW_BYTES, Tensors, widen

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight columns is


@dataclass(frozen=True)
class Layer:
    """One linear layer of a checkpoint."""

    tensors: Tensors
    name: str
    scheme: Scheme
    outputs: int
    inputs: int

    @property
    def bits(self) -> int:
        return 4 if self.scheme.form.code == "int4" else 8

    @property
    def group(self) -> int:
        return self.scheme.form.group or self.inputs

    @property
    def groups(self) -> int:
        return ceil_div(self.inputs, self.group)

    def floats(self, start: int, stop: int) -> Array:
        """A quantized layer is expanded: a router, or one that is used transposed."""
        weight = self.tensors.stored.get(f"{self.name}.weight")
        if self.scheme.packing != "float" and not (weight and weight.dtype in FLOATS):
            read, groups = self.codes(start, stop), self.order().argsort() // self.group
            fp8 = self.scheme.form.code == "fp8"
            values = e4m3_values(read.codes) if fp8 else read.codes - read.zeros[:, groups]
            return np.asarray(values * read.scales[:, groups], np.float32)
        if weight and weight.shape[2:] and weight.count == self.outputs * self.inputs:
            kernel = self.rows("weight", FLOATS, (self.outputs, *weight.shape[1:]), start, stop)
            # A convolution over time multiplies whole frames, which lie end to end.
            return (kernel.swapaxes(1, 2) if kernel.ndim == 3 else kernel).reshape(-1, self.inputs)
        return self.rows("weight", FLOATS, (self.outputs, self.inputs), start, stop)

    def codes(self, start: int, stop: int) -> Codes:
        """With the columns in the checkpoint's order."""
        return _READERS[self.scheme.packing](self, start, stop)

    def order(self) -> Array:
        """The inputs, sorted by their group."""
        suffix = "g_idx" if self.scheme.packing.startswith("gptq") else "weight_g_idx"
        plain = np.arange(self.inputs, dtype=np.int32)
        if self.groups == 1 or not (self.has(suffix) or self.scheme.form.shuffled):
            return plain
        groups = self.rows(suffix, ("I32", "I64"), (self.inputs,), 0, self.inputs)
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain // self.group):
            raise SetupError(
                f"{self.name}.{suffix} does not put {self.group} inputs in each group."
            )
        return order

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors.stored

    def words(self, fields: int) -> int:
        return ceil_div(fields * self.bits, 32)

    def rows(
        self, suffix: str, types: tuple[str, ...], shape: tuple[int, ...], start: int, stop: int
    ) -> Array:
        return self.tensors.read(f"{self.name}.{suffix}", types, shape, start, stop)

    def columns(
        self, suffix: str, types: tuple[str, ...], shape: tuple[int, int], start: int, stop: int
    ) -> Array:
        step = max(WINDOW_BYTES // (4 * shape[1]), 1)
        windows = (self.rows(suffix, types, shape, i, i + step) for i in range(0, shape[0], step))
        return np.concatenate([window[:, start:stop].copy() for window in windows])


def _fields(words: Array, bits: int) -> Array:
    """Split each row's int32 words into unsigned fields, low bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _across(layer: Layer, suffix: str, height: int, start: int, stop: int) -> Array:
    """[stop - start, height] fields of a tensor whose words each hold several outputs."""
    each, shape = 32 // layer.bits, (height, layer.words(layer.outputs))
    words = layer.columns(suffix, ("I32",), shape, start // each, layer.words(stop))
    places = _AWQ_NIBBLES if layer.scheme.packing == "awq" else range(each)
    words = np.ascontiguousarray(words.T)
    if (layer.scheme.packing, suffix) == ("gptq", "qzeros"):
        # The first version stores zero points less one, and a zero borrows from its neighbour.
        words += 0x1111_1111 if layer.bits == 4 else 0x0101_0101
    octets = np.ascontiguousarray(words.view(np.uint8).reshape(-1, height, 4).transpose(0, 2, 1))
    fields = np.empty((len(words), each, height), np.uint8)
    for output, place in enumerate(places):
        octet, shift = divmod(place * layer.bits, 8)
        fields[:, output] = octets[:, octet] >> shift & 2**layer.bits - 1
    return fields.reshape(-1, height)[start % each :][: stop - start]


def _scales_across(layer: Layer, start: int, stop: int) -> Array:
    scales = layer.columns("scales", FLOATS, (layer.groups, layer.outputs), start, stop)
    return widen(np.ascontiguousarray(scales.T))


def _awq(layer: Layer, start: int, stop: int) -> Codes:
    codes = _across(layer, "qweight", layer.inputs, start, stop)
    zeros = _across(layer, "qzeros", layer.groups, start, stop).astype(np.int16)
    return Codes(codes, _scales_across(layer, start, stop), zeros)


def _gptq(layer: Layer, start: int, stop: int) -> Codes:
    shape = layer.words(layer.inputs), layer.outputs
    codes = _fields(layer.columns("qweight", ("I32",), shape, start, stop).T, layer.bits)
    scales = _scales_across(layer, start, stop)
    zeros = _across(layer, "qzeros", layer.groups, start, stop).astype(np.int16)
    if not layer.scheme.form.offsets:
        if zeros.min() != zeros.max():
            raise SetupError(
                f"The zero points of {layer.name} vary, but quantization_config in config.json "
                "does not say so. Set its `sym` to false."
            )
        zeros = _centres(layer, scales)
    return Codes(codes[:, : layer.inputs], scales, zeros)


def _centres(layer: Layer, scales: Array) -> Array:
    centre = 0 if layer.scheme.form.code == "fp8" else 2 ** (layer.bits - 1)
    return np.full(scales.shape, centre, np.int16)


def _spread(layer: Layer, suffix: str, types: tuple[str, ...], start: int, stop: int) -> Array:
    """[stop - start, groups] values, from one for the tensor, or each row, group or block."""
    stored, height = layer.tensors.find(f"{layer.name}.{suffix}"), layer.scheme.scale_rows
    if stored.count == 1:
        value = layer.rows(suffix, types, stored.shape, 0, 1).flat[0]
        return np.full((stop - start, layer.groups), value)
    shape: tuple[int, ...] = ceil_div(layer.outputs, height), layer.groups
    if len(stored.shape) == layer.groups == 1:
        shape = shape[:1]
    values = layer.rows(suffix, types, shape, start // height, ceil_div(stop, height))
    return values.reshape(-1, layer.groups)[np.arange(start, stop) // height - start // height]


def _scales_and_zeros(layer: Layer, start: int, stop: int) -> tuple[Array, Array]:
    # Despite its name, `weight_scale_inv` multiplies too.
    suffix = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"
    scales = widen(_spread(layer, suffix, FLOATS, start, stop))
    zeros, suffix = _centres(layer, scales), "weight_zero_point"
    if not layer.scheme.form.offsets:
        return scales, zeros
    if layer.tensors.find(f"{layer.name}.{suffix}").dtype != "I32":
        return scales, zeros + _spread(layer, suffix, ("I8",), start, stop)
    each, shape = 32 // layer.bits, (layer.words(layer.outputs), layer.groups)
    words = layer.rows(suffix, ("I32",), shape, start // each, layer.words(stop))
    zeros[:] = _fields(words.T, layer.bits).T[start % each :][: stop - start]
    return scales, zeros


def _packed(layer: Layer, start: int, stop: int) -> Codes:
    shape = layer.outputs, layer.words(layer.inputs)
    codes = _fields(layer.rows("weight_packed", ("I32",), shape, start, stop), layer.bits)
    return Codes(codes[:, : layer.inputs], *_scales_and_zeros(layer, start, stop))


def _bytes(layer: Layer, start: int, stop: int) -> Codes:
    floating, shape = layer.scheme.form.code == "fp8", (layer.outputs, layer.inputs)
    codes = layer.rows("weight", ("F8_E4M3" if floating else "I8",), shape, start, stop)
    if not floating:
        codes = codes.view(np.uint8) + np.uint8(2 ** (layer.bits - 1))
    return Codes(codes, *_scales_and_zeros(layer, start, stop))


def _mxfp4(layer: Layer, start: int, stop: int) -> Codes:
    pairs = layer.rows("weight_blocks", ("U8",), (layer.outputs, layer.inputs // 2), start, stop)
    powers = layer.rows("weight_scales", ("U8",), (layer.outputs, layer.groups), start, stop)
    scales = np.ldexp(np.float32(1), powers.astype(np.int32) - 127)
    return Codes(_fields(pairs, 4), scales, np.zeros(scales.shape, np.int16))


_READERS = {
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "packed": _packed,
    "bytes": _bytes,
}
