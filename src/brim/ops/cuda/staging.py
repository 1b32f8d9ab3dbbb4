"""Carries a program's inputs and results through pinned memory, so that no copy waits."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

from brim.ops.backend import Arrays
from brim.ops.buffers import Buffer, Extent
from brim.ops.cuda.binding import Binder
from brim.ops.cuda.device import Device
from brim.ops.parameters import Array


class Stage:
    """Room on the host for one run. A program's stages are used in turn."""

    def __init__(
        self, inputs: Sequence[Buffer], results: Sequence[Buffer], binder: Binder, device: Device
    ) -> None:
        self._results = results
        self._card = {buffer: binder[buffer] for buffer in (*inputs, *results)}
        self._host = {
            buffer: device.pinned(like.nbytes).view(like.dtype).view(like.shape)
            for buffer, like in self._card.items()
        }
        self._done = device.event()
        self._collect: Callable[[], Arrays] = dict

    def send(self, inputs: Arrays) -> None:
        self._collect()  # the last run here must be over, and its results copied out for its caller
        for buffer, values in inputs.items():
            if rows := len(values):
                staged = self._host[buffer][:rows]
                if buffer.kind == "activation":  # NumPy may not have the type
                    staged.copy_(torch.tensor(values).view(staged.shape))
                else:
                    staged.numpy()[:] = values.reshape(staged.shape)
                self._card[buffer][:rows].copy_(staged, non_blocking=True)

    def fetch(self, rows: Mapping[Extent, int]) -> Callable[[], Arrays]:
        staged = {buffer: self._host[buffer][: rows[buffer.rows]] for buffer in self._results}
        for buffer, target in staged.items():
            target.copy_(self._card[buffer][: len(target)], non_blocking=True)
        done = self._done
        done.record()

        @cache
        def collect() -> Arrays:
            done.synchronize()
            return {buffer: _copy(buffer, values) for buffer, values in staged.items()}

        self._collect = collect
        return collect


def _copy(buffer: Buffer, values: torch.Tensor) -> Array:
    return (values.float() if buffer.kind == "activation" else values).numpy().copy()
