"""What an op is bound with: views of the one allocation, and kernels on those views."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from brim.ops.arena import Arena, Owner, Tensor
from brim.ops.backend import Arrays
from brim.ops.buffers import Extent, Limits
from brim.ops.cuda.kernel import Kernel, Launch
from brim.ops.cuda.layout import CudaLayout
from brim.ops.parameters import Norm


@dataclass(frozen=True)
class Work:
    """One run of a program, as the host knows it."""

    rows: Mapping[Extent, int]
    inputs: Arrays


Step: TypeAlias = Callable[[Work], None]  # queues an op's launches


def front(flat: torch.Tensor, rows: int, width: int) -> torch.Tensor:
    return flat[: rows * width].view(rows, width)


def _view(memory: torch.Tensor, offset_bytes: int, tensor: Tensor) -> torch.Tensor:
    stretch = memory[offset_bytes : offset_bytes + tensor.size_bytes]
    return stretch.view(getattr(torch, tensor.dtype)).view(tensor.shape)


class Binder:
    def __init__(self, memory: torch.Tensor, arena: Arena, limits: Limits, capability: int) -> None:
        self.arena, self.limits = arena, limits
        self.capability = capability
        assert isinstance(arena.layout, CudaLayout)
        self.dtype: torch.dtype = getattr(torch, arena.layout.dtype)  # of activations
        self.unread = memory[:16].view(self.dtype)  # for a pointer that a flag turns off
        self.kernels: list[Kernel] = []
        self.launches: dict[Kernel, Launch] = {}  # filled in once they are compiled
        self._views = {
            owner: {name: _view(memory, at.offset_bytes, at.tensor) for name, at in places.items()}
            for owner, places in arena.places.items()
        }

    def __getitem__(self, owner: Owner) -> torch.Tensor:
        return self._views[owner]["values"]

    def optional(self, owner: Owner | None) -> torch.Tensor | None:
        return None if owner is None else self[owner]

    def tensors(self, owner: Owner) -> Mapping[str, torch.Tensor]:
        """A matrix's tensors, an op's scratch or a cache's first block, by the layout's names."""
        return self._views[owner]

    def norm(self, norm: Norm | None) -> dict[str, Any]:
        if norm is None:
            return dict.fromkeys(("gain", "shift", "epsilon"))
        shift = self.optional(norm.bias)
        return {"gain": self[norm.gain], "shift": shift, "epsilon": float(norm.epsilon)}

    def kernel(self, function: Any, *, warps: int = 4, stages: int = 1, **arguments: Any) -> Launch:
        assert set(function.arg_names[-len(arguments) :]) == set(arguments)
        kernel = Kernel(function, arguments, warps, stages)
        self.kernels.append(kernel)
        return lambda *counts: self.launches[kernel](*counts)
