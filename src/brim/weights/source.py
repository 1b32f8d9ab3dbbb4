"""A checkpoint as the `Source` that a back end loads from."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from brim.errors import SetupError
from brim.ops.parameters import Array, Codes, Matrix, Part, Source, Vector
from brim.weights.dummy import DummySource
from brim.weights.formats import EMBEDDINGS, HEAD, choose_format
from brim.weights.rounding import round_rows
from brim.weights.tensors import FLOATS, Tensors, widen
from brim.weights.unpack import Layer


class Checkpoint:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._tensors, self._format = Tensors(folder), choose_format(config)
        self._order = lru_cache(maxsize=1)(self._find_order)
        stored = self._tensors.stored
        if config.get("tie_word_embeddings") and f"{HEAD}.weight" in stored:
            # Some writers keep the head's name for the tensor that the two share.
            stored.setdefault(f"{EMBEDDINGS}.weight", stored[f"{HEAD}.weight"])

    def vector(self, vector: Vector) -> Array:
        return widen(self._tensors.read(vector.name, FLOATS, (vector.size,)))

    def floats(self, matrix: Matrix, part: Part, start: int, stop: int) -> Array:
        shape = part.outputs, matrix.inputs
        return self._tensors.read(f"{part.name}.weight", FLOATS, shape, start, stop)

    def codes(self, matrix: Matrix, part: Part, start: int, stop: int) -> Codes:
        if matrix.form.on_load:
            return round_rows(self.floats(matrix, part, start, stop), matrix.form.code)
        read, order = (
            self._layer(matrix, part).codes(start, min(stop, part.outputs)),
            self._order(matrix),
        )
        codes = read.codes.take(order, axis=1) if matrix.form.shuffled else read.codes
        return Codes(np.ascontiguousarray(codes), read.scales, read.zeros)

    def order(self, matrix: Matrix) -> Array:
        return self._order(matrix)

    def _layer(self, matrix: Matrix, part: Part) -> Layer:
        scheme = self._format.scheme(part.name)
        return Layer(self._tensors, part.name, scheme, part.outputs, matrix.inputs)

    def _find_order(self, matrix: Matrix) -> Array:
        order, *others = (self._layer(matrix, part).order() for part in matrix.parts)
        names = ", ".join(part.name for part in matrix.parts)
        if not all(np.array_equal(order, other) for other in others):
            raise SetupError(
                f"{names} are multiplied as one matrix, but their g_idx tensors group the inputs "
                "differently, which is not supported."
            )
        if not matrix.form.shuffled and (np.diff(order) != 1).any():
            raise SetupError(
                f"The g_idx of {names} is shuffled, but quantization_config in config.json does "
                "not say so. Set its desc_act (GPTQ) or actorder (compressed-tensors) to true."
            )
        return order


def open_source(folder: str | None, config: dict[str, Any], seed: int = 0) -> Source:
    """The checkpoint in a folder, or random weights if there is none."""
    return DummySource(seed) if folder is None else Checkpoint(Path(folder), config)
