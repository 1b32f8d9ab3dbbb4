"""Streams parameters to the card through two pinned buffers: one fills while the other is sent."""

import itertools
import warnings
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch

from brim.ops.buffers import round_up
from brim.ops.cuda.binding import Binder
from brim.ops.cuda.device import Device
from brim.ops.cuda.layout import NIBBLES, PIECE
from brim.ops.parameters import Array, Constant, Matrix, Parameter, Source, Stack, Vector

_BUFFER_BYTES = 16 << 20
# Contiguous stretches of the card's memory, each with the values that belong there.
Pieces: TypeAlias = Iterator[tuple[torch.Tensor, Array]]


def _pack(codes: Array) -> Array:
    rows, inputs = codes.shape
    padded = np.pad(codes, ((0, 0), (0, round_up(inputs, 2 * PIECE) - inputs)))
    pairs = padded.reshape(rows, -1, 2, PIECE)
    packed: Array = pairs[:, :, 0] | pairs[:, :, 1] << 4
    return packed


def matrix_pieces(weight: Matrix | Stack, index: int, binder: Binder, source: Source) -> Pieces:
    matrix, tensors = weight.matrices[index], binder.tensors(weight)
    if matrix.form.shuffled:
        yield tensors["order"][index], source.order(matrix)
    first, step = index * matrix.outputs, max(1, _BUFFER_BYTES // (4 * matrix.inputs))
    for part in matrix.parts:
        own = {name: tensor[first : first + part.outputs] for name, tensor in tensors.items()}
        first += part.outputs
        if matrix.bias:
            yield own["bias"], source.vector(part.bias)
        for start in range(0, part.outputs, step):
            stop = min(start + step, part.outputs)
            if matrix.form.code == "float":
                yield own["codes"][start:stop], source.floats(matrix, part, start, stop)
                continue
            read = source.codes(matrix, part, start, stop)
            codes = _pack(read.codes) if matrix.form.code in NIBBLES else read.codes
            exponents = own["scales"].dtype == torch.uint8
            yield own["codes"][start:stop], codes
            yield (
                own["scales"][start:stop],
                read.scales.view(np.int32) >> 23 if exponents else read.scales,
            )
            if matrix.form.offsets:
                yield own["zeros"][start:stop], read.zeros


def pieces(parameter: Parameter, binder: Binder, source: Source) -> Pieces:
    match parameter:
        case Vector():
            yield binder[parameter], source.vector(parameter)
        case Constant():
            yield binder[parameter], np.array(parameter.values, np.float32)
        case Matrix() | Stack():
            for index in range(len(parameter.matrices)):
                yield from matrix_pieces(parameter, index, binder, source)


def _as_tensor(values: Array) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # that a mapped file is read-only
        tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.dtype == np.uint16 else tensor


class Loader:
    def __init__(self, device: Device) -> None:
        buffers = [(device.pinned(_BUFFER_BYTES), device.event()) for _ in range(2)]
        self._turns = itertools.cycle(buffers)

    def send(self, pieces: Pieces) -> None:
        for target, values in pieces:
            memory, sent = next(self._turns)
            sent.synchronize()
            staged = memory[: target.nbytes].view(target.dtype).view(target.shape)
            staged.copy_(_as_tensor(values).reshape(target.shape))  # converts the type too
            target.copy_(staged, non_blocking=True)
            sent.record()
