"""The op set. A fusion is an op's argument: no pass looks for them in a recorded program."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import Literal, TypeAlias

from brim.ops.buffers import Batch, Buffer, Choices, KVCache, Routes, Scores, TokenCache
from brim.ops.parameters import Constant, Matrix, Norm, Parameter, Stack, Vector

Activation: TypeAlias = Literal["gelu", "gelu_tanh", "quick_gelu", "tanh", "silu", "sigmoid"]
# A gated matrix gives f(a) * b, where f is silu unless another is named. gpt-oss's "clamped" gives
# quick_gelu(min(a, 7)) * (clip(b, -7, 7) + 1).
Gate: TypeAlias = Activation | Literal["clamped"]


@dataclass(frozen=True, eq=False)
class Embed:
    """out = table[token] * scale. Each token is also noted in its slot of `batch.history`.

    An id of `table.outputs + i` takes row i of `supplied` as it is: a picture's patch, say.
    With nothing supplied, it is embedded as token 0.
    """

    batch: Batch
    table: Matrix  # of floats, as in `AddRows`
    scale: float
    supplied: Buffer | None
    out: Buffer


@dataclass(frozen=True, eq=False)
class AddRows:
    """out += table[ids[:, column]]: learned positions, or the kinds of tokens."""

    ids: Buffer
    column: int
    table: Matrix
    out: Buffer


@dataclass(frozen=True, eq=False)
class Linear:
    """out = (norm(x[rows]) @ weight.T + bias + addend) * scale, then the gate or `activation`.

    With `accumulate`, that is added to what `out` holds: a residual connection.
    """

    x: Buffer
    rows: Buffer | None
    norm: Norm | None
    weight: Matrix
    scale: float
    accumulate: bool
    out: Buffer
    activation: Activation | None = None
    addend: Buffer | None = None  # [rows, weight.outputs]


@dataclass(frozen=True, eq=False)
class Blend:
    """out = clip((base + norm(x) * activation(gate) - centre) * gain * scale), of those given.

    `norm` takes each run of its own size alone. A `gate` of width 1 is for the whole row. `out` may
    be `x` or `base`.
    """

    x: Buffer
    norm: Norm | None
    gate: Buffer | None
    activation: Activation | None
    base: Buffer | None
    gain: Vector | None
    scale: float
    out: Buffer
    centre: Vector | None = None
    bounds: tuple[Vector, Vector] | None = None  # each column's least and most; may be infinite


@dataclass(frozen=True, eq=False)
class PerHead:
    """A row of `x`, and of `out`, is as many equal heads as there are matrices.

    Each head's first values are multiplied by its matrix, and any others follow unchanged.
    """

    x: Buffer
    weights: Stack
    out: Buffer


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose experts. Of equals, the one with the lower number wins."""

    chosen: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    bias: Vector | None = None  # added to the scores that choose, not to those that weigh
    groups: int = 1  # equal runs of experts, of which only the best `chosen_groups` are open
    chosen_groups: int = 1
    group_top: int = 1  # a group counts as the sum of its best one or two
    normalise: bool = False  # whether the chosen scores are divided by their sum
    scale: float = 1.0
    gains: Vector | None = None  # each expert's own, which multiplies its weight last


@dataclass(frozen=True, eq=False)
class Route:
    logits: Buffer  # float32
    routing: Routing
    out: Routes


@dataclass(frozen=True, eq=False)
class Experts:
    """out = the sum of weight * down[i](up[i](norm(x))) over a row's routes, in their order.

    Matrix i belongs to expert `first + i`; a route to any other number adds nothing. `up` may be
    gated. With `accumulate` the sum is added to `out`. Either way, `out` may be `x`.
    """

    x: Buffer
    norm: Norm | None
    routes: Routes
    up: Stack
    down: Stack
    first: int
    accumulate: bool
    out: Buffer
    gate: Gate | None = None


@dataclass(frozen=True, eq=False)
class Collective:
    """Ranks exchange the rows that are in use of some buffers, in place.

    A back end only hands them to its `Communicate`, to which `kind` says what to do.
    """

    kind: str
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Angles:
    """out = [cos(a), sin(a)] * scale, where a = position * frequencies in float32.

    Each frequency takes the column of `positions` that `axes` names, or else the first.
    """

    positions: Buffer
    frequencies: Constant
    scale: float
    out: Buffer
    axes: Constant | None = None


@dataclass(frozen=True, eq=False)
class Gather:
    """Row i of `out` starts with norm(source[j]) for each j in rows[i], end to end.

    A negative j gives zeros. With no `rows`, j is i.
    """

    source: Buffer
    rows: Buffer | None
    norm: Norm | None
    out: Buffer


@dataclass(frozen=True, eq=False)
class Scatter:
    """out[rows[i]] = as much of x[i] as fits."""

    x: Buffer
    rows: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class Attention:
    """Store the step's keys and values, then attend to the cache. May overwrite `qkv`.

    A row of `qkv` is all query heads, all key heads, then all value heads. Queries and keys are
    normed head by head, then their first `angles.width` values are rotated, the first half
    against the second. Every key is stored before any is read, so a sequence may use blocks
    that another fills in the same step. Rows outside every span are only stored.

    With a latent cache, `qkv` holds only queries and `latents` the keys of its one head. Then
    `key_norm` covers a key's first `value_dim`, and the rest are rotated, in adjacent pairs.
    """

    qkv: Buffer
    batch: Batch
    cache: KVCache
    heads: int
    scale: float
    angles: Buffer | None
    query_norm: Norm | None
    key_norm: Norm | None
    causal: bool  # if not, a query sees all of its span's keys
    out: Buffer
    latents: Buffer | None = None
    sinks: Vector | None = None  # for each head, one more score in its softmax, with no value
    value_norm: Norm | None = None
    stores: bool = True  # if not, `qkv` holds only queries, and an earlier op fills the cache
    # [TOKENS] how many later rows of its span a causal query sees too. Its window does not move.
    # Within a span, a row's number plus this never falls.
    ahead: Buffer | None = None


@dataclass(frozen=True, eq=False)
class Convolve:
    """out[t] = silu(sum of kernel[:, j] * x[t - taps + 1 + j]), each column alone, over a span.

    Rows before a span's first come from its state: the last `taps - 1` of `x`, oldest first.
    """

    x: Buffer
    batch: Batch
    kernel: Vector  # [x.width, taps]
    state: Buffer  # [STATES, (taps - 1) * x.width] float32
    out: Buffer


@dataclass(frozen=True, eq=False)
class Delta:
    """The gated delta rule. Each value head has a state S, [key_dim, value_dim]. For each row:

        S *= exp(-exp(rate) * softplus(a + bias))
        S += outer(k, (v - k @ S) * sigmoid(b))
        out = q @ S / sqrt(key_dim)

    A row of `qkv` is `key_heads` queries, as many keys, then the values; neighbouring value heads
    share a key head. Each query and key is first divided by sqrt(its sum of squares + 1e-6).
    """

    qkv: Buffer
    gates: Buffer  # float32: b for each value head, then a
    batch: Batch
    key_heads: int
    key_dim: int
    rate: Vector
    bias: Vector
    state: Buffer  # [STATES, value heads * key_dim * value_dim] float32
    out: Buffer


@dataclass(frozen=True, eq=False)
class Sample:
    """Choose a token for each row, leaving `logits` as they are.

    In order: the mask, edits, the repetition penalty, the other two penalties, temperature,
    min-p, top-k, top-p. Ties at a cut-off are kept. The token is the first at which the running
    sum of probabilities passes `uniform`, or -1 if the row has a NaN or nothing is allowed; then
    `batch.latest` receives 0.
    """

    logits: Buffer
    batch: Batch
    choices: Choices
    out: Buffer


@dataclass(frozen=True, eq=False)
class Score:
    """Fill `out` for the rows whose draw asks for log-probabilities and whose token is not -1."""

    logits: Buffer
    choices: Choices
    tokens: Buffer
    out: Scores


Op: TypeAlias = (
    Embed
    | AddRows
    | Linear
    | Blend
    | PerHead
    | Route
    | Experts
    | Collective
    | Angles
    | Gather
    | Scatter
    | Attention
    | Convolve
    | Delta
    | Sample
    | Score
)
Operand: TypeAlias = Buffer | KVCache | TokenCache | Parameter


def operands(node: object) -> Iterator[Operand]:
    """Everything in memory that an op, or a group of buffers, refers to."""
    for value in vars(node).values():
        if isinstance(value, Operand):
            yield value
        elif isinstance(value, tuple):
            yield from value
        elif is_dataclass(value):
            yield from operands(value)
