"""Gemma 4 with pictures: a tower whose patches are averaged or, in the 12B model, only a stem."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.models.families.gemma import GEMMA4
from brim.models.scope import Scope, activation
from brim.models.vision import WHERE, AxialRope, PatchRope, vision_fields
from brim.ops.buffers import Batch, Buffer, KVCache
from brim.ops.encoder import Patching, Tower
from brim.ops.parameters import Cut, Matrix, Norm, Part, Vector
from brim.ops.program import Ops
from brim.weights.fields import Depth, Json, Positive, Size
from brim.weights.formats import Format

_MOST_TOKENS = 1120  # of a picture, which may be one token high
_PROJECTION = "embed_vision.embedding_projection"


class _Common(Struct):
    patch_size: Size = 16
    pooling_kernel_size: Annotated[int, Meta(gt=0, le=8)] = 3
    rms_norm_eps: Positive = 1e-6


class _Fields(_Common):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 16
    num_attention_heads: Annotated[int, Meta(gt=0, le=256)] = 12
    num_key_value_heads: Size = 12
    head_dim: Annotated[int, Meta(gt=0, le=1024, multiple_of=4)] = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rope_parameters: AxialRope | None = None
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class _Clipped:
    """Linear layers that read the same inputs. The small models bound what goes in and out."""

    def __init__(self, at: Scope, inputs: int, outputs: dict[str, int], clips: bool) -> None:
        self.matrix = at.matrix(inputs, {f"{name}.linear": n for name, n in outputs.items()})

        def before(side: str) -> Vector:
            first, *others = (at.path(f"{name}.input_{side}") for name in outputs)
            return Vector(first, inputs, whole=1, copies=tuple(others))

        def after(side: str) -> Vector:
            each = (Vector(at.path(f"{x}.output_{side}"), n, whole=1) for x, n in outputs.items())
            return Vector.joined(each)

        self.bounds = [(end("min"), end("max")) for end in (before, after) if clips]

    def __call__(self, ops: Ops, x: Buffer, norm: Norm | None = None) -> Buffer:
        """Without a `norm`, this may change `x`."""
        if not self.bounds:
            return ops.linear(x, self.matrix, norm=norm)
        x = ops.blend(ops.norm(x, norm) if norm else x, bounds=self.bounds[0])
        return ops.blend(ops.linear(x, self.matrix), bounds=self.bounds[1])


class _Block:
    """Each half of a head is rotated within itself, and `Attention` turns half against half.

    So the second and third quarters of each query and key, and of their norms, change places.
    """

    windowed = False

    def __init__(self, v: _Fields, layer: Scope, cache: KVCache) -> None:
        width, inner, clips = v.hidden_size, v.intermediate_size, v.use_clipped_linears
        at, size, self.cache = layer / "self_attn", v.head_dim, cache
        self.rope = PatchRope(size, (v.rope_parameters or AxialRope()).rope_theta or 100, (1, 0))
        self.qkv = _Clipped(at, width, {f"{x}_proj": cache.heads * size for x in "qkv"}, clips)
        *turned, values = self.qkv.matrix.parts
        halves = (
            Part(part.name, size // 2, cut=Cut((part.outputs, width), row, run=size // 4, phase=i))
            for part in turned
            for row in range(0, part.outputs // 2, size // 2)
            for i in (0, 1)
        )
        self.qkv.matrix = replace(self.qkv.matrix, parts=(*halves, values))
        self.query_norm, self.key_norm = (_swapped(at.norm(f"{x}_norm", size)) for x in "qk")
        self.value_norm = at.bare_norm(size)
        self.out = _Clipped(at, cache.heads * size, {"o_proj": width}, clips)

        self.gate = _Clipped(layer / "mlp", width, {"gate_proj": inner}, clips)
        self.up = _Clipped(layer / "mlp", width, {"up_proj": inner}, clips)
        self.down = _Clipped(layer / "mlp", inner, {"down_proj": width}, clips)
        self.activation = activation(v.hidden_activation)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            layer.norm(f"{name}_layernorm", width)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def project(self, ops: Ops, x: Buffer) -> Buffer:
        return self.qkv(ops, x, self.before_attention)

    def attend(self, ops: Ops, qkv: Buffer, batch: Batch) -> Buffer:
        return ops.attention(
            qkv,
            batch,
            self.cache,
            heads=self.cache.heads,
            scale=1.0,
            angles=self.rope.angles(ops, batch),
            query_norm=self.query_norm,
            key_norm=self.key_norm,
            value_norm=self.value_norm,
            causal=False,
        )

    def finish(self, ops: Ops, mixed: Buffer, x: Buffer) -> Buffer:
        x = ops.blend(self.out(ops, mixed), norm=self.after_attention, base=x)
        gate, up = self.gate(ops, x, self.before_mlp), self.up(ops, x, self.before_mlp)
        inner = ops.blend(up, gate=gate, activation=self.activation)
        return ops.blend(self.down(ops, inner), norm=self.after_mlp, base=x)


def _swapped(norm: Norm) -> Norm:
    name, size = norm.gain.name, norm.gain.size
    quarters = (Vector(name, size // 4, i * size // 4, size) for i in (0, 2, 1, 3))
    return replace(norm, gain=Vector.joined(quarters))


def _check_places(field: str, count: int, needed: int) -> None:
    if count < needed:
        raise SetupError(f"{field} {count} is too few for a long picture: {needed} ({WHERE}).")


class _Tower(Tower):
    def __init__(self, v: _Fields, stored: Format, out_width: int) -> None:
        patching = Patching(v.patch_size, v.pooling_kernel_size, channels_last=True)
        super().__init__(patching, out_width, apart=True)
        width, count = v.hidden_size, v.position_embedding_size
        _check_places("position_embedding_size", count, _MOST_TOKENS * patching.merge)
        if v.num_key_value_heads != v.num_attention_heads:
            raise SetupError(f"num_key_value_heads must equal num_attention_heads ({WHERE}).")
        at = Scope(stored, v.rms_norm_eps, name="vision_tower")
        self.patches = at.floats("patch_embedder.input_proj", width, patching.values)
        table = at.floats("patch_embedder.position_embedding_table", 2 * count, width)
        self.columns, self.rows = (table.with_outputs([range(i, i + count)]) for i in (0, count))
        cache = KVCache(v.num_attention_heads, v.head_dim, v.head_dim, transient=True)
        self.blocks = [
            _Block(v, at / "encoder.layers" / i, cache) for i in range(v.num_hidden_layers)
        ]
        self.centre, self.gain = (
            Vector(at.path(name), width) if v.standardize else None
            for name in ("std_bias", "std_scale")
        )
        self.norm = at.bare_norm(width)
        self.projection = Scope(stored).floats(_PROJECTION, out_width, width)

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer:
        return _placed(ops, ops.linear(pixels, self.patches), self.rows, self.columns, batch)

    def merge(self, ops: Ops, patches: Buffer) -> Buffer:
        """In float32, since the scaled mean may pass what float16 holds."""
        total = ops.gather(patches, self.sources[0], precise=True)
        for source in self.sources[1:]:
            total = ops.blend(ops.gather(patches, source, precise=True), base=total)
        mean = ops.blend(total, scale=patches.width**0.5 / len(self.sources))
        standard = ops.blend(mean, centre=self.centre, gain=self.gain)
        return ops.linear(ops.norm(standard, self.norm), self.projection)


def _placed(ops: Ops, x: Buffer, rows: Matrix, columns: Matrix, batch: Batch) -> Buffer:
    return ops.add_rows(ops.add_rows(x, rows, batch.positions, 0), columns, batch.positions, 1)


class _UnifiedFields(_Common):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


class _UnifiedTower(Tower):
    def __init__(self, v: _UnifiedFields, stored: Format, out_width: int) -> None:
        patching = Patching(v.patch_size * v.pooling_kernel_size, 1, channels_last=True)
        super().__init__(patching, out_width)
        width, count = v.mm_embed_dim, v.mm_posemb_size
        _check_places("mm_posemb_size", count, _MOST_TOKENS)
        at = Scope(stored, 1e-5, layer_norms=True, name="embed_vision")
        self.patches = at.floats("patch_dense", width, patching.values, bias=True)
        self.before, self.after = at.norm("patch_ln1", patching.values), at.norm("patch_ln2", width)
        cuts = (Cut((2 * count, width), run=1, phase=i) for i in (0, 1))
        self.columns, self.rows = (
            Matrix((Part(at.path("pos_embedding"), count, cut=cut),), width) for cut in cuts
        )
        self.placed_norm = at.norm("pos_norm", width)
        self.norm = Scope(stored, v.rms_norm_eps).bare_norm(width)
        self.projection = Scope(stored).floats(_PROJECTION, out_width, width)

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer:
        x = ops.norm(ops.linear(ops.norm(pixels, self.before), self.patches), self.after)
        return _placed(ops, x, self.rows, self.columns, batch)

    def merge(self, ops: Ops, patches: Buffer) -> Buffer:
        placed = ops.gather(patches, self.sources[0], self.placed_norm)
        return ops.linear(placed, self.projection, norm=self.norm)


def _tower(config: Json, stored: Format, out_width: int) -> Tower | None:
    if config.get("vision_config") is None:
        return None
    if config.get("model_type") == "gemma4_unified":
        return _UnifiedTower(vision_fields(config, _UnifiedFields), stored, out_width)
    return _Tower(vision_fields(config, _Fields), stored, out_width)


FAMILIES = {
    "gemma4": (
        GEMMA4.sees(_tower)
        .reads("num_experts", "moe_intermediate_size", hidden_size_per_layer_input=256)
        .assumes(sliding_window=512)
    ),
    "gemma4_unified": (
        GEMMA4.called("Gemma4Unified")
        .sees(_tower)
        .assumes(sliding_window=1024, max_position_embeddings=262144)
        .assumes(use_bidirectional_attention="vision")
    ),
}
