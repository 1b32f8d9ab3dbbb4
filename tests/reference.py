"""Every op in a few lines of float32 NumPy: the oracle that the real back ends are held to."""

import numpy as np

from brim.ops.buffers import Buffer, Draw, Extent, KVCache, Span, TokenCache
from brim.ops.opset import operands
from brim.ops.parameters import Constant, Matrix, Vector

_BITS = np.arange(256)
_EXPONENT, _FRACTION = _BITS >> 3 & 15, (_BITS & 7) / 8
E4M3 = np.where(_EXPONENT, (1 + _FRACTION) * 2.0 ** (_EXPONENT - 7), _FRACTION * 2.0**-6)
E4M3 = np.where(_BITS & 127 == 127, np.nan, np.where(_BITS & 128, -E4M3, E4M3)).astype(np.float32)


def as_float32(values):
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def dense(source, matrix):
    """A matrix as float32 [outputs, inputs]. `int10` is the CPU's own, and is left unrounded."""
    form = matrix.form
    if form.code in ("float", "int10"):
        return np.vstack([as_float32(source.floats(matrix, p, 0, p.outputs)) for p in matrix.parts])
    group = np.arange(matrix.inputs) // (form.group or matrix.inputs)
    pieces = []
    for part in matrix.parts:
        read = source.codes(matrix, part, 0, part.outputs)
        values = E4M3[read.codes] if form.code == "fp8" else read.codes - read.zeros[:, group]
        pieces.append(values.astype(np.float32) * read.scales[:, group])
    weight = np.vstack(pieces)
    return weight[:, np.argsort(source.order(matrix))] if form.shuffled else weight


def log_softmax(x):
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def read_draws(rows):
    """Rows of int64 as `Draw`s, whose float fields are those bits as float64."""
    kinds = [type(default) for default in Draw()]
    return [
        Draw(*(f if kind is float else i for kind, i, f in zip(kinds, *views, strict=True)))
        for views in zip(rows.tolist(), rows.view(np.float64).tolist(), strict=True)
    ]


class ReferenceBackend:
    """`buffers` holds each buffer whole, [limit, width]; `caches` is by slot."""

    steps_in_flight = 1

    def __init__(self, recording, blocks):
        self.limits = recording.limits
        self.extents = dict.fromkeys(Extent, 0) | {Extent.SEATS: self.limits.rows(Extent.SEATS)}
        self.buffers, self.caches, self.weights, self.biases = {}, {}, {}, {}
        ops = [op for program in recording.programs for op in program.ops]
        used = [x for op in ops for x in operands(op)]
        used += [x for program in recording.programs for x in (*program.inputs, *program.results)]
        self.operands = list(dict.fromkeys(used))
        slots = blocks * self.limits.block_size
        for x in self.operands:
            if isinstance(x, Buffer):
                kind = "float32" if x.kind == "activation" else x.kind
                self.buffers[x] = np.zeros((self.limits.rows(x.rows), x.width), kind)
            elif isinstance(x, KVCache):  # NaN shows up a read of what was never written
                shapes = (slots, x.heads, x.key_dim), (slots, x.heads, x.value_dim)
                self.caches[x] = [np.full(shape, np.nan, np.float32) for shape in shapes]
            elif isinstance(x, TokenCache):
                self.caches[x] = np.zeros(slots, np.int32)

    def load(self, source, progress=lambda done, total: None):
        for done, x in enumerate(self.operands, 1):
            if isinstance(x, Constant):
                self.weights[x] = np.array(x.values, np.float32)
            elif isinstance(x, Vector):
                self.weights[x] = np.array(source.vector(x))
            elif isinstance(x, Matrix):
                self.weights[x] = dense(source, x)
                if x.bias:
                    biases = [source.vector(Vector(f"{p.name}.bias", p.outputs)) for p in x.parts]
                    self.biases[x] = np.concatenate(biases)
            progress(done, len(self.operands))

    def run(self, program, inputs):
        self.extents |= {buffer.rows: 0 for buffer in program.inputs}
        for buffer, values in inputs.items():
            self.extents[buffer.rows] = len(values)
            self.buffers[buffer][: len(values)] = np.reshape(values, (-1, buffer.width))
        with np.errstate(all="ignore"):
            for op in program.ops:
                getattr(self, f"_{type(op).__name__.lower()}")(op)
        results = {buffer: self[buffer].copy() for buffer in program.results}
        return lambda: results

    def rest(self):
        pass

    def __getitem__(self, buffer):
        """The rows in use."""
        return self.buffers[buffer][: self.extents[buffer.rows]]

    def _norm(self, x, norm):
        if norm is None:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * self.weights[norm.gain]

    def _slots(self, batch, table, length):
        blocks, offsets = np.divmod(np.arange(length), self.limits.block_size)
        return self.buffers[batch.tables][table + blocks, 0] * self.limits.block_size + offsets

    def _embed(self, op):
        tokens, slots = self[op.batch.tokens][:, 0].copy(), self[op.batch.slots][:, 0]
        tokens[tokens < 0] = self[op.batch.latest][~tokens[tokens < 0], 0]
        self.caches[op.batch.history][slots[slots >= 0]] = tokens[slots >= 0]
        own = tokens < op.table.outputs
        self[op.out][own] = self.weights[op.table][tokens[own]] * op.scale
        if not own.all():
            self[op.out][~own] = self.buffers[op.supplied][tokens[~own] - op.table.outputs]

    def _linear(self, op):
        x = self.buffers[op.x][self[op.rows][:, 0]] if op.rows else self[op.x]
        y = self._norm(x, op.norm) @ self.weights[op.weight].T
        y = (y + self.biases.get(op.weight, 0)) * op.scale
        if op.weight.gated:
            gate, up = np.split(y, 2, axis=1)
            y = gate / (1 + np.exp(-gate)) * up
        self[op.out][:] = self[op.out] + y if op.accumulate else y

    def _angles(self, op):
        angles = self[op.positions].astype(np.float32) * self.weights[op.frequencies]
        self[op.out][:] = np.hstack([np.cos(angles), np.sin(angles)]) * op.scale

    def _rotate(self, x, angles):
        if angles is None:
            return x
        cos, sin = np.split(self[angles][:, None], 2, axis=-1)
        a, b, rest = np.split(x, [angles.width // 2, angles.width], axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    def _attention(self, op):
        cache, (keys, values), slots = op.cache, self.caches[op.cache], self[op.batch.slots][:, 0]
        q, k, v = np.split(self[op.qkv], np.cumsum([op.heads, cache.heads]) * cache.key_dim, axis=1)
        q = self._norm(q.reshape(-1, op.heads, cache.key_dim), op.query_norm)
        k = self._norm(k.reshape(-1, cache.heads, cache.key_dim), op.key_norm)
        q, k = self._rotate(q, op.angles), self._rotate(k, op.angles)
        keys[slots[slots >= 0]] = k[slots >= 0]
        values[slots[slots >= 0]] = v.reshape(-1, cache.heads, cache.value_dim)[slots >= 0]

        shared = np.arange(op.heads) // (op.heads // cache.heads)
        for span in map(Span._make, self[op.batch.spans].tolist()):
            rows = slice(span.first_row, span.first_row + span.rows)
            behind = np.arange(span.length - span.rows, span.length)[:, None] - range(span.length)
            seen = (behind < (cache.window or np.inf)) & ((behind >= 0) | (not op.causal))
            held = self._slots(op.batch, span.table, span.length)[seen.any(axis=0)]
            scores = q[rows].transpose(1, 0, 2) @ keys[held][:, shared].transpose(1, 2, 0)
            scores *= op.scale
            if op.soft_cap:
                scores = np.tanh(scores / op.soft_cap) * op.soft_cap
            shares = np.exp(log_softmax(np.where(seen[:, seen.any(axis=0)], scores, -np.inf)))
            mixed = shares @ values[held][:, shared].transpose(1, 0, 2)
            self[op.out][rows] = mixed.transpose(1, 0, 2).reshape(span.rows, op.out.width)

    def _sample(self, op):
        for row, draw in enumerate(read_draws(self[op.choices.draws])):
            token = draw.forced if draw.forced >= 0 else choose(self.edited(op, row, draw), draw)
            self[op.out][row] = token
            if draw.seat >= 0:
                self[op.batch.latest][draw.seat] = max(token, 0)

    def edited(self, op, row, draw):
        """A row of a `Sample`'s logits after its mask, edits and penalties."""
        x = self[op.logits][row].copy()
        if draw.mask >= 0:
            octets = self.buffers[op.choices.masks][draw.mask].view(np.uint8)
            allowed = np.unpackbits(octets, bitorder="little")[: len(x)]
            x[(allowed == 0) & ~np.isnan(x)] = -np.inf
        edits = slice(draw.first_edit, draw.first_edit + draw.edits)
        tokens = self.buffers[op.choices.edit_tokens][edits, 0]
        x[tokens] += self.buffers[op.choices.edit_values][edits, 0]

        history = self.caches[op.batch.history][self._slots(op.batch, draw.table, draw.length)]
        seen, penalty = history[history < len(x)], draw.repetition_penalty
        x[seen] = np.where(x[seen] > 0, x[seen] / penalty, x[seen] * penalty)
        counts = np.bincount(history[draw.prompt_length :], minlength=len(x))[: len(x)]
        return x - counts * draw.frequency_penalty - (counts > 0) * draw.presence_penalty

    def _score(self, op):
        for row, draw in enumerate(read_draws(self[op.choices.draws])):
            logits, token = self[op.logits][row], self[op.tokens][row, 0]
            if draw.logprobs >= 0 and token != -1:
                tokens = [token, *np.argsort(-logits, kind="stable")[: draw.logprobs]]
                self[op.out.tokens][row, : len(tokens)] = tokens
                self[op.out.logprobs][row, : len(tokens)] = log_softmax(logits)[tokens]
                self[op.out.ranks][row] = 1 + (logits > logits[token]).sum()


def probabilities(logits, draw):
    """Edited logits after temperature, min-p, top-k and top-p."""
    p = np.exp(log_softmax(logits.astype(np.float64) / draw.temperature))
    p[p < draw.min_p * p.max()] = 0
    if 0 < draw.top_k < len(p):
        p[p < np.sort(p)[-draw.top_k]] = 0
    if draw.top_p < 1:
        falling = np.sort(p)[::-1]
        p[p < falling[np.argmax(falling.cumsum() >= draw.top_p * falling.cumsum()[-1])]] = 0
    return p / p.sum()


def choose(logits, draw):
    if np.isnan(logits).any() or logits.max() == -np.inf:
        return -1
    if draw.temperature == 0:
        return int(logits.argmax())
    running = probabilities(logits, draw).cumsum()
    return int(np.argmax(running > draw.uniform * running[-1]))
