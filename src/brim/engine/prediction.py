"""Drafts from a checkpoint's multi-token-prediction head, which is run after every step."""

from collections.abc import Iterable
from itertools import chain, repeat

import numpy as np

from brim.engine.draws import Tile
from brim.engine.rows import body_inputs
from brim.engine.runner import Launched
from brim.engine.scheduler import Chunk
from brim.engine.sequence import Sequence
from brim.ops.backend import Arrays, Backend
from brim.ops.recorder import Recording

_USUAL_CHANCES = 0.8, 0.65  # of a draft's first token, and of each later one
_LEARNING = 0.05
_HOPE = 0.001  # of the way back to those, each step: so a head that has failed is tried again


class Prediction:
    lockstep = True  # the next step would overwrite the hidden states

    def __init__(self, backend: Backend, recording: Recording) -> None:
        assert recording.predictor
        self._backend, self._recording, self._predictor = backend, recording, recording.predictor
        self._chances = list(_USUAL_CHANCES)
        self._rows: dict[Sequence, int] = {}  # of the hidden state that gave each one's last token

    def learn(self, step: Launched) -> None:
        """Fill the layer's cache for the step's positions, as the token after each is now known."""
        batch, self._rows, first = self._recording.batch, {}, 0
        tokens = np.roll(step.inputs[batch.tokens], -1)
        for chunk in step.chunks:
            known = chunk.sequence.tokens
            if (following := min(chunk.stop, len(known) - 1)) > chunk.start:
                tokens[row := first + following - 1 - chunk.start] = known[following]
                if not chunk.sequence.ended:
                    self._rows[chunk.sequence] = row
            first += chunk.stop - chunk.start
            if chunk.samples > 1 and not chunk.sequence.ended:
                self._note(chunk.samples - 1, chunk.stop - following)
        places = {buffer: step.inputs[buffer] for buffer in (batch.positions, batch.slots)}
        self._store(places, tokens, range(first))
        for grade, usual in enumerate(_USUAL_CHANCES):
            self._chances[grade] += _HOPE * (usual - self._chances[grade])

    def _note(self, drafted: int, wasted: int) -> None:
        accepted = drafted - wasted
        for at in range(min(accepted + 1, drafted)):
            self._chances[at > 0] += _LEARNING * ((at < accepted) - self._chances[at > 0])

    def chances(self, sequence: Sequence, price: float) -> Iterable[float]:
        return chain(self._chances[:1], repeat(self._chances[1]))

    def drafts(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A token for every sequence at a time, each from the layer's last hidden state."""
        recording, rows = self._recording, self._rows
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        while wanting := [each for each, draft in drafts.items() if len(draft) < counts[each]]:
            tile, chunks, tokens = Tile(recording.limits), [], []
            for row, sequence in enumerate(wanting):
                position = len(sequence.tokens) - 2 + len(drafts[sequence])
                chunks.append(Chunk(sequence, position, position + 1))
                tokens.append((drafts[sequence] or sequence.tokens)[-1])
                tile.guess(row, sequence, position + 1)
            self._store(body_inputs(recording, chunks), tokens, [rows[each] for each in wanting])
            wait = self._backend.run(self._predictor.programs[1], tile.inputs(recording.choices))
            guesses = wait()[recording.sampled][:, 0].tolist()
            for row, (sequence, token) in enumerate(zip(wanting, guesses, strict=True)):
                drafts[sequence].append(max(token, 0))
                rows[sequence] = row
        return drafts

    def _store(self, places: Arrays, tokens: Iterable[int], sources: Iterable[int]) -> None:
        predictor = self._predictor
        inputs = {buffer: places[buffer] for buffer in predictor.layer.inputs if buffer in places}
        inputs[self._recording.batch.tokens] = ids = np.asarray(tokens, np.int32)
        inputs[predictor.sources] = np.asarray(sources, np.int32)
        inputs[predictor.nowhere] = np.full_like(ids, -1)
        self._backend.run(predictor.programs[0], inputs)

    def forget(self, sequence: Sequence) -> None:
        self._rows.pop(sequence, None)
