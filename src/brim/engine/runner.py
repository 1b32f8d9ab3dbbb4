"""Launches a scheduled step on any back end: index arrays in, tokens and scores out."""

from array import array
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from brim.engine.draws import Tile, edits_for
from brim.engine.encoding import encode
from brim.engine.listening import listen
from brim.engine.messages import Logprobs
from brim.engine.rows import body_inputs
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
        self._wait_body = backend.run(recording.body, self.inputs)
        tiles = (_vector_tiles if recording.vectors else _tiles)(recording, chunks)
        self._waits = [backend.run(recording.head, inputs) for inputs in tiles]

    @cached_property
    def _tiles(self) -> list[Arrays]:
        if not self._waits:  # Once a step is committed, other threads may write to its blocks.
            self._wait_body()
        return [wait() for wait in self._waits]

    def _joined(self, buffer: Buffer) -> Array:
        return np.concatenate([tile[buffer] for tile in self._tiles])

    def tokens(self) -> list[int]:
        """Waits for the device."""
        tiles, sampled = self._tiles, self._recording.sampled
        if self._recording.vectors:
            return []
        return [token for tile in tiles for token in tile[sampled][:, 0].tolist()]

    @cached_property
    def vectors(self) -> Array:
        assert self._recording.vectors
        return self._joined(self._recording.vectors)

    @cached_property
    def _scores(self) -> tuple[Array, Array, Array]:
        scores = self._recording.scores
        return (
            self._joined(scores.tokens),
            self._joined(scores.logprobs),
            self._joined(scores.ranks),
        )

    def logprobs(self, first: int, rows: int, count: int) -> Logprobs | None:
        """The scores of some rows, or None if the model's arithmetic broke down in one of them."""
        tokens, values, ranks = (a[first : first + rows, : 1 + count] for a in self._scores)
        if np.isnan(values).any():
            return None
        if count > 1:
            order = np.arange(rows)[:, None], 1 + np.lexsort((tokens[:, 1:], -values[:, 1:]))
            tokens[:, 1:], values[:, 1:] = tokens[order], values[order]
        return Logprobs(tokens.tobytes(), values.tobytes(), ranks.tobytes())


def _vector_tiles(recording: Recording, chunks: list[Chunk]) -> Iterator[Arrays]:
    rows, row = array("i"), 0
    for chunk in chunks:
        rows.extend(
            range(row + chunk.scored.start - chunk.start, row + chunk.scored.stop - chunk.start)
        )
        row += chunk.stop - chunk.start
    height = recording.limits.rows(Extent.OUTPUTS)
    for at in range(0, len(rows), height):
        yield {recording.choices.rows: np.array(rows[at : at + height], np.int32)}


def _tiles(recording: Recording, chunks: list[Chunk]) -> Iterator[Arrays]:
    tile, row, table = Tile(recording.limits), 0, 0
    for chunk in chunks:
        sequence = chunk.sequence
        for position in (*chunk.scored, *range(chunk.stop - chunk.samples, chunk.stop)):
            scoring = position < sequence.prompt_length - 1
            edits = {} if scoring else edits_for(sequence, position)
            if not tile.fits(len(edits)):
                yield tile.inputs(recording.choices)
                tile = Tile(recording.limits)
            at = row + position - chunk.start
            if scoring:
                tile.score(
                    at, sequence.tokens[position + 1], sequence.sampling.prompt_logprobs or 0
                )
            else:
                tile.sample(at, sequence, position, table, edits)
        row += chunk.stop - chunk.start
        table += len(sequence.blocks)
    if tile.rows:
        yield tile.inputs(recording.choices)
