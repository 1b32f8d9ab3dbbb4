"""Launches a scheduled step on any back end: index arrays in, tokens and scores out."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from brim.engine.draws import Tile, edits_for
from brim.engine.encoding import encode
from brim.engine.messages import Logprobs
from brim.engine.scheduler import Chunk
from brim.ops.backend import Arrays, Backend
from brim.ops.buffers import Buffer
from brim.ops.parameters import Array
from brim.ops.recorder import Recording


class Launched:
    """A step in flight. Its rows are each chunk's scored positions, then that chunk's samples."""

    def __init__(self, backend: Backend, recording: Recording, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self._recording = recording
        if recording.encoder:
            fresh = [supply for chunk in chunks for supply in chunk.supplies if supply.fresh]
            encode(backend, recording.encoder, recording.limits, fresh)
        backend.run(recording.body, _indices(recording, chunks))
        self._waits: list[Callable[[], Arrays]] = [
            backend.run(recording.head, tile.inputs(recording.choices))
            for tile in _tiles(recording, chunks)
        ]

    @cached_property
    def _tiles(self) -> list[Arrays]:
        return [wait() for wait in self._waits]

    def _joined(self, buffer: Buffer) -> Array:
        return np.concatenate([tile[buffer] for tile in self._tiles])

    def tokens(self) -> list[int]:
        """Waits for the device."""
        sampled = self._recording.sampled
        return [token for tile in self._tiles for token in tile[sampled][:, 0].tolist()]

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


def _tokens(chunk: Chunk, vocab_size: int) -> "array[int]":
    sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
    tokens = sequence.tokens[start:stop]
    if (unknown := stop - len(sequence.tokens)) > 0:
        tokens.extend(sequence.drafts[:unknown] or [~sequence.seat])
    for supply in chunk.supplies:
        first = supply.picture.media.start
        for at in range(max(start, first), min(stop, supply.picture.stop)):
            tokens[at - start] = vocab_size + supply.rows[at - first]
    return tokens


def _positions(chunk: Chunk, axes: int) -> Iterable[int]:
    sequence = chunk.sequence
    if axes == 1 and not sequence.positions:
        return range(chunk.start, chunk.stop)
    given = array("i", sequence.positions[4 * axes * chunk.start : 4 * axes * chunk.stop])
    rest = range(chunk.start + len(given) // axes, chunk.stop)
    return [*given, *(at + sequence.position_shift for at in rest for _ in range(axes))]


def _indices(recording: Recording, chunks: list[Chunk]) -> Arrays:
    batch, size = recording.batch, recording.limits.block_size
    axes = batch.positions.width
    tokens, positions, slots, spans, tables = (array("i") for _ in range(5))
    for chunk in chunks:
        sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
        spans.extend((len(tokens), stop - start, stop, len(tables)))
        blocks = sequence.blocks
        if stop - start == 1 and start >= sequence.prompt_length and not sequence.drafts:
            known = sequence.tokens  # Decoding is most of the work, so it takes a short cut.
            tokens.append(known[start] if start < len(known) else ~sequence.seat)
            positions.fromlist([start + sequence.position_shift] * axes)
            slots.append(blocks[start // size] * size + start % size)
        else:
            tokens += _tokens(chunk, recording.limits.vocab_size)
            positions.extend(_positions(chunk, axes))
            slots.extend([blocks[at // size] * size + at % size for at in range(start, stop)])
        tables += blocks
    return {
        batch.tokens: np.frombuffer(tokens, np.int32),
        batch.positions: np.frombuffer(positions, np.int32).reshape(len(tokens), -1),
        batch.slots: np.frombuffer(slots, np.int32),
        batch.spans: np.frombuffer(spans, np.int32).reshape(len(chunks), -1),
        batch.tables: np.frombuffer(tables, np.int32),
    }


def _tiles(recording: Recording, chunks: list[Chunk]) -> Iterator[Tile]:
    tile, row, table = Tile(recording.limits), 0, 0
    for chunk in chunks:
        sequence = chunk.sequence
        for position in (*chunk.scored, *range(chunk.stop - chunk.samples, chunk.stop)):
            scoring = position < sequence.prompt_length - 1
            edits = {} if scoring else edits_for(sequence, position)
            if not tile.fits(len(edits)):
                yield tile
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
        yield tile
