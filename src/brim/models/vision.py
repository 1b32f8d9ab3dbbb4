"""Vision towers: Qwen's, and the SigLIP of Idefics3 and SmolVLM."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Struct, structs

from brim.errors import SetupError
from brim.models.feedforward import gated_pair
from brim.models.scope import Scope, activation, head_size
from brim.ops.buffers import Batch, Buffer, Extent, KVCache
from brim.ops.encoder import Patching
from brim.ops.opset import Activation
from brim.ops.parameters import Constant, Cut, Matrix, Norm, Part
from brim.ops.program import Ops
from brim.weights.fields import Depth, Positive, Size, read_fields
from brim.weights.formats import Format

_WHERE = "vision_config in config.json"
_LINEARS = "linear_fc1 linear_fc2"


@dataclass(frozen=True)
class Block:
    """A layer that norms its inputs, and whose positions all see each other."""

    attention_norm: Norm
    qkv: Matrix
    out: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix
    activation: Activation | None

    def project(self, ops: Ops, x: Buffer) -> Buffer:
        return ops.linear(x, self.qkv, norm=self.attention_norm)

    def finish(self, ops: Ops, mixed: Buffer, x: Buffer) -> Buffer:
        return self.feed(ops, ops.linear(mixed, self.out, residual=x))

    def feed(self, ops: Ops, x: Buffer) -> Buffer:
        inner = ops.linear(x, self.up, norm=self.mlp_norm, activation=self.activation)
        return ops.linear(inner, self.down, residual=x)


@dataclass(frozen=True)
class VisionTower:
    patching: Patching
    patches: Matrix
    blocks: list[Block]
    windowed: tuple[bool, ...]
    cache: KVCache
    merge_norm: Norm
    projections: tuple[Matrix, ...]  # with GELU between them
    places: Matrix | None = None  # learned positions
    rope: tuple[Constant, Constant] | None = None  # or frequencies, and the axis of each
    position_axes: int = 1
    corners: Buffer | None = None  # if so, `places` is transposed, and these multiply it
    taps: tuple[int, ...] = ()
    tap_mergers: tuple[tuple[Norm, Matrix, Matrix], ...] = ()

    @property
    def out_width(self) -> int:
        return self.projections[-1].outputs

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer:
        x = ops.linear(pixels, self.patches)
        if self.places and self.corners:
            return ops.linear(self.corners, self.places, residual=x)
        return ops.add_rows(x, self.places, batch.tokens) if self.places else x

    def project(self, ops: Ops, x: Buffer, layer: int) -> Buffer:
        return self.blocks[layer].project(ops, x)

    def attend(self, ops: Ops, qkv: Buffer, batch: Batch) -> Buffer:
        angles = ops.angles(batch.positions, self.rope[0], axes=self.rope[1]) if self.rope else None
        heads, scale = self.cache.heads, self.cache.key_dim**-0.5
        return ops.attention(
            qkv, batch, self.cache, heads=heads, scale=scale, angles=angles, causal=False
        )

    def finish(self, ops: Ops, mixed: Buffer, x: Buffer, layer: int) -> Buffer:
        return self.blocks[layer].finish(ops, mixed, x)

    def merge(self, ops: Ops, patches: Buffer) -> Buffer:
        for matrix in self.projections[:-1]:
            patches = ops.linear(patches, matrix, activation="gelu")
        return ops.linear(patches, self.projections[-1])

    def tap(self, ops: Ops, patches: Buffer, number: int) -> Buffer:
        norm, up, down = self.tap_mergers[number]
        return ops.linear(ops.linear(patches, up, norm=norm, activation="gelu"), down)


class _AxialRope(Struct):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive = 10_000.0


class _Qwen(Struct):
    depth: Depth = 32
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Size = 14
    spatial_merge_size: Size = 2
    temporal_patch_size: Literal[1, 2] = 2
    rope_parameters: _AxialRope | None = None


class _Qwen2(_Qwen):
    embed_dim: Size = 1280
    mlp_ratio: Positive = 4
    hidden_act: str = "quick_gelu"


class _Qwen25(_Qwen):
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    hidden_act: Literal["silu", "swish"] = "silu"
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)


class _Qwen3(_Qwen):
    depth: Depth = 27
    patch_size: Size = 16
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


def _pair(at: Scope, names: str, inputs: int, inner: int, outputs: int) -> tuple[Matrix, Matrix]:
    up, down = names.split()
    return at.matrix(inputs, {up: inner}), at.matrix(inner, {down: outputs})


def _qwen_block(v: _Qwen2 | _Qwen25 | _Qwen3, at: Scope, width: int) -> Block:
    if isinstance(v, _Qwen2):
        mlp = _pair(at / "mlp", "fc1 fc2", width, max(int(width * v.mlp_ratio), 1), width)
    elif isinstance(v, _Qwen25):
        mlp = gated_pair(at / "mlp", width, v.intermediate_size, unit=0)
    else:
        mlp = _pair(at / "mlp", _LINEARS, width, v.intermediate_size, width)
    qkv, out = at.matrix(width, {"attn.qkv": 3 * width}), at.matrix(width, {"attn.proj": width})
    act = None if mlp[0].gated else activation(v.hidden_act)
    return Block(at.norm("norm1", width), qkv, out, at.norm("norm2", width), *mlp, act)


def _qwen(v: _Qwen2 | _Qwen25 | _Qwen3, stored: Format, out_width: int) -> VisionTower:
    width, third = v.embed_dim if isinstance(v, _Qwen2) else v.hidden_size, isinstance(v, _Qwen3)
    window, windowed = 0, (False,) * v.depth
    if isinstance(v, _Qwen25):
        windowed = tuple(i not in v.fullatt_block_indexes for i in range(v.depth))
        if not (window := v.window_size // v.spatial_merge_size // v.patch_size):
            raise SetupError(f"window_size {v.window_size} is less than one token ({_WHERE}).")
    at = Scope(stored, 1e-6, layer_norms=not isinstance(v, _Qwen25), biases=True, name="visual")
    patching = Patching(v.patch_size, v.spatial_merge_size, v.temporal_patch_size, window)
    size, merged = head_size(width, v.num_heads, 4), width * patching.merge**2
    pairs, theta = size // 4, (v.rope_parameters or _AxialRope()).rope_theta
    frequencies = tuple(theta ** (-pair / pairs) for pair in range(pairs))
    tower = VisionTower(
        patching,
        at.floats("patch_embed.proj", width, patching.values, bias=third),
        [_qwen_block(v, at / "blocks" / i, width) for i in range(v.depth)],
        windowed,
        KVCache(v.num_heads, size, size, transient=True),
        at.norm("merger.norm" if third else "merger.ln_q", width),
        _pair(at / "merger", _LINEARS if third else "mlp.0 mlp.2", merged, merged, out_width),
        rope=(Constant(frequencies * 2), Constant((0,) * pairs + (1,) * pairs)),
        position_axes=3,
    )
    return _deepened(tower, v, at) if isinstance(v, _Qwen3) else tower


def _deepened(tower: VisionTower, v: _Qwen3, at: Scope) -> VisionTower:
    """Qwen3's also stretches learned positions over a picture, and taps some of its layers."""
    count, taps, merged = (
        v.num_position_embeddings,
        v.deepstack_visual_indexes,
        tower.projections[0].inputs,
    )
    if math.isqrt(count) ** 2 != count:
        raise SetupError(f"num_position_embeddings {count} is not a square ({_WHERE}).")
    if list(taps) != sorted(set(taps) & set(range(v.depth))):
        raise SetupError(f"deepstack_visual_indexes must be its layers, in order ({_WHERE}).")
    table = Part(
        at.path("pos_embed"), v.hidden_size, cut=Cut((count, v.hidden_size), transposed=True)
    )
    mergers = tuple(
        (merger.norm("norm", merged), *_pair(merger, _LINEARS, merged, merged, tower.out_width))
        for merger in (at / "deepstack_merger_list" / i for i in range(len(taps)))
    )
    corners = Buffer(Extent.TOKENS, count, "float32")
    return replace(
        tower, places=Matrix((table,), count), corners=corners, taps=taps, tap_mergers=mergers
    )


class _Siglip(Struct):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


def _siglip(v: _Siglip, merge: int, stored: Format, out_width: int) -> VisionTower:
    root, width, inner = Scope(stored, 0), v.hidden_size, v.intermediate_size
    tower = Scope(stored, v.layer_norm_eps, True, True, "vision_model")
    patching, size = Patching(v.patch_size, merge), head_size(width, v.num_attention_heads)
    side = v.image_size // v.patch_size
    if not side or side % merge:
        raise SetupError(f"image_size {v.image_size} is no whole number of tokens ({_WHERE}).")
    blocks = [
        Block(
            at.norm("layer_norm1", width),
            at.matrix(width, {f"self_attn.{x}_proj": width for x in "qkv"}),
            at.matrix(width, {"self_attn.out_proj": width}),
            at.norm("layer_norm2", width),
            at.matrix(width, {"mlp.fc1": inner}),
            at.matrix(inner, {"mlp.fc2": width}),
            activation(v.hidden_act),
        )
        for at in (tower / "encoder.layers" / i for i in range(v.num_hidden_layers))
    ]
    return VisionTower(
        patching,
        tower.floats("embeddings.patch_embedding", width, patching.values, bias=True),
        blocks,
        (False,) * len(blocks),
        KVCache(v.num_attention_heads, size, size, transient=True),
        tower.norm("post_layernorm", width),
        (root.matrix(width * merge**2, {"connector.modality_projection.proj": out_width}),),
        places=tower.floats("embeddings.position_embedding", side**2, width),
    )


def read_tower(
    model_type: str, config: dict[str, Any], stored: Format, out_width: int
) -> VisionTower | None:
    fields = config.get("vision_config") or {}
    match model_type:
        case "qwen2_vl":
            return _qwen(read_fields(fields, _Qwen2, _WHERE), stored, out_width)
        case "qwen2_5_vl":
            return _qwen(read_fields(fields, _Qwen25, _WHERE), stored, out_width)
        case "qwen3_vl" | "qwen3_vl_moe":
            return _qwen(read_fields(fields, _Qwen3, _WHERE), stored, out_width)
        case "qwen3_5" | "qwen3_5_moe" if fields:
            untapped = structs.replace(
                read_fields(fields, _Qwen3, _WHERE), deepstack_visual_indexes=()
            )
            return _qwen(untapped, stored, out_width)
        case "idefics3":
            merge = read_fields(config.get("scale_factor", 2), Size, "scale_factor in config.json")
            return _siglip(read_fields(fields, _Siglip, _WHERE), merge, stored, out_width)
    return None
