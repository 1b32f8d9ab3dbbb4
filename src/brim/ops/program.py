"""A program is a list of ops, and `Ops` is what a model calls to write one."""

from dataclasses import dataclass

from brim.ops.buffers import (
    Batch,
    Buffer,
    KVCache,
)
from brim.ops.opset import (
    Activation,
    Angles,
    Attention,
    Embed,
    Gather,
    Linear,
    Op,
    Scatter,
)
from brim.ops.parameters import Constant, Matrix, Norm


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

    def linear(
        self,
        x: Buffer,
        weight: Matrix,
        *,
        rows: Buffer | None = None,
        norm: Norm | None = None,
        scale: float = 1.0,
        activation: Activation | None = None,
        residual: Buffer | None = None,
        precise: bool = False,
    ) -> Buffer:
        """`residual` is updated in place and returned. A `precise` result is float32."""
        width = weight.outputs // 2 if weight.gated else weight.outputs
        out = residual or Buffer((rows or x).rows, width, "float32" if precise else "activation")
        assert (x.width, out.width) == (weight.inputs, width)
        accumulate = residual is not None
        self.recorded.append(Linear(x, rows, norm, weight, scale, accumulate, out, activation))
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
        self, source: Buffer, rows: Buffer, norm: Norm | None = None, width: int = 0
    ) -> Buffer:
        """A `width` beyond what is gathered is left undefined."""
        out = Buffer(rows.rows, width or rows.width * source.width)
        self.recorded.append(Gather(source, rows, norm, out))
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
        soft_cap: float | None = None,
    ) -> Buffer:
        assert qkv.width == (heads + cache.heads) * cache.key_dim + cache.heads * cache.value_dim
        out = Buffer(qkv.rows, heads * cache.value_dim)
        self.recorded.append(
            Attention(
                qkv, batch, cache, heads, scale, angles, query_norm, key_norm, causal, soft_cap, out
            )
        )
        return out
