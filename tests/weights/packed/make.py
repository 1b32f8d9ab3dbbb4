"""Has each format's own library pack a tiny random model, and unpack it again. See README.md."""

import hashlib
import importlib
import importlib.util
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from tiny import tiny_network, write_tokenizer

HERE = Path(__file__).parent
SIZES = {"vocab_size": 32, "intermediate_size": 96, "num_hidden_layers": 1}
GROUP = 32


def submodule(name):
    """Imports past the package's __init__, which needs a GPU or an old transformers."""
    package = name.split(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def network(dtype, family="llama", tie_word_embeddings=True, **config):
    made = tiny_network(family, tie_word_embeddings=tie_word_embeddings, **SIZES | config)
    made.config.architectures, made.config.dtype = [type(made).__name__], dtype
    return made.to(dtype)


def projections(net, skip=()):
    found = {name: layer for name, layer in net.named_modules() if name.endswith("_proj")}
    return {name: layer for name, layer in found.items() if not name.endswith(skip)}


def scattered_groups(inputs, group):
    return (torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)) // group).int()


def round_groups(layer, groups, bits, symmetric):
    """Rounds a layer's weights in place, since the packers do not clamp. [outputs, groups] each."""
    weight, top = layer.weight.float(), 2**bits - 1
    ranges = [weight[:, groups == group].aminmax(dim=1) for group in groups.unique()]
    low, high = (torch.stack(ends, dim=1) for ends in zip(*ranges, strict=True))
    scale = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half().float()
    zero = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scale).round()
    codes = ((weight / scale[:, groups]).round() + zero[:, groups]).clamp(0, top)
    layer.weight.data = (codes - zero[:, groups]) * scale[:, groups]
    return scale, zero


def awq(skip=(), **config):
    packer = submodule("awq.modules.linear.gemm").WQLinear_GEMM
    unpacker = submodule("awq.utils.packing_utils").dequantize_gemm
    net = network(torch.float16, **config)
    for name, layer in projections(net, skip).items():
        scale, zero = round_groups(layer, torch.arange(layer.in_features) // GROUP, 4, False)
        net.set_submodule(name, packer.from_linear(layer, 4, GROUP, scales=scale.T, zeros=zero.T))
    described = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP}
    described |= {"zero_point": True, "modules_to_not_convert": list(skip) or None}
    return (
        net,
        described,
        lambda t: unpacker(t["qweight"], t["qzeros"], t["scales"].float(), 4, GROUP).T,
    )


def gptq(bits, group_size, sym, desc_act):
    packer = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    net = network(torch.float16)
    for name, layer in projections(net).items():
        outputs, inputs = layer.weight.shape
        group = inputs if group_size == -1 else group_size
        groups = scattered_groups(inputs, group) if desc_act else torch.arange(inputs) // group
        packed = packer(bits, group_size, inputs, outputs, bias=True)
        packed.pack(layer, *round_groups(layer, groups.long(), bits, sym), groups.int())
        net.set_submodule(name, packed.half())

    def unpack(tensors):
        inputs, outputs = len(tensors["g_idx"]), tensors["scales"].shape[1]
        layer = packer(bits, group_size, inputs, outputs, bias=True, weight_dtype=torch.float32)
        layer.load_state_dict(tensors)
        return layer(torch.eye(inputs)).T

    described = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return net, {"quant_method": "gptq", **described}, unpack


def compressed(preset, ignore=("lm_head",), layout=None, **weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | weights)
    net = network(torch.bfloat16, tie_word_embeddings="lm_head" in ignore)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(net, config)
    for layer in (layer for layer in net.modules() if hasattr(layer, "weight_scale")):
        weight, shape = layer.weight, layer.weight_scale.shape
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.copy_(scattered_groups(layer.in_features, GROUP))
            weight = weight[:, layer.weight_g_idx.argsort()]
        rows, groups = shape if len(shape) == 2 else (1, 1)
        blocks = weight.unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        layer.weight_scale.copy_(scale.view(shape))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero.view(shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.05)
    compressor = ModelCompressor.from_pretrained_model(net, quantization_format=layout)
    compressor.compress_model(net)
    described = compressor.quantization_config.model_dump(mode="json", exclude_none=True)
    library = BaseCompressor.get_value_from_registry(described["format"])

    def unpack(tensors):
        tensors = tensors | {"weight_scale": tensors["weight_scale"].float()}
        if "weight_g_idx" in tensors:  # the older release
            return library().decompress_weight(tensors, scheme.weights)
        return library.decompress(tensors, scheme)["weight"]

    return net, described, unpack


def fp8(block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=["o_proj"])
    holder, net = SimpleNamespace(quantization_config=config), network(torch.bfloat16)
    for layer in projections(net, "o_proj").values():
        packed = Fp8Quantize(holder).convert({"weight": layer.weight})
        del layer.weight
        for name, tensor in packed.items():
            layer.register_buffer(name, tensor)
    unpacker = partial(Fp8Dequantize(holder)._dequantize_one, output_dtype=torch.float32)
    return net, config.to_dict(), lambda t: unpacker(t["weight"], t["weight_scale_inv"])


RECIPES = {
    "awq-qwen2": partial(awq, family="qwen2", vocab_size=320, num_hidden_layers=2),
    "awq-partial": partial(awq, skip=("gate_proj", "up_proj", "o_proj"), intermediate_size=32),
    "gptq-int4-actorder": partial(gptq, 4, GROUP, sym=False, desc_act=True),
    "gptq-int4-short-group": partial(gptq, 4, 64, sym=True, desc_act=False),
    "gptq-int8-rows": partial(gptq, 8, -1, sym=False, desc_act=False),
    "w4a16-asymmetric": partial(compressed, "W4A16_ASYM", group_size=GROUP),
    "w4a16-actorder": partial(
        compressed, "W4A16", group_size=GROUP, actorder="group", layout="pack-quantized"
    ),
    "w8a8": partial(compressed, "W8A8", ignore=["re:.*o_proj"]),
    "fp8-dynamic": partial(compressed, "FP8_DYNAMIC"),
    "fp8-static": partial(compressed, "FP8"),
    "fp8-block": partial(compressed, "FP8_BLOCK", block_structure=[16, 32]),
    "fp8-native-block": partial(fp8, (32, 32)),
    "fp8-native-tensor": partial(fp8, None),
}


def write(folder, net, described, unpack):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    config = net.config.to_diff_dict() | {"quantization_config": described}
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True) + "\n")
    tensors = {key: value.contiguous() for key, value in net.state_dict().items()}
    if net.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if net.config.vocab_size > 256:
        write_tokenizer(folder, net.config.vocab_size)

    saved, digests = load_file(folder / "model.safetensors"), {}
    for name in {key.rpartition(".")[0] for key in saved if "scale" in key}:
        own = {k.removeprefix(f"{name}."): v for k, v in saved.items() if k.startswith(f"{name}.")}
        weight = unpack(own) + 0.0  # no negative zeros
        assert weight.dtype == torch.float32
        assert 0.8 < weight.std() * weight.shape[1] ** 0.5 < 1.7, "not the weights that went in"
        digests[name] = hashlib.sha256(weight.numpy().tobytes()).hexdigest()[:16]
    (folder / "unpacked.json").write_text(json.dumps(digests, sort_keys=True) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [name for name in RECIPES if name != "w4a16-actorder"]:
        write(HERE / name, *RECIPES[name]())
