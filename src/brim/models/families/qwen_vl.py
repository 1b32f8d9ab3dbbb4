"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: towers for any size, and positions in time, row and column."""

import math
from dataclasses import replace
from typing import Literal

from msgspec import Struct, field

from brim.errors import SetupError
from brim.models.families.qwen import EXPERTS, QWEN2, QWEN3
from brim.models.feedforward import gated_pair
from brim.models.scope import Scope, activation, head_size
from brim.models.vision import WHERE, AxialRope, PatchRope, PlainBlock, vision_fields
from brim.ops.buffers import Batch, Buffer, Extent, KVCache
from brim.ops.encoder import Patching, Tower
from brim.ops.parameters import Cut, Matrix, Part
from brim.ops.program import Ops
from brim.weights.fields import Depth, Json, Positive, Size
from brim.weights.formats import Format

_Pair = tuple[Matrix, Matrix]
_LINEARS = "linear_fc1", "linear_fc2"


def _pair(at: Scope, names: tuple[str, str], inputs: int, inner: int, outputs: int) -> _Pair:
    return at.matrix(inputs, {names[0]: inner}), at.matrix(inner, {names[1]: outputs})


class _Fields(Struct):
    depth: Depth = 32
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Size = 14
    spatial_merge_size: Size = 2
    temporal_patch_size: Literal[1, 2] = 2
    rope_parameters: AxialRope | None = None


class _Qwen2Fields(_Fields):
    hidden_size: Size = field(default=1280, name="embed_dim")
    mlp_ratio: Positive = 4
    hidden_act: str = "quick_gelu"

    def mlp(self, at: Scope) -> _Pair:
        width = self.hidden_size
        return _pair(at, ("fc1", "fc2"), width, max(int(width * self.mlp_ratio), 1), width)


class _Qwen25Fields(_Fields):
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    hidden_act: Literal["silu", "swish"] = "silu"
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    def mlp(self, at: Scope) -> _Pair:
        return gated_pair(at, self.hidden_size, self.intermediate_size, unit=0)


class _Qwen3Fields(_Fields):
    depth: Depth = 27
    patch_size: Size = 16
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    def mlp(self, at: Scope) -> _Pair:
        return _pair(at, _LINEARS, self.hidden_size, self.intermediate_size, self.hidden_size)


class _Tower(Tower):
    position_axes = 3
    merger_names = "ln_q", ("mlp.0", "mlp.2")

    def __init__(
        self, v: _Qwen2Fields | _Qwen25Fields | _Qwen3Fields, root: Scope, out_width: int
    ) -> None:
        patching = Patching(v.patch_size, v.spatial_merge_size, v.temporal_patch_size)
        super().__init__(patching, out_width)
        width, size = v.hidden_size, head_size(v.hidden_size, v.num_heads, 4)
        cache = KVCache(v.num_heads, size, size, transient=True)
        rope = PatchRope(size, (v.rope_parameters or AxialRope()).rope_theta or 10_000)
        self.patches = root.floats("patch_embed.proj", width, patching.values)
        self.blocks = [
            PlainBlock(
                at.norm("norm1", width),
                at.matrix(width, {"attn.qkv": 3 * width}),
                at.matrix(width, {"attn.proj": width}),
                at.norm("norm2", width),
                *v.mlp(at / "mlp"),
                activation(v.hidden_act),
                cache,
                rope,
                windowed=isinstance(v, _Qwen25Fields) and i not in v.fullatt_block_indexes,
            )
            for i in range(v.depth)
            for at in [root / "blocks" / i]
        ]
        (norm, names), merged = self.merger_names, width * patching.merge**2
        self.norm = root.norm(f"merger.{norm}", width)
        self.up, self.down = _pair(root / "merger", names, merged, merged, out_width)

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer:
        return ops.linear(pixels, self.patches)

    def merge(self, ops: Ops, patches: Buffer) -> Buffer:
        joined = ops.gather(patches, self.sources[0], self.norm)
        return ops.linear(ops.linear(joined, self.up, activation="gelu"), self.down)


def _visual(stored: Format, layer_norms: bool = True) -> Scope:
    return Scope(stored, 1e-6, layer_norms, biases=True, name="visual")


def _qwen2_tower(config: Json, stored: Format, out_width: int) -> Tower:
    return _Tower(vision_fields(config, _Qwen2Fields), _visual(stored), out_width)


def _qwen25_tower(config: Json, stored: Format, out_width: int) -> Tower:
    v = vision_fields(config, _Qwen25Fields)
    if not (window := v.window_size // v.spatial_merge_size // v.patch_size):
        raise SetupError(f"window_size {v.window_size} is less than one token ({WHERE}).")
    tower = _Tower(v, _visual(stored, layer_norms=False), out_width)
    tower.patching = replace(tower.patching, window=window)
    return tower


class Qwen3Tower(_Tower):
    """It also stretches learned positions over a picture, and may tap some of its layers."""

    merger_names = "norm", _LINEARS
    corners: Buffer

    def __init__(self, config: Json, stored: Format, out_width: int, tapped: bool = True) -> None:
        v, root = vision_fields(config, _Qwen3Fields), _visual(stored)
        super().__init__(v, root, out_width)
        count, width, merged = v.num_position_embeddings, v.hidden_size, self.up.inputs
        self.taps = v.deepstack_visual_indexes if tapped else ()
        if math.isqrt(count) ** 2 != count:
            raise SetupError(f"num_position_embeddings {count} is not a square ({WHERE}).")
        if list(self.taps) != sorted(set(self.taps) & set(range(v.depth))):
            raise SetupError(f"deepstack_visual_indexes must be its layers, in order ({WHERE}).")
        self.patches = replace(self.patches, bias=True)
        table = Part(root.path("pos_embed"), width, cut=Cut((count, width), transposed=True))
        self.places, self.corners = Matrix((table,), count), Buffer(Extent.TOKENS, count, "float32")
        self.mergers = [
            (at.norm("norm", merged), *_pair(at, _LINEARS, merged, merged, out_width))
            for at in (root / "deepstack_merger_list" / i for i in range(len(self.taps)))
        ]

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer:
        return ops.linear(self.corners, self.places, residual=super().stem(ops, pixels, batch))

    def tap(self, ops: Ops, patches: Buffer, number: int) -> Buffer:
        (norm, up, down), joined = self.mergers[number], ops.gather(patches, self.sources[0])
        return ops.linear(ops.linear(joined, up, norm=norm, activation="gelu"), down)


_QWEN2_VL = QWEN2.assumes(
    max_window_layers=80, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6
).always(multimodal_rope="sections", mrope_section=(16, 24, 24))
_QWEN3_VL = (
    QWEN3.sees(Qwen3Tower, always=True)
    .assumes(max_position_embeddings=128000, rope_theta=5e5)
    .always(use_sliding_window=False, multimodal_rope="interleaved", mrope_section=(24, 20, 20))
)

FAMILIES = {
    "qwen2_vl": _QWEN2_VL.called("Qwen2VL").sees(_qwen2_tower, always=True),
    "qwen2_5_vl": _QWEN2_VL.called("Qwen2_5_VL").sees(_qwen25_tower, always=True),
    "qwen3_vl": _QWEN3_VL.called("Qwen3VL").assumes(head_dim=128),
    "qwen3_vl_moe": (
        _QWEN3_VL.called("Qwen3VLMoe")
        .reads(*EXPERTS, num_experts=60, moe_intermediate_size=1408)
        .assumes(num_key_value_heads=16, num_experts_per_tok=4)
        .always(norm_topk_prob=True)
    ),
}
