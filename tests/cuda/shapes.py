"""The models of the five target deployments, and some others, and the kernels that they need."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from brim.models import build_model
from brim.ops.arena import place
from brim.ops.buffers import Limits
from brim.ops.cuda import layout
from brim.ops.cuda.backend import BINDERS
from brim.ops.cuda.binding import Binder
from brim.ops.opset import Attention, Linear
from brim.ops.recorder import record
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
_QWEN3_MOE = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "head_dim": 96}
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_V3 = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "n_group": 8}
_V3 |= {"hidden_size": 7168, "num_attention_heads": 128, "n_routed_experts": 256, "topk_group": 4}
_V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_key_value_heads": 128}
# Between them, these take the branches of the kernels that the deployments do not.
VARIANTS = {
    "act-order-experts": (DEPLOYMENTS[0], _QWEN3_MOE | {"quantization_config": _ACT_ORDER}, "int8"),
    "deepseek-v3": (DEPLOYMENTS[2], _V3 | {"quantization_config": _BLOCK_FP8}, "fp8"),
    "float32": (DEPLOYMENTS[2], {"torch_dtype": "float32"}, "auto"),
}


def _with_rare_arguments(op):
    if isinstance(op, Attention) and not op.cache.latent:
        return replace(op, soft_cap=50.0, cache=replace(op.cache, window=100))
    if isinstance(op, Linear) and op.accumulate:
        return replace(op, activation="tanh", addend=op.out)
    return op


@cache
def _placed(name):
    """Two layers are enough: the others use the same kernels."""
    base, changes, kv = VARIANTS.get(name, (name, {}, "auto"))
    config = read_config(CONFIGS / base) | changes | {"num_hidden_layers": 2}
    if "vision_config" in config:
        config["vision_config"] |= {"depth": 1, "fullatt_block_indexes": [0]}
    model = build_model(config)
    sizes = layout.BLOCK_UNIT, layout.TILE_ROWS, model.vocab_size, 16384, 4
    recording = record(model, Limits(2048, 256, 32768, 20, *sizes))
    if changes:
        ops = tuple(map(_with_rare_arguments, recording.body.ops))
        recording = replace(recording, body=replace(recording.body, ops=ops))
    return recording, place(recording, layout.CudaLayout(config["torch_dtype"], kv))


def kernels(name, capability):
    recording, arena = _placed(name)
    memory = torch.empty(arena.size_bytes(1), dtype=torch.uint8, device="meta")
    binder = Binder(memory, arena, recording.limits, capability)
    for op in (op for program in recording.programs for op in program.ops):
        BINDERS[type(op)](op, binder)
    return binder.kernels
