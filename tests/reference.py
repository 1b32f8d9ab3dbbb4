"""Every op in a few lines of float32 NumPy: the oracle that the real back ends are held to."""

import math

import numpy as np

from brim.ops.buffers import Buffer, Draw, Extent, KVCache, Span, TokenCache
from brim.ops.opset import operands
from brim.ops.parameters import Constant, Matrix, Stack, Vector

_BITS = np.arange(256)
_EXPONENT, _FRACTION = _BITS >> 3 & 15, (_BITS & 7) / 8
E4M3 = np.where(_EXPONENT, (1 + _FRACTION) * 2.0 ** (_EXPONENT - 7), _FRACTION * 2.0**-6)
E4M3 = np.where(_BITS & 127 == 127, np.nan, np.where(_BITS & 128, -E4M3, E4M3)).astype(np.float32)
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()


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
        table = {"fp8": E4M3, "fp4": E2M1}.get(form.code, np.arange(256))
        values = table[read.codes] - read.zeros[:, group]
        pieces.append(values.astype(np.float32) * read.scales[:, group])
    weight = np.vstack(pieces)
    return weight[:, np.argsort(source.order(matrix))] if form.shuffled else weight


def log_softmax(x):
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


_erf = np.vectorize(math.erf, otypes=[np.float32])
ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: x / 2 * (1 + _erf(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "tanh": np.tanh,
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
}


def _best(scores, count):
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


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

    def __init__(self, recording, blocks, communicate=None):
        self.limits, self.communicate = recording.limits, communicate
        self.extents = dict.fromkeys(Extent, 0) | {Extent.SEATS: self.limits.rows(Extent.SEATS)}
        self.buffers, self.caches, self.weights, self.biases = {}, {}, {}, {}
        ops = [op for program in recording.programs for op in program.ops]
        used = [x for op in ops for x in operands(op)]
        used += [x for program in recording.programs for x in (*program.inputs, *program.results)]
        used += [matrix for x in used if isinstance(x, Stack) for matrix in x.matrices]
        self.operands = list(dict.fromkeys(used))
        for x in self.operands:
            if isinstance(x, Buffer):
                kind = "float32" if x.kind == "activation" else x.kind
                self.buffers[x] = np.zeros((self.limits.rows(x.rows), x.width), kind)
            elif isinstance(x, KVCache):  # NaN shows up a read of what was never written
                held = self.limits.rows(Extent.GROUP_BLOCKS) if x.transient else blocks
                slots = held * self.limits.block_size
                shapes = (slots, x.heads, x.key_dim), (slots, x.heads, x.value_dim)
                self.caches[x] = [np.full(shape, np.nan, np.float32) for shape in shapes]
            elif isinstance(x, TokenCache):
                self.caches[x] = np.zeros(blocks * self.limits.block_size, np.int32)

    def load(self, source, progress=lambda done, total: None):
        for done, x in enumerate(self.operands, 1):
            if isinstance(x, Constant):
                self.weights[x] = np.array(x.values, np.float32)
            elif isinstance(x, Vector):
                self.weights[x] = np.array(source.vector(x))
            elif isinstance(x, Matrix):
                self.weights[x] = dense(source, x)
                if x.bias:
                    self.biases[x] = np.concatenate([source.vector(p.bias) for p in x.parts])
            progress(done, len(self.operands))

    def reload(self, stack, index, source):
        self.weights[stack.matrices[index]] = dense(source, stack.matrices[index])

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
        if norm.bias:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * self.weights[norm.gain]
        return x + self.weights[norm.bias] if norm.bias else x

    def _product(self, x, matrix, activation=None, addend=0, scale=1):
        y = (x @ self.weights[matrix].T + self.biases.get(matrix, 0) + addend) * scale
        if not matrix.gated:
            return ACTIVATIONS[activation](y)
        gate, up = np.split(y, 2, axis=1)
        if activation == "clamped":
            return ACTIVATIONS["quick_gelu"](np.minimum(gate, 7)) * (up.clip(-7, 7) + 1)
        return ACTIVATIONS[activation or "silu"](gate) * up

    def _slots(self, batch, table, length):
        blocks, offsets = np.divmod(np.arange(length), self.limits.block_size)
        return self.buffers[batch.tables][table + blocks, 0] * self.limits.block_size + offsets

    def _embed(self, op):
        tokens, slots = self[op.batch.tokens][:, 0].copy(), self[op.batch.slots][:, 0]
        tokens[tokens < 0] = self[op.batch.latest][~tokens[tokens < 0], 0]
        self.caches[op.batch.history][slots[slots >= 0]] = tokens[slots >= 0]
        own = tokens < op.table.outputs
        self[op.out][:] = self.weights[op.table][tokens * own] * op.scale
        if op.supplied:
            self[op.out][~own] = self.buffers[op.supplied][tokens[~own] - op.table.outputs]

    def _addrows(self, op):
        self[op.out][:] += self.weights[op.table][self[op.ids][:, op.column]]

    def _linear(self, op):
        x = self.buffers[op.x][self[op.rows][:, 0]] if op.rows else self[op.x]
        addend = self[op.addend] if op.addend else 0
        y = self._product(self._norm(x, op.norm), op.weight, op.activation, addend, op.scale)
        self[op.out][:] = self[op.out] + y if op.accumulate else y

    def _blend(self, op):
        x = self[op.x]
        if op.norm:
            x = self._norm(x.reshape(-1, op.norm.gain.size), op.norm).reshape(x.shape)
        x = x * ACTIVATIONS[op.activation](self[op.gate]) if op.gate else x
        x = self[op.base] + x if op.base else x
        x = (x - self.weights.get(op.centre, 0)) * self.weights.get(op.gain, 1) * op.scale
        self[op.out][:] = x.clip(*map(self.weights.get, op.bounds)) if op.bounds else x

    def _perhead(self, op):
        matrices, pieces = op.weights.matrices, []
        for head, matrix in zip(np.split(self[op.x], len(matrices), axis=1), matrices, strict=True):
            pieces += self._product(head[:, : matrix.inputs], matrix), head[:, matrix.inputs :]
        self[op.out][:] = np.hstack(pieces)

    def _route(self, op):
        logits, how = self[op.logits], op.routing
        scores = np.exp(log_softmax(logits)) if how.score == "softmax" else sigmoid(logits)
        ranked = scores + (self.weights[how.bias] if how.bias else 0)
        groups = ranked.reshape(len(logits), how.groups, op.logits.width // how.groups)
        worth = np.sort(groups)[..., -how.group_top :].sum(-1)
        closed = np.ones(worth.shape, bool)
        np.put_along_axis(closed, _best(worth, how.chosen_groups), False, axis=1)
        ranked = np.where(closed[..., None], -np.inf, groups).reshape(logits.shape)
        self[op.out.experts][:] = experts = _best(ranked, how.chosen)
        weights = np.take_along_axis(scores, experts, axis=1)
        total = weights.sum(-1, keepdims=True) + 1e-20 if how.normalise else 1
        gains = self.weights[how.gains][experts] if how.gains else 1
        self[op.out.weights][:] = weights / total * how.scale * gains

    def _experts(self, op):
        x, total = self._norm(self[op.x], op.norm), np.zeros_like(self[op.out])
        routes = self[op.routes.experts].T - op.first, self[op.routes.weights].T
        for numbers, weights in zip(*routes, strict=True):
            for i in set(numbers.tolist()) & set(range(len(op.up.matrices))):
                rows, up, down = numbers == i, op.up.matrices[i], op.down.matrices[i]
                inner = self._product(x[rows], up, op.gate)
                total[rows] += weights[rows, None] * self._product(inner, down)
        self[op.out][:] = self[op.out] + total if op.accumulate else total

    def _collective(self, op):
        self.communicate(op, [self[buffer] for buffer in op.buffers])

    def _angles(self, op):
        axes = self.weights[op.axes].astype(int) if op.axes else [0]
        angles = self[op.positions][:, axes].astype(np.float32) * self.weights[op.frequencies]
        self[op.out][:] = np.hstack([np.cos(angles), np.sin(angles)]) * op.scale

    def _gather(self, op):
        rows = self[op.rows] if op.rows else np.arange(len(self[op.out]))[:, None]
        values = self._norm(self.buffers[op.source][np.maximum(rows, 0)], op.norm)
        width = rows.shape[1] * op.source.width
        self[op.out][:, :width] = np.where(rows[..., None] < 0, 0, values).reshape(-1, width)

    def _scatter(self, op):
        self.buffers[op.out][self[op.rows][:, 0], : op.x.width] = self[op.x][:, : op.out.width]

    def _rotate(self, x, angles):
        if angles is None:
            return x
        cos, sin = np.split(self[angles][:, None], 2, axis=-1)
        a, b, rest = np.split(x, [angles.width // 2, angles.width], axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    def _plain_heads(self, op):
        cache = op.cache
        q, k, v = np.split(self[op.qkv], np.cumsum([op.heads, cache.heads]) * cache.key_dim, axis=1)
        q = self._rotate(
            self._norm(q.reshape(-1, op.heads, cache.key_dim), op.query_norm), op.angles
        )
        if not op.stores:
            return q, None, None
        k = self._norm(k.reshape(-1, cache.heads, cache.key_dim), op.key_norm)
        v = self._norm(v.reshape(-1, cache.heads, cache.value_dim), op.value_norm)
        return q, self._rotate(k, op.angles), v

    def _latent_heads(self, op):
        split = op.cache.value_dim
        q = self[op.qkv].reshape(-1, op.heads, op.cache.key_dim).copy()
        k = self[op.latents][:, None].copy()
        k[..., :split] = self._norm(k[..., :split], op.key_norm)
        halves = np.r_[split : op.cache.key_dim : 2, split + 1 : op.cache.key_dim : 2]
        for x in (q, k):
            x[..., halves] = self._rotate(x[..., halves], op.angles)
        return q, k, k[..., :split]

    def _attention(self, op):
        cache, (keys, values), slots = op.cache, self.caches[op.cache], self[op.batch.slots][:, 0]
        q, k, v = self._latent_heads(op) if cache.latent else self._plain_heads(op)
        if op.stores:
            keys[slots[slots >= 0]], values[slots[slots >= 0]] = k[slots >= 0], v[slots >= 0]

        shared = np.arange(op.heads) // (op.heads // cache.heads)
        for span in map(Span._make, self[op.batch.spans].tolist()):
            rows = slice(span.first_row, span.first_row + span.rows)
            behind = np.arange(span.length - span.rows, span.length)[:, None] - range(span.length)
            ahead = self[op.ahead][rows] if op.ahead else 0 if op.causal else np.inf
            seen = (-ahead <= behind) & (behind < (cache.window or np.inf))
            held = self._slots(op.batch, span.table, span.length)[seen.any(axis=0)]
            scores = q[rows].transpose(1, 0, 2) @ keys[held][:, shared].transpose(1, 2, 0)
            scores *= op.scale
            scores = np.where(seen[:, seen.any(axis=0)], scores, -np.inf)
            sinks = self.weights[op.sinks][:, None, None] if op.sinks else -np.inf
            scores = np.dstack([scores, np.full_like(scores[..., :1], sinks)])
            shares = np.exp(log_softmax(scores))[..., :-1]
            mixed = shares @ values[held][:, shared].transpose(1, 0, 2)
            self[op.out][rows] = mixed.transpose(1, 0, 2).reshape(span.rows, op.out.width)

    def _recurrences(self, op):
        """Each span's rows, and its state, to be updated in place."""
        states = self.buffers[op.state]
        for span, (read, write) in zip(self[op.batch.spans], self[op.batch.states], strict=True):
            states[write] = states[read] if read >= 0 else 0
            yield range(span[0], span[0] + span[1]), states[write]

    def _convolve(self, op):
        kernel = self.weights[op.kernel].reshape(op.x.width, -1).T
        for rows, state in self._recurrences(op):
            x = np.vstack([state.reshape(-1, op.x.width), self[op.x][rows]])
            total = sum(tap * x[j : j + len(rows)] for j, tap in enumerate(kernel))
            self[op.out][rows], state[:] = ACTIVATIONS["silu"](total), x[len(rows) :].ravel()

    def _delta(self, op):
        heads, keys = op.rate.size, op.key_heads * op.key_dim
        q, k, v = np.split(self[op.qkv], [keys, 2 * keys], axis=1)
        q, k = (
            x.reshape(-1, op.key_heads, 1, op.key_dim).repeat(heads // op.key_heads, 1)
            for x in (q, k)
        )
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        b, a = np.split(self[op.gates], 2, axis=1)
        decay = np.exp(-np.exp(self.weights[op.rate]) * np.logaddexp(0, a + self.weights[op.bias]))
        for rows, flat in self._recurrences(op):
            state = flat.reshape(heads, op.key_dim, -1)
            for row in rows:
                state *= decay[row, :, None, None]
                error = v[row].reshape(heads, 1, -1) - k[row] @ state
                state += k[row].transpose(0, 2, 1) * error * sigmoid(b[row, :, None, None])
                self[op.out][row] = (q[row] @ state).ravel() / op.key_dim**0.5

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
