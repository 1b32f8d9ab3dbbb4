"""Runs a recording's programs directly, a text to a step, with no scheduler."""

import numpy as np

from brim.engine.draws import Tile
from brim.models import build_model, record_model
from brim.ops.buffers import Limits, Span, ceil_div
from brim.weights.source import open_source
from tests.models.scoring import BLOCK, make_backend
from tests.tiny import read_config


class Direct:
    def __init__(self, folder, backend, rows=256, task=None, change=lambda recording: recording):
        config = read_config(folder)
        self.model = build_model(config, task=task)
        limits = Limits(rows, 1, 2 * rows, 0, BLOCK, rows, self.model.vocab_size)
        self.recording = change(record_model(self.model, limits))
        self.blocks = np.arange(ceil_div(2 * rows, BLOCK), dtype=np.int32)[::-1].copy()
        self.backend = make_backend(backend, self.recording, len(self.blocks))
        self.backend.load(open_source(str(folder), config), lambda done, total: None)

    def body(self, tokens, more=(), skipped_blocks=0):
        batch, at = self.recording.batch, np.arange(len(tokens), dtype=np.int32)
        inputs = {
            batch.tokens: np.array(tokens, np.int32),
            batch.positions: at,
            batch.slots: self.blocks[skipped_blocks + at // BLOCK] * BLOCK + at % BLOCK,
            batch.spans: np.array([Span(0, len(at), len(at), skipped_blocks)], np.int32),
            batch.tables: self.blocks,
        }
        self.backend.run(self.recording.body, inputs | dict(more))

    def vectors(self, rows):
        recording = self.recording
        inputs = {recording.choices.rows: np.array(rows, np.int32)}
        return self.backend.run(recording.head, inputs)()[recording.vectors]

    def scores(self, tokens):
        """Of each token but the first, after `body`."""
        recording, tile = self.recording, Tile(self.recording.limits)
        for row, token in enumerate(tokens[1:]):
            tile.score(row, token, 0)
        results = self.backend.run(recording.head, tile.inputs(recording.choices))()
        return results[recording.scores.logprobs][:, 0]
