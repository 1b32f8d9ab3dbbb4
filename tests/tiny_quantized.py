"""Quantizes any tiny checkpoint. The layouts themselves are proved by tests/weights/packed."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import edit_config

GROUP = 32
_LINEARS = "_proj|_qkv|_z|_with_mqa|put_linear|input_gate|_projection"
_QUANTIZED = re.compile(rf"model\.(\w+_model\.)?layers\..*({_LINEARS})\.weight")
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
DESCRIPTIONS = {
    "gptq-int8": {"quant_method": "gptq", "bits": 8, "group_size": GROUP, "sym": True},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "fp8-dynamic": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["re:.*lm_head", "re:.*(visual|vision).*"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": _FP8 | {"strategy": "channel"},
                "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
}


def _gptq_int8(weight):
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 127).half()
    codes = (groups / scales).round()
    tensors = {
        "qweight": (codes + 128).flatten(1).to(torch.uint8).view(torch.int32).T,
        "qzeros": torch.full((groups.shape[1], len(weight) // 4), 0x7F7F7F7F, dtype=torch.int32),
        "scales": scales[..., 0].T,
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // GROUP,
    }
    return tensors, (codes * scales).flatten(1)


def _fp8_dynamic(weight):
    scales = weight.abs().amax(-1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def _fp8_block(weight):
    scales = torch.max_pool2d(weight.abs()[None], GROUP, ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(GROUP, GROUP))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def quantize(folder, kind):
    """In place. Returns the folder of a twin that has the rounded weights as float32."""
    pack = {"gptq-int8": _gptq_int8, "fp8-dynamic": _fp8_dynamic, "fp8-block": _fp8_block}[kind]
    twin = Path(shutil.copytree(folder, f"{folder}-twin"))
    packed, plain = {}, load_file(twin / "model.safetensors")
    for name, weight in list(plain.items()):
        if _QUANTIZED.fullmatch(name):
            tensors, plain[name] = pack(weight.float())
            packed |= {name.removesuffix("weight") + k: v.contiguous() for k, v in tensors.items()}
        elif weight.ndim == 3 and ".experts." in name:  # fused, as Gemma 4 and Qwen3.5 publish them
            each, rounded = zip(*map(pack, weight.float()), strict=True)
            plain[name] = torch.stack(rounded)
            for key in each[0]:
                packed[name + key.removeprefix("weight")] = torch.stack([x[key] for x in each])
        else:
            packed[name], plain[name] = weight, weight.float()
    save_file(packed, Path(folder) / "model.safetensors", {"format": "pt"})
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=DESCRIPTIONS[kind])
    return twin


def to_mxfp4(folder):
    """A gpt-oss with random codes for its experts. Returns a twin that transformers unpacked."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    twin, random = Path(shutil.copytree(folder, f"{folder}-twin")), torch.Generator().manual_seed(0)
    plain = {name: x.float() for name, x in load_file(twin / "model.safetensors").items()}
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = experts, outputs, inputs // GROUP
        blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, generator=random, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(packed, Path(folder) / "model.safetensors", {"format": "pt"})
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return twin
