"""The ways in which checkpoints spell one tensor. Models use one name, and the rest is here."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from brim.weights.safetensors import Stored

EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
_PREFIXES = (  # a checkpoint's, and ours
    ("model.visual.", "visual."),
    ("model.vision_model.", "vision_model."),
    ("model.connector.", "connector."),
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("layers.", "model.layers."),  # a decoder saved with no head
    ("embed_tokens.", "model.embed_tokens."),
    ("norm.", "model.norm."),
    ("bert.", ""),
    ("roberta.", ""),
)
_MIDDLES = (
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
    ("block_sparse_moe.router.layer", "mlp.gate"),
    ("block_sparse_moe.router", "mlp.gate"),
    ("block_sparse_moe.input_linear", "mlp.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear", "mlp.experts.down_proj"),
    ("block_sparse_moe", "mlp"),
)
_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(?:\.weight)?(_\w+)?")
_EXPERT = re.compile(r"(?<=experts\.)\d+\.(?:(down)|gate|up)")
UNSAVED_BIAS = re.compile(r"model\.(en|de)coder\..+\.k_proj\.bias")  # Whisper's keys have none


def our_name(name: str) -> str:
    name = name.removeprefix("base_model.model.")  # an adapter's
    for theirs, ours in _PREFIXES:
        if name.startswith(theirs):
            name = ours + name.removeprefix(theirs)
            break
    for theirs, ours in _MIDDLES:
        name = name.replace(theirs, ours)
    return name


@lru_cache(maxsize=1)  # a layer is held against each entry of a list in turn
def spellings(layer: str) -> tuple[str, ...]:
    """All that a quantization_config may call one of our layers."""
    names = [layer, *(t + layer[len(o) :] for t, o in _PREFIXES if layer.startswith(o))]
    if ".mlp.experts." in layer:
        fused = _EXPERT.sub(lambda match: match[1] or "gate_up", layer)
        names += fused, *(fused.replace(o, t) for t, o in _MIDDLES if "experts" in o)
    return tuple(names)


def our_tensors(name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
    """One tensor under our name for it or, if it holds all of a layer's experts, each of them."""
    name = our_name(name)
    fused = _FUSED.fullmatch(name)
    if not fused or len(stored.shape) != 3 or not stored.count:
        yield name, stored
        return
    kinds, (experts, rows, columns) = fused[2].split("_"), stored.shape
    shape, size_bytes = (rows // len(kinds), columns), stored.size_bytes // (experts * len(kinds))
    for i in range(experts * len(kinds)):
        expert, kind = divmod(i, len(kinds))
        offset_bytes = stored.offset_bytes + i * size_bytes
        piece = replace(stored, shape=shape, offset_bytes=offset_bytes, size_bytes=size_bytes)
        yield f"{fused[1]}.{expert}.{kinds[kind]}_proj.weight{fused[3] or ''}", piece
