"""What vision towers share, with one another and with Whisper."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from msgspec import Struct

from brim.ops.buffers import Batch, Buffer, KVCache
from brim.ops.opset import Activation
from brim.ops.parameters import Constant, Matrix, Norm
from brim.ops.program import Ops
from brim.weights.fields import Json, Positive, read_fields

WHERE = "vision_config in config.json"
Fields = TypeVar("Fields")


def vision_fields(config: Json, kind: type[Fields]) -> Fields:
    return read_fields(config.get("vision_config") or {}, kind, WHERE)


class AxialRope(Struct):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive | None = None


@dataclass(frozen=True)
class PatchRope:
    """RoPE by a patch's place: half of a head's pairs turn with each of two `axes`."""

    head_size: int
    theta: float
    axes: tuple[int, int] = 0, 1

    def angles(self, ops: Ops, batch: Batch) -> Buffer:
        pairs = self.head_size // 4
        frequencies = tuple(self.theta ** (-pair / pairs) for pair in range(pairs))
        axes = tuple(axis for axis in self.axes for _ in frequencies)
        return ops.angles(batch.positions, Constant(frequencies * 2), axes=Constant(axes))


@dataclass(frozen=True)
class PlainBlock:
    """A layer that norms the inputs of its attention and of its MLP."""

    attention_norm: Norm
    qkv: Matrix
    out: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix
    activation: Activation | None
    cache: KVCache
    rope: PatchRope | None = None
    windowed: bool = False

    def project(self, ops: Ops, x: Buffer) -> Buffer:
        return ops.linear(x, self.qkv, norm=self.attention_norm)

    def attend(self, ops: Ops, qkv: Buffer, batch: Batch, causal: bool = False) -> Buffer:
        angles = self.rope.angles(ops, batch) if self.rope else None
        heads, scale = self.cache.heads, self.cache.key_dim**-0.5
        return ops.attention(
            qkv, batch, self.cache, heads=heads, scale=scale, angles=angles, causal=causal
        )

    def finish(self, ops: Ops, mixed: Buffer, x: Buffer) -> Buffer:
        return self.feed(ops, ops.linear(mixed, self.out, residual=x))

    def feed(self, ops: Ops, x: Buffer) -> Buffer:
        inner = ops.linear(x, self.up, norm=self.mlp_norm, activation=self.activation)
        return ops.linear(inner, self.down, residual=x)
