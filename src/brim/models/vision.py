"""Vision towers: Qwen2-VL's, Qwen2.5-VL's, and the SigLIP of Idefics3 and SmolVLM."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from brim.errors import SetupError
from brim.models.feedforward import gated_pair
from brim.models.scope import Scope, activation, head_size
from brim.ops.buffers import Batch, Buffer, KVCache
from brim.ops.encoder import Patching
from brim.ops.opset import Activation
from brim.ops.parameters import Constant, Matrix, Norm
from brim.ops.program import Ops
from brim.weights.fields import Depth, Positive, Size, read_fields
from brim.weights.formats import Format

_WHERE = "vision_config in config.json"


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

    @property
    def out_width(self) -> int:
        return self.projections[-1].outputs

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer:
        x = ops.linear(pixels, self.patches)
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


def _qwen_block(v: _Qwen2 | _Qwen25, at: Scope, width: int) -> Block:
    if isinstance(v, _Qwen2):
        inner, act = max(int(width * v.mlp_ratio), 1), activation(v.hidden_act)
        up, down = at.matrix(width, {"mlp.fc1": inner}), at.matrix(inner, {"mlp.fc2": width})
    else:
        (up, down), act = gated_pair(at / "mlp", width, v.intermediate_size, unit=0), None
    qkv, out = at.matrix(width, {"attn.qkv": 3 * width}), at.matrix(width, {"attn.proj": width})
    return Block(at.norm("norm1", width), qkv, out, at.norm("norm2", width), up, down, act)


def _qwen(v: _Qwen2 | _Qwen25, stored: Format, out_width: int) -> VisionTower:
    if isinstance(v, _Qwen2):
        width, window, windowed = v.embed_dim, 0, (False,) * v.depth
    else:
        width, window = v.hidden_size, v.window_size // v.spatial_merge_size // v.patch_size
        windowed = tuple(i not in v.fullatt_block_indexes for i in range(v.depth))
        if not window:
            raise SetupError(f"window_size {v.window_size} is less than one token ({_WHERE}).")
    at = Scope(stored, 1e-6, layer_norms=isinstance(v, _Qwen2), biases=True, name="visual")
    patching = Patching(v.patch_size, v.spatial_merge_size, v.temporal_patch_size, window)
    size, merged = head_size(width, v.num_heads, 4), width * patching.merge**2
    pairs, theta = size // 4, (v.rope_parameters or _AxialRope()).rope_theta
    frequencies = tuple(theta ** (-pair / pairs) for pair in range(pairs))
    return VisionTower(
        patching,
        at.floats("patch_embed.proj", width, patching.values),
        [_qwen_block(v, at / "blocks" / i, width) for i in range(v.depth)],
        windowed,
        KVCache(v.num_heads, size, size, transient=True),
        at.norm("merger.ln_q", width),
        (
            at.matrix(merged, {"merger.mlp.0": merged}),
            at.matrix(merged, {"merger.mlp.2": out_width}),
        ),
        rope=(Constant(frequencies * 2), Constant((0,) * pairs + (1,) * pairs)),
        position_axes=3,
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
        case "idefics3":
            merge = read_fields(config.get("scale_factor", 2), Size, "scale_factor in config.json")
            return _siglip(read_fields(fields, _Siglip, _WHERE), merge, stored, out_width)
    return None
