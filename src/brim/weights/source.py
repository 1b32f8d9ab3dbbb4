"""A checkpoint as the `Source` that a back end loads from."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from brim.errors import SetupError
from brim.ops.adapters import SLOT_PREFIX
from brim.ops.parameters import Array, Codes, Matrix, Part, Source, Vector
from brim.weights.dummy import DummySource
from brim.weights.fields import Json
from brim.weights.formats import choose_format
from brim.weights.names import EMBEDDINGS, HEAD, UNSAVED_BIAS
from brim.weights.rounding import round_rows
from brim.weights.safetensors import weight_files
from brim.weights.tensors import FLOATS, WINDOW_BYTES, Tensors, widen
from brim.weights.unpack import Layer

log = logging.getLogger("brim")


class Checkpoint:
    def __init__(self, folder: Path, config: Json) -> None:
        self._tensors = Tensors(folder, weight_files(folder), config)
        self._format = choose_format(config)
        self._order = lru_cache(maxsize=1)(self._find_order)
        stored = self._tensors.stored
        levels = config, config.get("text_config") or {}
        if any(level.get("tie_word_embeddings") for level in levels) and f"{HEAD}.weight" in stored:
            # Some writers keep the head's name for the tensor that the two share.
            stored.setdefault(f"{EMBEDDINGS}.weight", stored[f"{HEAD}.weight"])
        _warn_of_spare_layers(stored, levels[1] | config)

    def vector(self, vector: Vector) -> Array:
        if vector.pieces:
            return np.concatenate([self.vector(piece) for piece in vector.pieces])
        if not vector.name or UNSAVED_BIAS.fullmatch(vector.name):
            return np.full(vector.size, vector.offset, np.float32)
        stored, size = self._tensors.find(vector.name), vector.whole or vector.size
        values = self._tensors.read(
            vector.name, FLOATS, stored.shape if stored.count == size else (size,)
        )
        values = np.resize(widen(values).ravel()[vector.first :], vector.size)
        for name in vector.copies:
            if (self.vector(replace(vector, name=name, copies=())) != values).any():
                raise SetupError(f"{name} differs from {vector.name}, which is not supported.")
        return values + np.float32(vector.offset) if vector.offset else values

    def floats(self, matrix: Matrix, part: Part, start: int, stop: int) -> Array:
        stop = min(stop, part.outputs)
        if part.name.startswith(SLOT_PREFIX):
            return np.zeros((stop - start, matrix.inputs), np.float32)
        cut, layer = part.within(matrix.inputs), self._layer(matrix, part)
        if cut.transposed:
            rows = layer.floats(cut.row, cut.row + matrix.inputs)
            return np.ascontiguousarray(rows[:, cut.column + start : cut.column + stop].T)
        if not part.cut:
            return np.ascontiguousarray(layer.floats(start, stop))
        rows, step = np.array(cut.rows(start, stop)), max(WINDOW_BYTES // (2 * layer.inputs), 1)
        columns = slice(cut.column, cut.column + matrix.inputs)
        runs = (rows[first : first + step] for first in range(0, len(rows), step))
        pieces = (
            layer.floats(int(run[0]), int(run[-1]) + 1)[run - run[0], columns] for run in runs
        )
        return np.concatenate(list(pieces))

    def codes(self, matrix: Matrix, part: Part, start: int, stop: int) -> Codes:
        if matrix.form.on_load:
            return round_rows(self.floats(matrix, part, start, stop), matrix.form.code)
        cut, layer = part.within(matrix.inputs), self._layer(matrix, part)
        rows = cut.rows(start, min(stop, part.outputs))
        read = layer.codes(rows[0], rows[-1] + 1)
        if cut.run:
            read = Codes(*(values[np.subtract(rows, rows[0])] for values in vars(read).values()))
        order, columns = self._order(matrix), range(cut.column, cut.column + matrix.inputs)
        if matrix.form.shuffled:
            codes = read.codes.take(order, axis=1)
        else:
            codes = np.ascontiguousarray(read.codes[:, columns.start : columns.stop])
        groups = np.array(columns[:: matrix.form.group or matrix.inputs]) // layer.group
        return Codes(codes, read.scales.take(groups, axis=1), read.zeros.take(groups, axis=1))

    def order(self, matrix: Matrix) -> Array:
        return self._order(matrix)

    def _layer(self, matrix: Matrix, part: Part) -> Layer:
        scheme = self._format.scheme(part.name)
        return Layer(self._tensors, part.name, scheme, *part.within(matrix.inputs).shape)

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


def _warn_of_spare_layers(names: Iterable[str], fields: Json) -> None:
    """Layers that predict further tokens follow the last, and are meant to be left."""
    counts = (fields.get(f"num_{kind}_layers") for kind in ("hidden", "nextn_predict", "mtp"))
    depth = sum(count for count in counts if isinstance(count, int))
    spare = f"model.layers.{depth}.", f"encoder.layer.{depth}."
    if depth and any(name.startswith(spare) for name in names):
        log.warning(
            "The checkpoint has more layers than num_hidden_layers (%s), and the rest are unused. "
            "Is config.json this model's own?",
            fields.get("num_hidden_layers"),
        )


def open_source(folder: str | None, config: Json, seed: int = 0) -> Source:
    """The checkpoint in a folder, or random weights if there is none."""
    return DummySource(seed) if folder is None else Checkpoint(Path(folder), config)
