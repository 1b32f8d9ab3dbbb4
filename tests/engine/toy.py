"""A device whose next token is a hash of what its cache holds, so any slip changes the answer."""

import zlib
from array import array

import numpy as np

from brim.ops.buffers import Draw, Limits, Span
from brim.ops.parameters import Matrix, Part
from brim.ops.recorder import record

VOCAB = 5
DRAW = np.dtype([(name, kind) for name, kind in Draw.__annotations__.items()])


def next_token(history):
    return zlib.crc32(bytes(history)) % VOCAB


def answer(prompt, sampling):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + sampling.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens[len(prompt) :]


def packed(tokens):
    return array("i", tokens).tobytes()


def limits_of(tokens=16, seqs=4, length=64, block=4, tile=4):
    return Limits(tokens, seqs, length, 1, block, tile, VOCAB)


class Model:
    vocab_size = VOCAB
    tower = None
    table = Matrix((Part("table", VOCAB),), 1)

    def body(self, ops, batch):
        return ops.embed(batch, self.table)

    def head(self, ops, hidden, rows):
        return ops.linear(hidden, self.table, rows=rows, precise=True)


class Device:
    def __init__(self, limits, blocks, steps_in_flight=1):
        self.recording = record(Model(), limits)
        self.steps_in_flight = steps_in_flight
        self.computed = 0
        self._cache = [None] * blocks * limits.block_size
        self._latest = [None] * limits.max_num_seqs

    def rest(self):
        pass

    def run(self, program, inputs):
        for buffer, values in inputs.items():
            assert len(values) <= self.recording.limits.rows(buffer.rows), "more than was planned"
        if program is self.recording.body:
            self._body(*(inputs[buffer].tolist() for buffer in program.inputs))
            return dict
        results = self._head(inputs)
        return lambda: results

    def _body(self, tokens, positions, slots, spans, tables):
        assert len(set(slots)) == len(slots)
        self.computed += len(tokens)
        for token, slot in zip(tokens, slots, strict=True):
            self._cache[slot] = self._latest[~token] if token < 0 else token
        size, self._histories = self.recording.limits.block_size, []
        for span in map(Span._make, spans):
            blocks = tables[span.table :]
            history = [self._cache[blocks[i // size] * size + i % size] for i in range(span.length)]
            own = [row[0] for row in positions[span.first_row : span.first_row + span.rows]]
            assert own == list(range(span.length - span.rows, span.length))
            self._histories += [history[: position + 1] for position in own]

    def _head(self, inputs):
        choices, scores = self.recording.choices, self.recording.scores
        likeliest = [next_token(self._histories[row]) for row in inputs[choices.rows]]
        draws = inputs[choices.draws].view(DRAW)[:, 0]
        chosen = np.where(draws["forced"] < 0, likeliest, draws["forced"]).astype(np.int32)
        for seat, token in zip(draws["seat"], chosen.tolist(), strict=True):
            if seat >= 0:
                self._latest[seat] = token
        tokens = np.stack([chosen, likeliest], axis=1).astype(np.int32)
        return {
            self.recording.sampled: chosen[:, None],
            scores.tokens: tokens,
            scores.logprobs: np.zeros(tokens.shape, np.float32),
            scores.ranks: np.ones((len(tokens), 1), np.int32),
        }
