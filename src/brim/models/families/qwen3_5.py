"""Qwen3.5: most layers keep a fixed state by the gated delta rule, and the rest gate attention."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from brim.errors import SetupError
from brim.models.attention import GroupedAttention
from brim.models.decoder import Decoder, Layer
from brim.models.families.qwen import QWEN3
from brim.models.families.qwen_vl import Qwen3Tower
from brim.models.feedforward import Dense, Mixture, gated_pair
from brim.models.scope import Scope
from brim.models.settings import Settings
from brim.ops.buffers import Batch, Buffer
from brim.ops.encoder import Tower
from brim.ops.parameters import Cut, Matrix, Vector
from brim.ops.program import Ops
from brim.weights.fields import Json, Size
from brim.weights.formats import Format


class Qwen35Settings(Settings, frozen=True):
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Size = 4
    attn_output_gate: Literal[True] = True
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=8)] = 4
    linear_key_head_dim: Annotated[int, Meta(gt=0, le=256)] = 128
    linear_value_head_dim: Annotated[int, Meta(gt=0, le=256)] = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    shared_expert_intermediate_size: Size = 512

    def recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval > 0


class _GatedDelta:
    def __init__(self, s: Qwen35Settings, layer: Scope) -> None:
        at, hidden, heads = layer / "linear_attn", s.hidden_size, s.linear_num_value_heads
        self.key_heads, self.key_dim = s.linear_num_key_heads, s.linear_key_head_dim
        if heads % self.key_heads:
            raise SetupError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
        values = heads * s.linear_value_head_dim
        width = 2 * self.key_heads * self.key_dim + values
        self.norm = layer.norm("input_layernorm", hidden)
        self.qkv = at.matrix(hidden, {"in_proj_qkv": width})
        self.kernel = Vector(at.path("conv1d.weight"), width * s.linear_conv_kernel_dim)
        b, a = (at.floats(f"in_proj_{name}", heads, hidden) for name in "ba")
        self.gates = Matrix(b.parts + a.parts, hidden)
        self.rate, self.bias = Vector(at.path("A_log"), heads), Vector(at.path("dt_bias"), heads)
        self.out_norm = replace(at, gain_offset=0).norm("norm", s.linear_value_head_dim)
        self.out_gate = at.matrix(hidden, {"in_proj_z": values})
        self.out = at.matrix(values, {"out_proj": hidden})

    def __call__(self, ops: Ops, x: Buffer, batch: Batch, angles: Buffer) -> Buffer:
        mixed = ops.delta(
            ops.convolve(ops.linear(x, self.qkv, norm=self.norm), batch, self.kernel),
            ops.linear(x, self.gates, norm=self.norm, precise=True),
            batch,
            key_heads=self.key_heads,
            key_dim=self.key_dim,
            rate=self.rate,
            bias=self.bias,
        )
        gate = ops.linear(x, self.out_gate, norm=self.norm)
        return ops.blend(mixed, norm=self.out_norm, gate=gate, activation="silu")


class _GatedAttention(GroupedAttention):
    """In `q_proj`, each head's queries are followed by its gate."""

    def __init__(self, s: Settings, layer: Scope, index: int) -> None:
        super().__init__(s, layer, index)
        if s.attention_bias:
            raise SetupError("attention_bias is not supported in Qwen3.5.")
        both, *rest = self.qkv.parts
        shape = 2 * both.outputs, s.hidden_size
        queries, gate = (replace(both, cut=Cut(shape, run=s.head_size, phase=i)) for i in (0, 1))
        self.gate = replace(self.qkv, parts=(gate,))
        self.qkv = replace(self.qkv, parts=(queries, *rest))

    def __call__(
        self, ops: Ops, x: Buffer, batch: Batch, angles: Buffer, ahead: Buffer | None = None
    ) -> Buffer:
        mixed = super().__call__(ops, x, batch, angles, ahead)
        return ops.blend(mixed, gate=ops.linear(x, self.gate, norm=self.norm), activation="sigmoid")


class _GatedMixture(Mixture):
    """Its shared expert has a weight of its own for each token."""

    def __init__(self, s: Qwen35Settings, layer: Scope) -> None:
        super().__init__(s, layer)
        inner = s.shared_expert_intermediate_size
        self.pair = gated_pair(layer / "mlp.shared_expert", s.hidden_size, inner)
        self.weight = layer.floats("mlp.shared_expert_gate", 1, s.hidden_size)

    def __call__(self, ops: Ops, x: Buffer) -> Buffer:
        inner = ops.linear(x, self.pair[0], norm=self.norm)
        weight = ops.linear(x, self.weight, norm=self.norm, precise=True)
        inner = ops.blend(inner, gate=weight, activation="sigmoid")
        return ops.linear(inner, self.pair[1], residual=super().__call__(ops, x))


class Qwen35(Decoder):
    fields, recurrent = Qwen35Settings, True
    settings: Qwen35Settings

    def layer(self, at: Scope, index: int) -> Layer:
        s = self.settings
        return Layer(
            _GatedDelta(s, at) if s.recurrent(index) else _GatedAttention(s, at, index),
            _GatedMixture(s, at) if s.experts else Dense(s, at),
        )


def _tower(config: Json, stored: Format, out_width: int) -> Tower | None:
    return (
        Qwen3Tower(config, stored, out_width, tapped=False) if config.get("vision_config") else None
    )


_QWEN3_5 = (
    replace(QWEN3, stem="Qwen3_5", decoder=Qwen35)
    .sees(_tower)
    .assumes(num_key_value_heads=4, head_dim=256, partial_rotary_factor=0.25)
    .always(multimodal_rope="interleaved", mrope_section=(11, 11, 10))
    .always(use_sliding_window=False, partial_rope=True, gain_offset=1.0)
)

FAMILIES = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": (
        _QWEN3_5.called("Qwen3_5Moe")
        .reads(num_experts=256, moe_intermediate_size=512)
        .assumes(num_key_value_heads=2, num_experts_per_tok=8)
        .always(norm_topk_prob=True, intermediate_size=1)  # it has no dense layer
    ),
}
