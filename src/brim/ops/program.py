"""A program is a list of ops, and `Ops` is what a model calls to write one."""

from dataclasses import dataclass

from brim.ops.buffers import Batch, Buffer, Extent, Kind, KVCache, Routes
from brim.ops.opset import (
    Activation,
    AddRows,
    Angles,
    Attention,
    Blend,
    Convolve,
    Delta,
    Embed,
    Experts,
    Gate,
    Gather,
    Linear,
    Op,
    PerHead,
    Route,
    Routing,
    Scatter,
)
from brim.ops.parameters import Constant, Matrix, Norm, Stack, Vector


@dataclass(frozen=True, eq=False)
class Program:
    """Ops that run with no Python between them. The host writes `inputs` and reads `results`."""

    ops: tuple[Op, ...]
    inputs: tuple[Buffer, ...]
    results: tuple[Buffer, ...] = ()


class Ops:
    """What a model calls. Each method notes one op of `opset` and returns its output."""

    def __init__(self) -> None:
        self.recorded: list[Op] = []

    def program(self, *inputs: Buffer, results: tuple[Buffer, ...] = ()) -> Program:
        """All that was recorded since the last program."""
        ops, self.recorded = tuple(self.recorded), []
        return Program(ops, inputs, results)

    def embed(
        self, batch: Batch, table: Matrix, scale: float = 1.0, supplied: Buffer | None = None
    ) -> Buffer:
        out = Buffer(batch.tokens.rows, table.inputs)
        self.recorded.append(Embed(batch, table, scale, supplied, out))
        return out

    def add_rows(self, x: Buffer, table: Matrix, ids: Buffer, column: int = 0) -> Buffer:
        """`x` is updated in place and returned."""
        self.recorded.append(AddRows(ids, column, table, x))
        return x

    def linear(
        self,
        x: Buffer,
        weight: Matrix,
        *,
        rows: Buffer | None = None,
        norm: Norm | None = None,
        scale: float = 1.0,
        activation: Activation | None = None,
        addend: Buffer | None = None,
        residual: Buffer | None = None,
        precise: bool = False,
    ) -> Buffer:
        """`residual` is updated in place and returned. A `precise` result is float32."""
        kind: Kind = "float32" if precise else "activation"
        out = residual or Buffer((rows or x).rows, weight.width, kind)
        assert (x.width, out.width) == (weight.inputs, weight.width)
        accumulate = residual is not None
        self.recorded.append(
            Linear(x, rows, norm, weight, scale, accumulate, out, activation, addend)
        )
        return out

    def blend(
        self,
        x: Buffer,
        *,
        norm: Norm | None = None,
        gate: Buffer | None = None,
        activation: Activation | None = None,
        base: Buffer | None = None,
        gain: Vector | None = None,
        scale: float = 1.0,
        centre: Vector | None = None,
        bounds: tuple[Vector, Vector] | None = None,
    ) -> Buffer:
        """`base`, or else `x`, is updated in place and returned."""
        out = base or x
        self.recorded.append(
            Blend(x, norm, gate, activation, base, gain, scale, out, centre, bounds)
        )
        return out

    def per_head(self, x: Buffer, weights: Stack) -> Buffer:
        heads, matrix = len(weights.matrices), weights.matrices[0]
        out = Buffer(x.rows, x.width + heads * (matrix.outputs - matrix.inputs))
        self.recorded.append(PerHead(x, weights, out))
        return out

    def route(self, logits: Buffer, routing: Routing) -> Routes:
        shape = logits.rows, routing.chosen
        out = Routes(Buffer(*shape, "int32"), Buffer(*shape, "float32"))
        self.recorded.append(Route(logits, routing, out))
        return out

    def experts(
        self,
        x: Buffer,
        routes: Routes,
        up: Stack,
        down: Stack,
        *,
        norm: Norm | None = None,
        residual: Buffer | None = None,
        gate: Gate | None = None,
    ) -> Buffer:
        out = residual or Buffer(x.rows, down.matrices[0].outputs)
        self.recorded.append(Experts(x, norm, routes, up, down, 0, residual is not None, out, gate))
        return out

    def angles(
        self,
        positions: Buffer,
        frequencies: Constant,
        scale: float = 1.0,
        axes: Constant | None = None,
    ) -> Buffer:
        out = Buffer(positions.rows, 2 * len(frequencies.values), "float32")
        self.recorded.append(Angles(positions, frequencies, scale, out, axes))
        return out

    def gather(
        self,
        source: Buffer,
        rows: Buffer | None,
        norm: Norm | None = None,
        width: int = 0,
        precise: bool = False,
    ) -> Buffer:
        """A `width` beyond what is gathered is left undefined."""
        kind: Kind = "float32" if precise else "activation"
        width = width or source.width * (rows.width if rows else 1)
        out = Buffer((rows or source).rows, width, kind)
        self.recorded.append(Gather(source, rows, norm, out))
        return out

    def norm(self, x: Buffer, norm: Norm, out: Buffer | None = None) -> Buffer:
        """For a result that is itself needed. Other ops take a `norm` of their input."""
        out = out or Buffer(x.rows, x.width)
        self.recorded.append(Gather(x, None, norm, out))
        return out

    def scatter(self, x: Buffer, rows: Buffer, out: Buffer) -> None:
        self.recorded.append(Scatter(x, rows, out))

    def attention(
        self,
        qkv: Buffer,
        batch: Batch,
        cache: KVCache,
        *,
        heads: int,
        scale: float,
        angles: Buffer | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        causal: bool = True,
        latents: Buffer | None = None,
        sinks: Vector | None = None,
        value_norm: Norm | None = None,
        stores: bool = True,
        ahead: Buffer | None = None,
    ) -> Buffer:
        stored = (
            0 if cache.latent or not stores else cache.heads * (cache.key_dim + cache.value_dim)
        )
        assert qkv.width == heads * cache.key_dim + stored
        out = Buffer(qkv.rows, heads * cache.value_dim)
        options = angles, query_norm, key_norm, causal, out
        variants = latents, sinks, value_norm, stores, ahead
        self.recorded.append(Attention(qkv, batch, cache, heads, scale, *options, *variants))
        return out

    def convolve(self, x: Buffer, batch: Batch, kernel: Vector) -> Buffer:
        out, state = (
            Buffer(x.rows, x.width),
            Buffer(Extent.STATES, kernel.size - x.width, "float32"),
        )
        self.recorded.append(Convolve(x, batch, kernel, state, out))
        return out

    def delta(
        self,
        qkv: Buffer,
        gates: Buffer,
        batch: Batch,
        *,
        key_heads: int,
        key_dim: int,
        rate: Vector,
        bias: Vector,
    ) -> Buffer:
        out = Buffer(qkv.rows, qkv.width - 2 * key_heads * key_dim)
        state = Buffer(Extent.STATES, key_dim * out.width, "float32")
        self.recorded.append(Delta(qkv, gates, batch, key_heads, key_dim, rate, bias, state, out))
        return out
