"""Launches a scheduled step on any back end: index arrays in, tokens and scores out."""

from array import array
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from brim.engine.draws import Tile, logprob_counts
from brim.engine.encoding import encode
from brim.engine.listening import listen
from brim.engine.messages import Logprobs
from brim.engine.rows import body_inputs, first_output, tail_inputs
from brim.engine.scheduler import Chunk
from brim.ops.backend import Arrays, Backend
from brim.ops.buffers import Buffer, Extent
from brim.ops.parameters import Array
from brim.ops.recorder import Recording


class Launched:
    """A step in flight. Its rows are each chunk's scored positions, then that chunk's samples."""

    def __init__(
        self, backend: Backend, recording: Recording, chunks: list[Chunk], more: Arrays
    ) -> None:
        """`more` is those of the body's inputs that the store gives."""
        self.chunks = chunks
        self._recording = recording
        if recording.encoder:
            fresh = [supply for chunk in chunks for supply in chunk.supplies if supply.fresh]
            encode(backend, recording.encoder, recording.limits, fresh)
        for sequence in (chunk.sequence for chunk in chunks) if recording.listener else ():
            if sequence.listens:
                listen(backend, recording, sequence.mel, sequence.blocks)
                sequence.listens = False
        self.inputs = {**body_inputs(recording, chunks), **more}
        self.inputs |= tail_inputs(recording, chunks, self.inputs)
        self._wait_body = backend.run(recording.body, self.inputs)
        self._waits: list[Callable[[], Arrays]] = []
        self._draws: list[Array] = []
        for inputs in (_vector_tiles if recording.vectors else _logit_tiles)(recording, chunks):
            self._waits.append(backend.run(recording.head, inputs))
            if not recording.vectors:
                self._draws.append(inputs[recording.choices.draws])

    def _joined(self, buffer: Buffer, width: int | None = None) -> Array:
        return np.concatenate([wait()[buffer][:, :width] for wait in self._waits])

    def tokens(self) -> list[int]:
        """Waits for the device. Once a step is committed, other threads may write to its blocks."""
        tiles = [wait() for wait in self._waits or [self._wait_body]]
        if self._recording.vectors or not self._waits:
            return []
        return [token for tile in tiles for token in tile[self._recording.sampled].ravel().tolist()]

    @cached_property
    def vectors(self) -> Array:
        assert self._recording.vectors
        return self._joined(self._recording.vectors)

    @cached_property
    def _scores(self) -> tuple[Array, Array, Array, list[bool]]:
        """Each row's tokens and values, in order; its rank; and whether it has a NaN."""
        scores, counts = self._recording.scores, logprob_counts(np.concatenate(self._draws))
        width = 1 + int(counts.max())
        tokens, values = self._joined(scores.tokens, width), self._joined(scores.logprobs, width)
        unasked = np.arange(width) > counts[:, None]
        if width > 2:
            keys = tokens[:, 1:], -values[:, 1:], unasked[:, 1:]
            order = np.arange(len(counts))[:, None], 1 + np.lexsort(keys)
            tokens[:, 1:], values[:, 1:] = tokens[order], values[order]
        broken: list[bool] = np.any(np.isnan(values) & ~unasked, axis=1).tolist()
        return tokens, values, self._joined(scores.ranks), broken

    def logprobs(self, first: int, rows: int, count: int) -> Logprobs | None:
        """The scores of some rows, or None if the model's arithmetic broke down in one of them."""
        tokens, values, ranks, broken = self._scores
        if any(broken[own := slice(first, first + rows)]):
            return None
        part = own, slice(1 + count)
        return Logprobs(tokens[part].tobytes(), values[part].tobytes(), ranks[own].tobytes())


def _vector_tiles(recording: Recording, chunks: list[Chunk]) -> Iterator[Arrays]:
    rows, row = array("i"), 0
    for chunk in chunks:
        shift = row - first_output(recording, chunk)
        rows.extend(range(shift + chunk.scored.start, shift + chunk.scored.stop))
        row = shift + chunk.stop
    height = recording.limits.rows(Extent.OUTPUTS)
    for at in range(0, len(rows), height):
        yield {recording.choices.rows: np.array(rows[at : at + height], np.int32)}


def _logit_tiles(recording: Recording, chunks: list[Chunk]) -> Iterator[Arrays]:
    tile, first, table = Tile(recording.limits), 0, 0
    for chunk in chunks:
        sequence, first = chunk.sequence, first - first_output(recording, chunk)
        for position in chunk.scored:
            token, count = sequence.tokens[position + 1], sequence.sampling.prompt_logprobs or 0
            while not tile.score(first + position, token, count):
                yield tile.inputs(recording.choices)
                tile = Tile(recording.limits)
        for position in range(chunk.stop - chunk.samples, chunk.stop):
            while not tile.sample(first + position, sequence, position, table):
                yield tile.inputs(recording.choices)
                tile = Tile(recording.limits)
        first += chunk.stop
        table += len(sequence.blocks)
    if tile.rows:
        yield tile.inputs(recording.choices)
