"""Idefics3 and SmolVLM: a SigLIP tower of square tiles, before the decoder of another family."""

from typing import Literal

from msgspec import Struct

from brim.errors import SetupError
from brim.models.family import Family
from brim.models.scope import Scope, activation, head_size
from brim.models.vision import WHERE, PlainBlock, vision_fields
from brim.ops.buffers import Batch, Buffer, KVCache
from brim.ops.encoder import Patching, Tower
from brim.ops.program import Ops
from brim.weights.fields import Depth, Json, Positive, Size, read_fields
from brim.weights.formats import Format


class _Fields(Struct):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


class _Siglip(Tower):
    def __init__(self, config: Json, stored: Format, out_width: int) -> None:
        v = vision_fields(config, _Fields)
        merge = read_fields(config.get("scale_factor", 2), Size, "scale_factor in config.json")
        side, width, inner = v.image_size // v.patch_size, v.hidden_size, v.intermediate_size
        if not side or side % merge:
            raise SetupError(f"image_size {v.image_size} is no whole number of tokens ({WHERE}).")
        super().__init__(Patching(v.patch_size, merge), out_width)

        root = Scope(stored, v.layer_norm_eps, layer_norms=True, biases=True, name="vision_model")
        size, values = head_size(width, v.num_attention_heads), self.patching.values
        cache = KVCache(v.num_attention_heads, size, size, transient=True)
        self.patches = root.floats("embeddings.patch_embedding", width, values, bias=True)
        self.places = root.floats("embeddings.position_embedding", side**2, width)
        self.blocks = [
            PlainBlock(
                at.norm("layer_norm1", width),
                at.matrix(width, {f"self_attn.{x}_proj": width for x in "qkv"}),
                at.matrix(width, {"self_attn.out_proj": width}),
                at.norm("layer_norm2", width),
                at.matrix(width, {"mlp.fc1": inner}),
                at.matrix(inner, {"mlp.fc2": width}),
                activation(v.hidden_act),
                cache,
            )
            for at in (root / "encoder.layers" / i for i in range(v.num_hidden_layers))
        ]
        self.norm = root.norm("post_layernorm", width)
        connector = Scope(stored, name="connector.modality_projection")
        self.projection = connector.matrix(width * merge**2, {"proj": out_width})

    def stem(self, ops: Ops, pixels: Buffer, batch: Batch) -> Buffer:
        return ops.add_rows(ops.linear(pixels, self.patches), self.places, batch.tokens)

    def merge(self, ops: Ops, patches: Buffer) -> Buffer:
        return ops.linear(ops.gather(patches, self.sources[0], self.norm), self.projection)


FAMILIES = {
    "idefics3": Family("Idefics3").reads("attention_bias", "mlp_bias").sees(_Siglip, always=True)
}
