"""The models of the five target deployments, and some others, and the kernels that they need."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from brim.models import build_model, record_model
from brim.ops.arena import place
from brim.ops.buffers import Limits
from brim.ops.cuda import layout
from brim.ops.cuda.backend import BINDERS
from brim.ops.cuda.binding import Binder
from brim.ops.opset import Attention
from tests.tiny import read_config

CONFIGS = Path(__file__).parents[1] / "memory" / "configs"
DEPLOYMENTS = (
    "qwen2.5-0.5b-awq",
    "qwen2-vl-7b-gptq-int8",
    "deepseek-v2-lite",
    "qwen2.5-vl-3b",
    "qwen2.5-vl-7b-fp8-dynamic",
)
_ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
_SIZES = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 4096}
_SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 2, "torch_dtype": "bfloat16"}
# Between them, these take the branches of the kernels that the deployments do not.
VARIANTS = {
    "deepseek_v3": read_config(CONFIGS / "deepseek-v2-lite") | {
        "architectures": None, "n_routed_experts": 256, "n_group": 8, "topk_group": 4,
        "scoring_func": "sigmoid", "topk_method": "noaux_tc", "quantization_config": _BLOCK_FP8,
        "kv": "fp8",
    },
    "gemma4_text": _SIZES | {
        "head_dim": 256, "sliding_window": 512, "final_logit_softcapping": 30.0,
        "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 256,
    },
    "gpt_oss": _SIZES | {
        "head_dim": 64, "hidden_size": 2880, "intermediate_size": 2880, "sliding_window": 128,
        "num_local_experts": 32, "num_experts_per_tok": 4, "kv": "int8",
        "layer_types": ["sliding_attention"] * 2, "quantization_config": {"quant_method": "mxfp4"},
    },
    "qwen3_5_moe_text": _SIZES | {
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "layer_types": ["linear_attention"] * 2, "quantization_config": _ACT_ORDER,
    },
    "whisper": read_config(CONFIGS / "whisper-tiny") | {"torch_dtype": "float32"},
}  # fmt: skip


def _soft_capped(op):
    return replace(op, soft_cap=50.0) if isinstance(op, Attention) and op.sinks else op


@cache
def _placed(name):
    """Two layers are enough: the others use the same kernels."""
    config = (
        VARIANTS[name] | {"model_type": name} if name in VARIANTS else read_config(CONFIGS / name)
    )
    config["num_hidden_layers"] = 2
    if "vision_config" in config:
        config["vision_config"] |= {"depth": 1, "fullatt_block_indexes": [0]}
    model = build_model(config)
    sizes = layout.BLOCK_UNIT, layout.TILE_ROWS, model.vocab_size, 16384, 4
    recording = record_model(model, Limits(2048, 256, 32768, 20, *sizes))
    body = replace(recording.body, ops=tuple(map(_soft_capped, recording.body.ops)))
    recording, storage = replace(recording, body=body), config.get("kv", "auto")
    return recording, place(recording, layout.CudaLayout(config["torch_dtype"], storage))


def kernels(name, capability):
    recording, arena = _placed(name)
    memory = torch.empty(arena.size_bytes(1), dtype=torch.uint8, device="meta")
    binder = Binder(memory, arena, recording.limits, capability)
    for op in (op for program in recording.programs for op in program.ops):
        BINDERS[type(op)](op, binder)
    return binder.kernels
