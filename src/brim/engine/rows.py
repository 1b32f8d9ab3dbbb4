"""The index arrays of a step's body: a row for each token, and a span for each sequence."""

from array import array
from collections.abc import Iterable

import numpy as np

from brim.engine.scheduler import Chunk
from brim.ops.backend import Arrays
from brim.ops.buffers import Buffer, Span, round_up
from brim.ops.parameters import Array
from brim.ops.recorder import Recording


def heard_rows(recording: Recording) -> int:
    """How many of each sequence's first positions hold encoded sound."""
    listener = recording.listener
    return round_up(listener.rows, recording.limits.block_size) if listener else 0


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


def body_inputs(recording: Recording, chunks: list[Chunk]) -> dict[Buffer, Array]:
    batch, size = recording.batch, recording.limits.block_size
    axes = batch.positions.width
    tokens, positions, slots, spans, tables = (array("i") for _ in range(5))
    for chunk in chunks:
        sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
        spans.extend((len(tokens), stop - start, stop, len(tables)))
        blocks = sequence.blocks
        if stop - start == 1 and start >= sequence.prompt_length:
            known = sequence.tokens  # Decoding is most of the work, so it takes a short cut.
            tokens.append(known[start] if start < len(known) else ~sequence.seat)
            positions.fromlist([start + sequence.position_shift] * axes)
            slots.append(blocks[start // size] * size + start % size)
        else:
            tokens += _tokens(chunk, recording.limits.vocab_size)
            positions.extend(_positions(chunk, axes))
            slots.extend([blocks[at // size] * size + at % size for at in range(start, stop)])
        tables += blocks
    inputs: dict[Buffer, Array] = {
        batch.tokens: np.frombuffer(tokens, np.int32),
        batch.positions: np.frombuffer(positions, np.int32).reshape(len(tokens), -1),
        batch.slots: np.frombuffer(slots, np.int32),
        batch.spans: np.frombuffer(spans, np.int32).reshape(len(chunks), -1),
        batch.tables: np.frombuffer(tables, np.int32),
    }
    if recording.kinds:
        inputs[recording.kinds] = np.concatenate(list(map(_in_second_text, chunks)), dtype=np.int32)
    if recording.encoder and (ahead := recording.encoder.ahead):
        inputs[ahead] = np.concatenate(list(map(_rest_of_picture, chunks)))
    if routes := recording.adapters:
        chosen = np.array([chunk.sequence.adapter - 1 for chunk in chunks], np.int32)
        inputs[routes.experts] = chosen.repeat([chunk.stop - chunk.start for chunk in chunks])
        inputs[routes.weights] = np.ones(len(tokens), np.float32)
    if listener := recording.listener:  # One attention reads the sound's blocks, one the text's.
        heard, whole = heard_rows(recording), inputs[batch.spans]
        inputs[listener.spans] = whole.copy()
        inputs[listener.spans][:, Span._fields.index("length")] = listener.rows
        inputs[listener.slots] = np.full(len(tokens), -1, np.int32)
        inputs[batch.spans] = whole + np.array(Span(0, 0, -heard, heard // size), np.int32)
        inputs[batch.positions] = inputs[batch.positions] - heard
    return inputs


def first_output(recording: Recording, chunk: Chunk) -> int:
    """The first of a chunk's positions whose hidden state the body gives. The later ones follow."""
    if not recording.tail:
        return chunk.start
    return chunk.scored.start if chunk.scored else chunk.stop - (chunk.samples or 1)


def tail_inputs(recording: Recording, chunks: list[Chunk], inputs: Arrays) -> Arrays:
    if not (tail := recording.tail):
        return {}
    rows, spans, packed = array("i"), array("i"), array("i")
    wholes = inputs[recording.batch.spans].tolist()
    for chunk, (first_row, count, length, table) in zip(chunks, wholes, strict=True):
        wanted, stop = chunk.stop - first_output(recording, chunk), first_row + count
        spans.extend((stop - wanted, wanted, length, table))
        packed.extend((len(rows), wanted, length, table))
        rows.extend(range(stop - wanted, stop))
    numbers = np.frombuffer(rows, np.int32)
    return {
        tail.rows: numbers,
        tail.spans: np.frombuffer(spans, np.int32).reshape(len(chunks), -1),
        tail.packed_spans: np.frombuffer(packed, np.int32).reshape(len(chunks), -1),
        **{copy: inputs[whole][numbers] for whole, copy in tail.copies.items()},
    }


def _rest_of_picture(chunk: Chunk) -> Array:
    """For each row, how many of its picture's tokens follow it."""
    places = np.arange(chunk.start, chunk.stop, dtype=np.int32)
    rest = np.zeros_like(places)
    for picture in (supply.picture for supply in chunk.supplies):
        inside = (picture.media.start <= places) & (places < picture.stop)
        rest[inside] = picture.stop - 1 - places[inside]
    return rest


def _in_second_text(chunk: Chunk) -> Array:
    return np.arange(chunk.start, chunk.stop) >= (chunk.sequence.second or chunk.stop)
