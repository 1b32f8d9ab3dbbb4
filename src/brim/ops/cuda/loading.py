"""Streams parameters to the card through two pinned buffers: one fills while the other is sent."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from brim.ops.backend import Progress
from brim.ops.buffers import round_up
from brim.ops.cuda.binding import Binder
from brim.ops.cuda.device import Device
from brim.ops.cuda.layout import PIECE
from brim.ops.parameters import Array, Constant, Matrix, Parameter, Source, Vector

_BUFFER_BYTES = 16 << 20


def _pack_int4(codes: Array) -> Array:
    rows, inputs = codes.shape
    padded = np.pad(codes, ((0, 0), (0, round_up(inputs, 2 * PIECE) - inputs)))
    pairs = padded.reshape(rows, -1, 2, PIECE)
    packed: Array = pairs[:, :, 0] | pairs[:, :, 1] << 4
    return packed


def _matrix_pieces(
    matrix: Matrix, tensors: Mapping[str, torch.Tensor], source: Source
) -> Iterator[tuple[torch.Tensor, Array]]:
    if matrix.form.shuffled:
        yield tensors["order"], source.order(matrix)
    first, step = 0, max(1, _BUFFER_BYTES // (4 * matrix.inputs))
    for part in matrix.parts:
        own = {name: tensor[first : first + part.outputs] for name, tensor in tensors.items()}
        first += part.outputs
        if matrix.bias:
            yield own["bias"], source.vector(Vector(f"{part.name}.bias", part.outputs))
        for start in range(0, part.outputs, step):
            stop = min(start + step, part.outputs)
            if matrix.form.code == "float":
                yield own["codes"][start:stop], source.floats(matrix, part, start, stop)
                continue
            read = source.codes(matrix, part, start, stop)
            codes = _pack_int4(read.codes) if matrix.form.code == "int4" else read.codes
            yield own["codes"][start:stop], codes
            yield own["scales"][start:stop], read.scales
            if matrix.form.offsets:
                yield own["zeros"][start:stop], read.zeros


def _pieces(
    parameter: Parameter, binder: Binder, source: Source
) -> Iterator[tuple[torch.Tensor, Array]]:
    """Contiguous stretches of the card's memory, each with the values that belong there."""
    match parameter:
        case Vector():
            yield binder[parameter], source.vector(parameter)
        case Constant():
            yield binder[parameter], np.array(parameter.values, np.float32)
        case Matrix():
            yield from _matrix_pieces(parameter, binder.tensors(parameter), source)


def _as_tensor(values: Array) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # that a mapped file is read-only
        tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.dtype == np.uint16 else tensor


def load(
    parameters: Sequence[Parameter],
    source: Source,
    binder: Binder,
    device: Device,
    progress: Progress,
) -> None:
    buffers = [(device.pinned(_BUFFER_BYTES), device.event()) for _ in range(2)]
    turns, done_bytes = itertools.cycle(buffers), 0
    total_bytes = sum(t.nbytes for each in parameters for t in binder.tensors(each).values())
    for parameter in parameters:
        for target, values in _pieces(parameter, binder, source):
            memory, sent = next(turns)
            sent.synchronize()
            staged = memory[: target.nbytes].view(target.dtype).view(target.shape)
            staged.copy_(_as_tensor(values).reshape(target.shape))  # converts the type too
            target.copy_(staged, non_blocking=True)
            sent.record()
            done_bytes += target.nbytes
        progress(done_bytes, total_bytes)
    for _, sent in buffers:
        sent.synchronize()
