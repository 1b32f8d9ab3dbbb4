"""The arena as one mapping of memory, and NumPy views of what lies in it."""

import contextlib
import mmap

import numpy as np

from brim.ops.arena import Arena, Owner
from brim.ops.buffers import Extent
from brim.ops.cpu import arguments
from brim.ops.cpu.formats import LANES, packing_of
from brim.ops.parameters import Array, Matrix, Norm, Stack

_HUGE_PAGE_BYTES = 2 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0)


class Memory:
    """Pages are zero, and cost nothing, until they are first touched."""

    def __init__(self, arena: Arena, blocks: int) -> None:
        self.arena = arena
        self.counts = {extent: np.zeros(1, np.int64) for extent in Extent}
        size = arena.size_bytes(blocks)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=flags)
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them, if built so
            mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        self.bytes = whole[-whole.ctypes.data % _HUGE_PAGE_BYTES :][:size]

    def view(self, owner: Owner, name: str = "values") -> Array:
        place = self.arena.places[owner][name]
        return np.ndarray(place.tensor.shape, place.tensor.dtype, self.bytes, place.offset_bytes)

    def optional(self, owner: Owner | None, dtype: str, name: str = "values") -> Array:
        """Empty if there is no such tensor, which a kernel sees as a null pointer."""
        if owner is None or name not in self.arena.places[owner]:
            return np.zeros((0, 0), dtype)
        return self.view(owner, name)

    def rows(self, owner: Owner | None, name: str = "values") -> tuple[Array, int]:
        """With their pitch."""
        view = self.optional(owner, "float32", name)
        return view, view.shape[1]

    def norm(self, norm: Norm | None) -> arguments.Norm:
        gain, bias, epsilon = (norm.gain, norm.bias, norm.epsilon) if norm else (None, None, 0)
        gains, biases = self.optional(gain, "float32"), self.optional(bias, "float32")
        return arguments.Norm(gains, biases, float(epsilon))

    def strips(self, weight: Matrix | Stack, index: int = 0) -> arguments.Strips:
        packing = packing_of(weight.matrices[0])
        return arguments.Strips(
            cells=arguments.Packed(self.view(weight, "strips")[index], packing.format.name),
            scales=self.view(weight, "scales")[index],
            crosses=self.view(weight, "crosses")[index],
            columns=packing.columns,
            strip_cells=packing.strip_lines * LANES,
            chunks=packing.chunks,
            group_chunks=packing.group_chunks,
        )
