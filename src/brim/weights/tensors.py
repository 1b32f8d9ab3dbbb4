"""A checkpoint's tensors as arrays. Only the rows asked for are mapped, and only while in use."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np

from brim.errors import SetupError
from brim.ops.parameters import Array
from brim.weights.fields import Json
from brim.weights.names import our_tensors
from brim.weights.safetensors import Stored, read_header

FLOATS = "BF16", "F16", "F32"
WINDOW_BYTES = 2 << 20  # the most that is mapped at once of a tensor that is read by columns
_TYPES = {
    "BF16": np.uint16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": np.uint8,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}
# Where it exists, one call maps every page, which is several times as fast as faulting on each.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


def widen(values: Array) -> Array:
    """A float32 copy of bfloat16 (held as uint16), float16 or float32 values."""
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)


class Tensors:
    def __init__(self, folder: Path, files: list[Path], config: Json) -> None:
        self.folder = folder
        saved = [entry for path in files for entry in read_header(path).items()]
        self.stored: dict[str, Stored] = {}
        for name, stored in our_tensors(saved, config):
            if name in self.stored:
                raise SetupError(f"{name} is in both {self.stored[name].path} and {stored.path}.")
            self.stored[name] = stored

    def find(self, name: str) -> Stored:
        if name in self.stored:
            return self.stored[name]
        layer = name.rpartition(".")[0]
        beside = sorted(other for other in self.stored if other.startswith(f"{layer}."))
        if beside:
            hint = f"It has {', '.join(beside)}: check quantization_config in config.json."
        elif layer == "lm_head":
            hint = "If the head is the embedding table, set tie_word_embeddings in config.json."
        else:
            hint = "Its weights and its config.json do not describe the same model."
        raise SetupError(f"The checkpoint in {self.folder} has no tensor {name}. {hint}")

    def read(
        self,
        name: str,
        types: tuple[str, ...],
        shape: tuple[int, ...],
        start: int = 0,
        stop: int | None = None,
    ) -> Array:
        """Read-only rows of a tensor, which must have one of those types and that shape."""
        stored = self.find(name)
        if stored.dtype not in types or stored.shape != shape:
            raise SetupError(
                f"{name} in {stored.path} is {stored.dtype} {list(stored.shape)}, but config.json "
                f"calls for {' or '.join(types)} {list(shape)}."
            )
        dtype = np.dtype(_TYPES[stored.dtype])
        if stored.size_bytes != stored.count * dtype.itemsize:
            raise SetupError(f"{stored.path} is damaged: the size of {name} is not its shape's.")

        height = shape[0] if shape else 1
        rows, width = range(height)[start:stop], stored.count // height
        down, across = stored.steps or (width, 1)
        window = width if across == 1 else max(WINDOW_BYTES // (across * dtype.itemsize), 1)
        pieces = [
            _mapped(stored, dtype, rows, range(width)[first : first + window], down, across)
            for first in range(0, width, window)
        ]
        values = np.hstack(pieces) if len(pieces) > 1 else pieces[0]
        return values.reshape(len(rows), *shape[1:])


def _mapped(
    stored: Stored, dtype: np.dtype[Any], rows: range, columns: range, down: int, across: int
) -> Array:
    """A copy, unless the values are contiguous and aligned."""
    strides = down * dtype.itemsize, across * dtype.itemsize
    first, last = (
        stored.offset_bytes + rows[i] * strides[0] + columns[i] * strides[1] for i in (0, -1)
    )
    lead = first % mmap.ALLOCATIONGRANULARITY
    with stored.path.open("rb", buffering=0) as file:
        length = lead + last + dtype.itemsize - first
        pages = mmap.mmap(file.fileno(), length, _MAP_FLAGS, mmap.PROT_READ, offset=first - lead)
    return np.require(
        np.ndarray((len(rows), len(columns)), dtype, pages, lead, strides), None, ["C", "A"]
    )
