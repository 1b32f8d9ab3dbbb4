"""A device whose next token is a hash of what its cache holds, so any slip changes the answer."""

import zlib
from array import array
from dataclasses import replace
from random import Random

import numpy as np

from brim.engine.core import Engine
from brim.engine.messages import Media, Sampling
from brim.engine.speculation import Speculator
from brim.ops.arena import Tensor, place
from brim.ops.buffers import Buffer, Draw, Extent, KVCache, Limits, Span, TokenCache
from brim.ops.encoder import Patching, Tower
from brim.ops.parameters import Matrix, Part
from brim.ops.recorder import Lane, record

VOCAB = 5
DRAW = np.dtype([(name, kind) for name, kind in Draw.__annotations__.items()])
MERGE = 2  # a patch is one pixel, and a token is four


def next_token(history):
    return zlib.crc32(packed(history)) % VOCAB


def answer(prompt, sampling, media=()):
    tokens = list(prompt)
    for each in media:
        seen = look(each)
        tokens[each.start : each.start + len(seen)] = seen
    while len(tokens) < len(prompt) + sampling.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens[len(prompt) :]


def packed(tokens):
    return array("i", tokens).tobytes()


def limits_of(tokens=16, seqs=4, length=64, block=4, tile=4, media=0, snapshots=0):
    return Limits(tokens, seqs, length, 1, block, tile, VOCAB, media, MERGE**2, snapshots=snapshots)


def picture(start, down, across, seed):
    """`down` by `across` tokens of noise."""
    pixels = np.random.default_rng(seed).bytes(down * across * MERGE**2 * 3)
    key = repr((down, across, seed)).encode()
    return Media(start, key, down * MERGE, across * MERGE, [pixels], (0, 0, 0), (1, 1, 1))


def look(media):
    """What the toy tower makes of a picture: each patch is mixed with the whole picture."""
    red = np.frombuffer(media.frames[0], np.uint8)[::3].astype(int)
    mixed = (red + red.sum()).reshape(-1, MERGE, media.width // MERGE, MERGE)
    return [_merged(square) for square in mixed.transpose(0, 2, 1, 3).reshape(-1, MERGE**2)]


def _merged(patches):
    return VOCAB + zlib.crc32(packed(patches)) % 2**30


def _matrix(inputs, outputs):
    return Matrix((Part("any", outputs),), inputs)


class Block:
    cache, windowed = KVCache(1, 1, 1, transient=True), False

    def project(self, ops, x):
        return ops.linear(x, _matrix(1, 3))

    def attend(self, ops, qkv, batch):
        return ops.attention(qkv, batch, self.cache, heads=1, scale=1.0, causal=False)

    def finish(self, ops, mixed, x):
        return ops.linear(mixed, _matrix(1, 1), residual=x)


class Eye(Tower):
    blocks = (Block(),)

    def stem(self, ops, pixels, batch):
        return ops.linear(pixels, _matrix(3, 1))

    def merge(self, ops, patches):
        return ops.linear(ops.gather(patches, self.sources[0]), _matrix(MERGE**2, 1))


class Model:
    vocab_size = VOCAB
    tower = Eye(Patching(1, MERGE), 1)
    table = _matrix(1, VOCAB)

    state = Buffer(Extent.STATES, 1, "int32")

    def body(self, ops, batch):
        x = ops.embed(batch, self.table, supplied=batch.media)
        if batch.states:
            ops.scatter(x, batch.states, self.state)
        return x

    def head(self, ops, hidden, rows):
        return ops.linear(hidden, self.table, rows=rows, precise=True)


class Layout:
    """Only the cache has a size: an int32 for each slot."""

    alignment_bytes = block_unit = 1

    def block(self, cache, limits):
        return (
            {"tokens": Tensor((limits.block_size,), "int32")} if type(cache) is TokenCache else {}
        )

    def buffer(self, buffer, limits):
        return Tensor((limits.rows(buffer.rows) * (buffer is Model.state),), "int32")

    def parameter(self, *_):
        return {}

    scratch = parameter


class Device:
    """As on a GPU, a program may run long after it is started: here, once results are needed."""

    def __init__(self, limits, blocks, steps_in_flight=1, window=0, recurrent=False):
        """With a `window` it has two lanes. Those and its states are only checked."""
        self.recording = record(Model(), limits, recurrent=recurrent)
        if window:
            lanes = (Lane(window, Buffer(Extent.TOKENS), Buffer(Extent.BLOCKS)) for _ in range(2))
            self.recording = replace(self.recording, lanes=tuple(lanes))
        self.arena = place(self.recording, Layout())
        self.steps_in_flight = steps_in_flight
        self.computed = self.encoded = 0  # tokens
        self.cache = np.full(self.arena.size_bytes(blocks), 255, np.uint8)
        self._states, self._slots = np.split(
            self.cache.view(np.int32), [self.arena.size_bytes(0) // 4]
        )
        self._latest = [None] * limits.max_num_seqs
        self._queue, self._patches, self._keys, self._media = [], {}, {}, {}

    def rest(self):
        pass

    def run(self, program, inputs):
        for buffer, values in inputs.items():
            assert len(values) <= self.recording.limits.rows(buffer.rows), "more than was planned"
        results = {}
        self._queue.append((program, {b: values.copy() for b, values in inputs.items()}, results))

        def wait():
            while any(queued is results for *_, queued in self._queue):
                self._execute(*self._queue.pop(0))
            return results

        return wait

    def _execute(self, program, inputs, results):
        if program is self.recording.body:
            lists = {buffer: values.tolist() for buffer, values in inputs.items()}
            self._body(*(lists[buffer] for buffer in program.inputs[:5]))
            batch = self.recording.batch
            for number, lane in enumerate(self.recording.lanes, 2):
                self._look_back(
                    number, lane.window, lists[batch.spans], lists[lane.slots], lists[lane.tables]
                )
            if batch.states:
                self._recur(lists[batch.spans], lists[batch.states])
        elif program is self.recording.head:
            results |= self._head(inputs)
        else:
            self._encode(program, {buffer: values.tolist() for buffer, values in inputs.items()})

    def _encode(self, program, inputs):
        encoder, limits = self.recording.encoder, self.recording.limits
        batch, rows, size = encoder.batch, inputs[encoder.rows], limits.block_size
        assert max(rows) < limits.rows(Extent.MEDIA if program is encoder.merge else Extent.PATCHES)
        if program is encoder.stem:
            self._patches.update(
                zip(rows, (int(p[0]) for p in inputs[encoder.pixels]), strict=True)
            )
        elif program is encoder.merge:
            self.encoded += len(rows)
            for row, members in zip(rows, inputs[encoder.sources[0]], strict=True):
                self._media[row] = _merged([self._patches[member] for member in members])
        elif program is encoder.layers[0].store:
            assert max(inputs[batch.slots]) < limits.rows(Extent.GROUP_BLOCKS) * size
            self._keys.update(zip(inputs[batch.slots], map(self._patches.get, rows), strict=True))
        else:
            for span in map(Span._make, inputs[batch.spans]):
                blocks = inputs[batch.tables][span.table :]
                total = sum(
                    self._keys[blocks[i // size] * size + i % size] for i in range(span.length)
                )
                for row in rows[span.first_row : span.first_row + span.rows]:
                    self._patches[row] += total

    def _body(self, tokens, positions, slots, spans, tables):
        assert len(set(slots)) == len(slots)
        self.computed += len(tokens)
        for token, slot in zip(tokens, slots, strict=True):
            supplied = self._media[token - VOCAB] if token >= VOCAB else token
            self._slots[slot] = self._latest[~token] if token < 0 else supplied
        size, self._histories = self.recording.limits.block_size, []
        for span in map(Span._make, spans):
            blocks = tables[span.table :]
            history = self._slots[[blocks[i // size] * size + i % size for i in range(span.length)]]
            own = [row[0] for row in positions[span.first_row : span.first_row + span.rows]]
            assert own == list(range(span.length - span.rows, span.length))
            self._histories += [history[: position + 1] for position in own]

    def _look_back(self, number, window, spans, slots, tables):
        size = self.recording.limits.block_size
        self._slots[slots] = [history[-1] ^ number << 8 for history in self._histories]
        for span in map(Span._make, spans):
            seen = range(max(0, span.length - span.rows - window + 1), span.length)
            found = self._slots[[tables[span.table + i // size] * size + i % size for i in seen]]
            assert all(found ^ number << 8 == self._histories[span.first_row + span.rows - 1][seen])

    def _recur(self, spans, rows):
        """A state is a checksum of its tokens."""
        for span, (source, target) in zip(map(Span._make, spans), rows, strict=True):
            assert sum(target in pair for pair in rows) == 1
            history = self._histories[span.first_row + span.rows - 1]
            before = zlib.crc32(history[: span.length - span.rows]) >> 1
            assert before == (0 if source < 0 else self._states[source])
            self._states[target] = zlib.crc32(history) >> 1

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


def engine_for(limits, blocks, steps_in_flight=1, prefix_caching=True, stages=1, **layers):
    device = Device(limits, blocks, steps_in_flight, **layers)
    return Engine(device, device.recording, blocks, prefix_caching, stages=stages), device


class Oracle:
    """Drafts the toy's own tokens, each `right` with some chance."""

    lockstep = False

    def __init__(self, right):
        self._right, self._random = right, Random(0)

    def chances(self, sequence, price):
        return [1.0] * self._random.randrange(6)

    def truth(self, sequence, count):
        return answer(sequence.tokens, Sampling(count))

    def drafts(self, counts):
        return {
            sequence: [
                token if self._random.random() < self._right else sequence.tokens[-1]
                for token in self.truth(sequence, count)
            ]
            for sequence, count in counts.items()
        }

    def learn(self, _):
        pass

    forget = learn


class FreeRows:
    """In place of `Prices`, so that what is drafted does not depend on the clock."""

    def of(self, sequences):
        return 0.01

    def note(self, *_):
        pass


def draft_with(engine, proposer):
    engine._speculator = Speculator(proposer, 8, engine._recording.limits, engine._store)
    engine._speculator._prices = FreeRows()


def drain(engine):
    reports = []
    while engine.busy:
        reports.append(engine.step())
        assert len(reports) < 5000, "no progress"
    return reports


def answers(reports):
    """The tokens of each request and choice."""
    tokens = {}
    for output in (output for report in reports for output in report.outputs):
        tokens.setdefault((output.request, output.index), []).extend(output.tokens)
    return tokens
