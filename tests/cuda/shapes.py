"""Published models, and the kernels that they need."""

from functools import cache
from pathlib import Path

import torch

from brim.models import build_model, record_model
from brim.ops.arena import place
from brim.ops.buffers import Limits
from brim.ops.cuda import layout
from brim.ops.cuda.backend import BINDERS
from brim.ops.cuda.binding import Binder
from tests.tiny import read_config

CONFIGS = {folder.name: folder for folder in Path(__file__).parents[1].glob("m*/configs/*")}
DEPLOYMENTS = (
    "qwen2.5-0.5b-awq",
    "qwen2-vl-7b-gptq-int8",
    "deepseek-v2-lite",
    "qwen2.5-vl-3b",
    "qwen2.5-vl-7b-fp8-dynamic",
)
_ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
# A model, and changes to it. Between them they take the branches that the deployments do not.
VARIANTS = {
    "deepseek-v3": ("deepseek-v2-lite", {
        "model_type": "deepseek_v3", "architectures": None, "n_routed_experts": 256, "n_group": 8,
        "topk_group": 4, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
        "quantization_config": _BLOCK_FP8, "kv": "fp8",
    }),
    "gemma-4": ("gemma-4-31b", {}),
    "gpt-oss": ("gpt-oss-20b", {"kv": "int8"}),
    "qwen3.5": ("qwen3.5-122b-a10b", {"quantization_config": _ACT_ORDER}),
    "whisper": ("whisper-tiny", {"torch_dtype": "float32"}),
}  # fmt: skip


def _shortened(config):
    """Two layers, of both kinds if there are two: the others use the same kernels."""
    text = config.get("text_config", config)
    text["num_hidden_layers"] = 2
    if kinds := text.get("layer_types"):
        text["layer_types"] = [min(kinds), max(kinds)][::-1]
    if "vision_config" in config:
        config["vision_config"] |= {"depth": 1, "num_hidden_layers": 1}
        config["vision_config"] |= {"fullatt_block_indexes": [0], "deepstack_visual_indexes": []}
    return config


@cache
def _placed(name):
    base, changes = VARIANTS.get(name, (name, {}))
    config = _shortened(read_config(CONFIGS[base]) | changes)
    model = build_model(config)
    sizes = layout.BLOCK_UNIT, layout.TILE_ROWS, model.vocab_size, 16384, 4
    recording = record_model(model, Limits(2048, 256, 32768, 20, *sizes))
    storage = layout.CudaLayout(config.get("torch_dtype", "bfloat16"), config.get("kv", "auto"))
    return recording, place(recording, storage)


def kernels(name, capability):
    recording, arena = _placed(name)
    memory = torch.empty(arena.size_bytes(1), dtype=torch.uint8, device="meta")
    binder = Binder(memory, arena, recording.limits, capability)
    for op in (op for program in recording.programs for op in program.ops):
        BINDERS[type(op)](op, binder)
    return binder.kernels
