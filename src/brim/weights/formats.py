"""What config.json says of quantization: the form of each layer, and how its tensors are packed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.ops.parameters import Form, Matrix, Part
from brim.weights.fields import Json, Size, read_fields
from brim.weights.names import EMBEDDINGS, HEAD, spellings

_WHERE = "quantization_config in config.json"
_Group = Annotated[int, Meta(ge=-1)]  # -1 for a whole row


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored. `packing` names its reader in `unpack`."""

    form: Form
    packing: Literal["float", "awq", "gptq", "gptq_v2", "packed", "bytes", "mxfp4"] = "float"
    scale_rows: int = 1  # output rows that share their scales


_FLOATS = Scheme(Form())


@dataclass(frozen=True)
class Format:
    scheme: Callable[[str], Scheme]  # of the linear layer with this name

    def matrix(self, parts: tuple[Part, ...], inputs: int, bias: bool = False) -> Matrix:
        form, *others = {self.scheme(part.name).form for part in parts}
        if others:
            raise SetupError(
                f"{', '.join(part.name for part in parts)} are multiplied as one matrix, but "
                "the checkpoint's quantization_config does not quantize them alike."
            )
        if not 0 < form.group < inputs:
            form = replace(form, group=0, shuffled=False)
        return Matrix(parts, inputs, bias, form=form)

    def as_head(self, table: Matrix) -> Matrix:
        """Floats that give logits. Quantizing on load makes a second, smaller copy of them."""
        form = self.scheme(HEAD).form
        return replace(table, form=form) if form.on_load else table


def matches(pattern: str, name: str, where: str = _WHERE) -> bool:
    try:
        return any(re.match(pattern, spelt) for spelt in spellings(name))
    except re.error as error:
        raise SetupError(f"Cannot use the pattern {pattern!r} of {where}: {error}.") from None


def _listed(name: str, modules: list[str] | None) -> bool:
    """An entry is a run of whole components of a name: `mlp.gate` is not `mlp.gate_proj`."""
    text = " ".join(f".{spelt}." for spelt in spellings(name))
    return any(f".{module.strip('.')}." in text for module in modules or ())


def _in_a_block(name: str) -> bool:
    """AWQ's and GPTQ's writers quantize only the language model's layers, and do not say so."""
    return name.startswith(("model.layers.", "encoder.layer."))


def _refuse(field: str, value: object, supported: str) -> SetupError:
    return SetupError(f"{field} {value!r} is not supported ({_WHERE}). Supported: {supported}.")


def _integers(bits: int) -> Literal["int4", "int8"]:
    if bits not in (4, 8):
        raise _refuse("A width in bits of", bits, "4, 8")
    return "int4" if bits == 4 else "int8"


class _Awq(Struct):
    bits: int = 4
    group_size: _Group = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None  # newer files' name for `version`
    modules_to_not_convert: list[str] | None = None

    def scheme(self, name: str) -> Scheme:
        if (layout := (self.version or self.format or "gemm").lower()) != "gemm":
            raise _refuse("AWQ version", layout, "gemm")
        if self.bits != 4:
            raise _refuse("AWQ with bits", self.bits, "4")
        # AutoAWQ takes any part of a name for a match.
        text = " ".join(spellings(name))
        if not _in_a_block(name) or any(part in text for part in self.modules_to_not_convert or ()):
            return _FLOATS
        return Scheme(Form("int4", max(self.group_size, 0), offsets=True), "awq")


class _Gptq(Struct):
    bits: int
    group_size: _Group = 128
    desc_act: bool = False
    sym: bool = True
    lm_head: bool = False
    checkpoint_format: str | None = None
    format: str | None = None  # newer files' name for `checkpoint_format`
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"
    modules_in_block_to_quantize: list[list[str] | str] | None = None
    dynamic: dict[str, Json] | None = None  # the first pattern to match a layer decides

    def scheme(self, name: str) -> Scheme:
        layout = "marlin" if self.is_marlin_format else self.checkpoint_format or self.format
        if layout not in (None, "gptq", "gptq_v2"):
            raise _refuse("GPTQ checkpoint_format", layout, "gptq, gptq_v2")
        if not (self.lm_head if name == HEAD else _in_a_block(name) and self._chosen(name)):
            return _FLOATS
        own = self
        for pattern, changes in (self.dynamic or {}).items():
            if matches(pattern.removeprefix("-:").removeprefix("+:"), name):
                if pattern.startswith("-:"):
                    return _FLOATS
                shared = {key: getattr(self, key) for key in self.__struct_fields__}
                own = read_fields(shared | changes, _Gptq, _WHERE)
                break
        form = Form(_integers(own.bits), max(own.group_size, 0), not own.sym, own.desc_act)
        return Scheme(form, "gptq_v2" if layout == "gptq_v2" else "gptq")

    def _chosen(self, name: str) -> bool:
        groups = self.modules_in_block_to_quantize
        return not groups or any(_listed(name, [g] if isinstance(g, str) else g) for g in groups)


class _Fp8(Struct):
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None

    def scheme(self, name: str) -> Scheme:
        left = [HEAD, *(self.ignored_layers or ()), *(self.modules_to_not_convert or ())]
        starts = rf"(?:{'|'.join(left)})(\.|$)"
        if _listed(name, left) or name.endswith(tuple(left)) or matches(starts, name):
            return _FLOATS
        if self.weight_block_size is None:
            return Scheme(Form("fp8", coarse_inputs=True), "bytes")
        rows, group = self.weight_block_size
        return Scheme(Form("fp8", group, coarse_inputs=True), "bytes", rows)


class _Mxfp4(Struct):
    def scheme(self, name: str) -> Scheme:
        return Scheme(Form("fp4", 32), "mxfp4") if ".experts." in name else _FLOATS


class _Numbers(Struct):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _Group | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: bool | str | None = None


class _Rule(Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    config_groups: dict[str, _Rule] = {}
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: Json | None = None
    transform_config: Json | None = None

    def scheme(self, name: str) -> Scheme:
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise _refuse("The sparse format", sparsity, "dense")
        if self.transform_config:
            raise SetupError(f"transform_config (rotated weights) is not supported ({_WHERE}).")
        rule = self._rule(name)
        if rule is None or rule.weights is None:
            return _FLOATS

        weights, inputs, layout = rule.weights, rule.input_activations, rule.format or self.format
        layouts = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
        if layout not in layouts:
            raise _refuse("The compressed-tensors format", layout, ", ".join(layouts))
        if weights.type == "float" and (weights.num_bits != 8 or not weights.symmetric):
            raise _refuse("A float type with num_bits", weights.num_bits, "symmetric FP8")
        if weights.strategy not in (None, "tensor", "channel", "group", "block"):
            raise _refuse("The strategy", weights.strategy, "tensor, channel, group, block")
        rows, group = weights.block_structure or (1, max(weights.group_size or 0, 0))
        form = Form(
            "fp8" if weights.type == "float" else _integers(weights.num_bits),
            group,
            offsets=not weights.symmetric,
            shuffled=weights.actorder in (True, "group", "dynamic"),
            coarse_inputs=inputs is not None
            and (inputs.type, inputs.num_bits, weights.num_bits) == (weights.type, 8, 8),
        )
        return Scheme(form, "packed" if layout == "pack-quantized" else "bytes", rows)

    def _rule(self, name: str) -> _Rule | None:
        """A target is a layer's name, a pattern or a class, and they take precedence so."""
        names = spellings(name)

        def hits(target: str) -> bool:
            if target.startswith("re:"):
                return matches(target.removeprefix("re:"), name)
            return target in names or target == "Linear"

        if any(map(hits, self.ignore or ())):
            return None
        rules = {target: rule for rule in self.config_groups.values() for target in rule.targets}
        if "Embedding" in rules or EMBEDDINGS in rules:
            raise SetupError(f"Quantized embeddings are not supported ({_WHERE}).")
        ranked = sorted(filter(hits, rules), key=lambda t: (t not in names, t == "Linear", t))
        return rules[ranked[0]] if ranked else None


_METHODS: dict[str, type[_Awq | _Gptq | _Fp8 | _Mxfp4 | _CompressedTensors]] = {
    "awq": _Awq,
    "gptq": _Gptq,
    "fp8": _Fp8,
    "mxfp4": _Mxfp4,
    "compressed-tensors": _CompressedTensors,
}
_ALIASES = {  # vLLM's other names, most of which choose one of its kernels
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    "fp8_per_channel": "fp8",
}
_ON_LOAD = {
    "int8": Form("int8", on_load=True),
    "int10": Form("int10", on_load=True),
    "fp8": Form("fp8", on_load=True),
}


def _method(name: object) -> str:
    return _ALIASES.get(str(name).lower(), str(name).lower())


def choose_format(config: Json, quantization: str | None = None, round_head: bool = True) -> Format:
    """The checkpoint's own format, which `quantization` may confirm, or else one made on load."""
    asked = _method(quantization) if quantization else None
    if asked and asked not in (known := dict.fromkeys([*_METHODS, *_ON_LOAD, *_ALIASES])):
        raise SetupError(
            f"--quantization {quantization} is not supported. Supported: {', '.join(known)}."
        )

    if described := config.get("quantization_config") or config.get("compression_config"):
        named = read_fields(described, Json, _WHERE).get("quant_method")
        if (method := _method(named)) not in _METHODS:
            raise _refuse("The quantization method", named, ", ".join(_METHODS))
        if asked not in (None, method):
            raise SetupError(
                f"--quantization {quantization} does not match the checkpoint, which is already "
                f"quantized as {method}. Leave the option out."
            )
        return Format(read_fields(described, _METHODS[method], _WHERE).scheme)

    if asked and asked not in _ON_LOAD:
        raise SetupError(
            f"--quantization {quantization} needs a checkpoint in that format, and this one's "
            f"config.json has no quantization_config. To quantize on load: {', '.join(_ON_LOAD)}."
        )
    body = Scheme(_ON_LOAD[asked]) if asked else _FLOATS
    # With 8 bits in its head too, SmolLM2-135M's error in int8 is a fifth larger.
    head = Scheme(_ON_LOAD["int10"]) if asked and round_head else _FLOATS
    return Format(lambda name: head if name == HEAD else body)
