"""Encodes a window of sound into the first blocks of a sequence."""

from collections.abc import Sequence

import numpy as np

from brim.ops.backend import Backend
from brim.ops.buffers import Span, ceil_div
from brim.ops.recorder import Recording


def listen(backend: Backend, recording: Recording, mel: bytes, blocks: Sequence[int]) -> None:
    """`mel` is float32 [frames, bins]."""
    listener, batch, size = recording.listener, recording.batch, recording.limits.block_size
    assert listener
    frames = np.frombuffer(mel, np.float32).reshape(2 * listener.rows, -1)
    padded = np.pad(frames, ((1, 1), (0, 0)))
    windows = np.hstack([padded[:-2], frames, padded[2:]])
    rows = np.arange(listener.rows, dtype=np.int32)
    table = np.array(blocks[: ceil_div(len(rows), size)], np.int32)
    places = {batch.slots: table[rows // size] * size + rows % size, batch.tables: table}
    sound = {
        listener.even: windows[::2],
        listener.odd: windows[1::2],
        listener.previous: rows - 1,
        batch.positions: rows,
        batch.spans: np.array([Span(0, len(rows), len(rows), 0)], np.int32),
    }
    backend.run(listener.encode, places | sound)
    backend.run(listener.store, places)
