"""The ways in which checkpoints spell one tensor. Models use one name, and the rest is here."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from brim.weights.fields import Json
from brim.weights.safetensors import Stored

EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
_PREFIXES = (  # a checkpoint's, and ours
    ("model.visual.", "visual."),
    ("model.vision_model.", "vision_model."),
    ("model.vision_tower.", "vision_tower."),
    ("model.vision_embedder.", "embed_vision."),
    ("model.embed_vision.multimodal_embedder.", "embed_vision."),
    ("model.embed_vision.", "embed_vision."),
    ("model.connector.", "connector."),
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head", "lm_head"),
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
_TABLES = ".position_embedding_table", ".pos_embedding"  # Gemma's, for columns and for rows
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
    if ".experts." in layer:
        fused = _EXPERT.sub(lambda match: match[1] or "gate_up", layer)
        names += fused, *(fused.replace(o, t) for t, o in _MIDDLES if "experts" in o)
    return tuple(names)


def our_tensors(saved: list[tuple[str, Stored]], config: Json) -> Iterator[tuple[str, Stored]]:
    """Under our names, and with each expert apart."""
    woven = config.get("model_type") == "gpt_oss"  # its gate's and up's rows alternate
    hidden = (config.get("text_config") or config).get("hidden_size")
    downs = (stored for name, stored in saved if name.endswith(".experts.down_proj"))
    transposed = any(woven or stored.shape[1:2] != (hidden,) for stored in downs)
    for name, stored in saved:
        if name.endswith(_TABLES) and len(stored.shape) == 3:
            *lengths, width = stored.shape
            yield f"{our_name(name)}.weight", replace(stored, shape=(math.prod(lengths), width))
        else:
            yield from _unfused(our_name(name), stored, woven, transposed)


def _unfused(
    name: str, stored: Stored, woven: bool, transposed: bool
) -> Iterator[tuple[str, Stored]]:
    """A tensor that holds all of a layer's experts, as a strided view for each expert's matrix."""
    fused = _FUSED.fullmatch(name)
    if not fused or len(stored.shape) < 3 - (fused[3] == "_bias") or not stored.count:
        yield name, stored
        return
    kinds, suffix, (experts, rows, *rest) = fused[2].split("_"), fused[3] or "", stored.shape
    columns, each_bytes = math.prod(rest), stored.size_bytes // stored.count
    steps = columns, 1
    if transposed and rest:
        rows, columns, steps = columns, rows, steps[::-1]
    height = rows // len(kinds)
    piece = replace(
        stored,
        shape=(height, columns) if rest else (height,),
        size_bytes=height * columns * each_bytes,
        steps=(steps[0] * (len(kinds) if woven else 1), steps[1]),
    )
    tensor = "bias" if suffix == "_bias" else f"weight{suffix}"
    for expert, (i, kind) in product(range(experts), enumerate(kinds)):
        first = expert * rows * columns + i * steps[0] * (1 if woven else height)
        offset_bytes = stored.offset_bytes + first * each_bytes
        yield f"{fused[1]}.{expert}.{kind}_proj.{tensor}", replace(piece, offset_bytes=offset_bytes)
