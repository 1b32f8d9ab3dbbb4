"""Quantized formats, against checkpoints that their own libraries packed."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from brim.errors import SetupError
from brim.models import build_model
from brim.ops.parameters import Form, Part
from brim.weights.formats import choose_format
from brim.weights.rounding import e4m3, round_rows
from brim.weights.source import open_source
from tests.models.scoring import Loaded, matrices, mean_error, random_tokens, transformers_scores
from tests.reference import E4M3, dense
from tests.tiny import edit_config, read_config

PACKED = Path(__file__).parent / "packed"
NAMES = sorted(path.parent.name for path in PACKED.glob("*/config.json"))
TOKENS = random_tokens(300, vocab_size=32)
LAYER = "model.layers.0"


def quantized(folder):
    config = read_config(folder)
    found = [matrix for matrix in matrices(build_model(config)) if matrix.form.code != "float"]
    return open_source(str(folder), config), found


def unpacked(folder):
    """Each quantized layer's weights, as brim reads them."""
    source, found = quantized(folder)
    return {
        part.name: rows + 0.0
        for matrix in found
        for part, rows in zip(
            matrix.parts,
            np.split(
                dense(source, matrix), np.cumsum([p.outputs for p in matrix.parts[:-1]], dtype=int)
            ),
            strict=True,
        )
    }


def assert_as_the_library_unpacked(folder):
    weights = unpacked(folder)
    digests = {name: hashlib.sha256(w.tobytes()).hexdigest()[:16] for name, w in weights.items()}
    assert digests == json.loads((folder / "unpacked.json").read_text())


def edited(name, tmp_path, change=lambda tensors: None, **fields):
    folder = shutil.copytree(PACKED / name, tmp_path / name)
    tensors = load_file(PACKED / name / "model.safetensors")
    tensors = {key: value.clone() for key, value in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return edit_config(folder, quantization_config=described(name) | fields)


def described(name):
    return read_config(PACKED / name)["quantization_config"]


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_bit_for_bit_the_librarys(name):
    assert_as_the_library_unpacked(PACKED / name)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(NAMES), st.data())
def test_any_rows_are_those_rows_of_the_whole(name, data):
    source, found = quantized(PACKED / name)
    matrix = data.draw(st.sampled_from(found))
    part = matrix.parts[-1]
    start = data.draw(st.integers(0, part.outputs - 1))
    stop = data.draw(st.integers(start + 1, part.outputs))

    whole, piece = (
        source.codes(matrix, part, *rows) for rows in ((0, part.outputs), (start, stop))
    )

    for field, dtype in {"codes": np.uint8, "scales": np.float32, "zeros": np.int16}.items():
        expected = getattr(whole, field)[start:stop].astype(dtype)
        np.testing.assert_array_equal(getattr(piece, field), expected, strict=True)
        assert getattr(piece, field).flags.c_contiguous


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_scores_as_its_float32_twin_does(name, tmp_path):
    folder, twin = PACKED / name, shutil.copytree(PACKED / name, tmp_path / "twin")
    config, weights = read_config(folder), unpacked(folder)
    tensors = {
        key: value.float()
        for key, value in load_file(folder / "model.safetensors").items()
        if key.rpartition(".")[0] not in weights
        or (key.endswith(".bias") and config["model_type"] == "qwen2")
    }
    tensors |= {f"{layer}.weight": torch.tensor(w).contiguous() for layer, w in weights.items()}
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    edit_config(twin, without=["quantization_config"])
    exact, halved = (transformers_scores(twin, TOKENS, t) for t in ("float32", "bfloat16"))

    np.testing.assert_allclose(Loaded(folder).scores(TOKENS), exact, atol=2e-4)
    # W8A8 rounds activations to 8 bits, and is held to the bound of `--quantization int8`.
    allowed = mean_error(halved, exact) * (2 if name == "w8a8" else 1)
    assert mean_error(Loaded(folder, "cpu").scores(TOKENS), exact) <= allowed


@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
@pytest.mark.parametrize(
    ("name", "ones"), [("gptq-int4-actorder", 0x1111_1111), ("gptq-int8-rows", 0x0101_0101)]
)
def test_both_conventions_of_gptq_zeros_give_the_same_weights(name, ones, key, tmp_path):
    def add_one(tensors):
        tensors |= {k: zeros + ones for k, zeros in tensors.items() if k.endswith("qzeros")}

    assert_as_the_library_unpacked(edited(name, tmp_path, add_one, **{key: "gptq_v2"}))


def test_a_gptq_zero_point_of_zero_leaves_its_neighbours_alone(tmp_path):
    def store_less_one(tensors):
        tensors[f"{LAYER}.self_attn.q_proj.qzeros"][0, 0] = 0x7654_3210 - 0x1111_1111

    source, (qkv, *_) = quantized(edited("gptq-int4-actorder", tmp_path, store_less_one))

    assert source.codes(qkv, qkv.parts[0], 0, 8).zeros[:, 0].tolist() == list(range(8))


def test_an_order_that_cannot_be_honoured_is_refused(tmp_path):
    def flip(tensors):
        tensors[f"{LAYER}.self_attn.k_proj.g_idx"] = tensors[
            f"{LAYER}.self_attn.k_proj.g_idx"
        ].flip(0)

    def unbalance(tensors):
        tensors[f"{LAYER}.mlp.down_proj.g_idx"][:] = 0

    for place, change, fields, message in [
        ("a", flip, {}, r"k_proj.*group the inputs differently"),
        ("b", unbalance, {}, r"down_proj\.g_idx does not put 32 inputs"),
        ("c", lambda tensors: None, {"desc_act": False}, "desc_act"),
    ]:
        with pytest.raises(SetupError, match=message):
            unpacked(edited("gptq-int4-actorder", tmp_path / place, change, **fields))


def test_a_config_that_disagrees_with_the_tensors_is_explained(tmp_path):
    with pytest.raises(SetupError, match=r"qzeros .* is I32 \[2, 8\].*calls for I32 \[4, 8\]"):
        Loaded(edited("awq-qwen2", tmp_path, group_size=16))
    with pytest.raises(SetupError, match="`sym` to false"):
        Loaded(edited("gptq-int8-rows", tmp_path, sym=True))
    with pytest.raises(SetupError, match=r"q_proj\.qweight.*check quantization_config"):
        Loaded(edit_config(tmp_path / "awq-qwen2", without=["quantization_config"]))


CHANNELS = {"weights": {"num_bits": 8, "strategy": "channel"}}
TWO_RULES = {
    "all": {"targets": ["Linear"], **CHANNELS},
    "some": {"targets": ["re:.*down_proj"], "weights": {"num_bits": 4, "group_size": 32}},
}


@pytest.mark.parametrize(
    ("name", "fields", "codes"),
    [
        ("awq-qwen2", {"modules_to_not_convert": ["visual"]}, "float int4 int4 float"),
        ("awq-qwen2", {"modules_to_not_convert": ["mlp"]}, "float int4 float float"),
        ("gptq-int8-rows", {"lm_head": True}, "float int8 int8 int8"),
        (
            "gptq-int8-rows",
            {"modules_in_block_to_quantize": [["mlp.down_proj"]]},
            "float float int8 float",
        ),
        (
            "gptq-int8-rows",
            {"dynamic": {"-:.*o_proj": {}, r"+:.*\.0\.": {"bits": 4}}},
            "float float int4 float",
        ),
        ("fp8-native-block", {}, "fp8 float fp8 float"),
        ("fp8-native-block", {"ignored_layers": ["n_proj"]}, "fp8 float float float"),
        ("fp8-native-block", {"ignored_layers": [f"{LAYER}.mlp"]}, "fp8 float float float"),
        (
            "fp8-native-block",
            {"modules_to_not_convert": ["mlp.down", "vis.*"]},
            "float fp8 fp8 float",
        ),
        (
            "w4a16-asymmetric",
            {"ignore": ["re:.*visual.*", f"{LAYER}.mlp.down_proj"]},
            "float int4 float int4",
        ),
        ("w4a16-asymmetric", {"config_groups": TWO_RULES}, "int8 int8 int4 float"),
    ],
)
def test_each_formats_list_of_layers_is_honoured(name, fields, codes):
    stored = choose_format({"quantization_config": described(name) | fields})
    layers = (
        "visual.blocks.0.attn.qkv",
        f"{LAYER}.self_attn.o_proj",
        f"{LAYER}.mlp.down_proj",
        "lm_head",
    )

    assert [stored.matrix((Part(layer, 64),), 64).form.code for layer in layers] == codes.split()


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("awq-qwen2", "awq"),
        ("awq-qwen2", "awq_marlin"),
        ("gptq-int8-rows", "gptq_marlin"),
        ("gptq-int8-rows", "GPTQ"),
        ("w8a8", "compressed-tensors"),
        ("fp8-native-block", "fp8"),
    ],
)
def test_vllms_names_confirm_the_checkpoints_format(name, option):
    config = read_config(PACKED / name)

    assert matrices(build_model(config, option)) == matrices(build_model(config))


FP4 = {"a": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float"}}}


@pytest.mark.parametrize(
    ("name", "fields", "option", "message"),
    [
        ("awq-qwen2", {"quant_method": "bitsandbytes"}, None, "'bitsandbytes'.*Supported: awq"),
        ("awq-qwen2", {"version": "gemv"}, None, "'gemv'"),
        ("awq-qwen2", {"modules_to_not_convert": ["k_proj"]}, None, "k_proj.*alike"),
        ("awq-qwen2", {}, "gptq", "gptq does not match.*awq"),
        ("awq-qwen2", {}, "int8", "already quantized"),
        ("awq-qwen2", {}, "gguf", "gguf is not supported.*int10"),
        ("gptq-int8-rows", {"bits": 3}, None, "3 is not supported.*4, 8"),
        ("gptq-int8-rows", {"checkpoint_format": "marlin"}, None, "'marlin'"),
        ("gptq-int8-rows", {"dynamic": {"-:(": {}}}, None, "pattern"),
        ("fp8-native-block", {"fmt": "e5m2"}, None, "e5m2"),
        ("w8a8", {"config_groups": TWO_RULES, "format": "nvfp4-pack-quantized"}, None, "nvfp4"),
        ("w8a8", {"config_groups": FP4}, None, "num_bits 4"),
        ("w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse-24"),
        ("w8a8", {"transform_config": {"config_groups": {}}}, None, "transform_config"),
        (
            "w8a8",
            {"config_groups": {"a": {"targets": ["Embedding"], **CHANNELS}}},
            None,
            "embeddings",
        ),
    ],
)
def test_anything_else_is_refused_by_name(name, fields, option, message):
    config = read_config(PACKED / name) | {"quantization_config": described(name) | fields}

    with pytest.raises(SetupError, match=message):
        build_model(config, option)


def test_qwens_gptq_checkpoints_quantize_only_routed_experts_and_those_alike():
    config = read_config(PACKED.parents[1] / "models/configs/qwen3.5-122b-a10b")
    config["text_config"] |= {"num_hidden_layers": 4, "num_experts": 8}
    left = {f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")}
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "dynamic": left}

    for matrix in matrices(build_model(config)):
        assert (matrix.form.code == "int4") == (".experts." in matrix.parts[0].name)
    left[r"-:.*experts\.5\."] = {}
    with pytest.raises(SetupError, match=r"experts\.5\..* like the layer's other experts"):
        matrices(build_model(config))


def test_a_float_checkpoint_cannot_be_called_awq(tiny_model):
    with pytest.raises(SetupError, match=r"awq needs a checkpoint.*int8"):
        build_model(read_config(tiny_model), "awq")


def test_forms_say_whether_the_format_rounds_activations():
    def form(name):
        return quantized(PACKED / name)[1][0].form

    assert form("w8a8") == Form("int8", coarse_inputs=True)
    assert form("fp8-static") == Form("fp8", coarse_inputs=True)
    assert form("w4a16-actorder") == Form("int4", 32, shuffled=True)


def test_float8_rounds_as_torch_does():
    every_bfloat16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    values = every_bfloat16[np.abs(every_bfloat16) <= 448]
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, 448)])

    expected = torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8)

    np.testing.assert_array_equal(e4m3(values), expected.numpy())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.sampled_from(["int8", "fp8"]),
    st.integers(1, 200),
    st.integers(1, 1500),
    st.integers(-40, 40),
)
def test_rounding_on_load_is_to_the_nearest_code(code, rows, inputs, power):
    floats = np.random.default_rng(rows).standard_normal((rows, inputs), np.float32) * 2.0**power
    floats[rows // 2] = 0

    read = round_rows(floats, code)

    values = E4M3[read.codes] if code == "fp8" else read.codes - read.zeros
    half_step = np.maximum(np.abs(values) / 16, 2.0**-10) if code == "fp8" else 0.5
    assert (np.abs(values - floats / read.scales) <= half_step * 1.0001).all()
    assert set(np.abs(values).max(axis=1)) <= {0, 448 if code == "fp8" else 127}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["float", "int8", "int10", "fp8", *NAMES])
def test_dummy_weights_give_finite_and_varied_scores(name, backend):
    config = read_config(PACKED / (name if name in NAMES else "awq-qwen2"))
    config |= {"num_hidden_layers": 12, "layer_types": None}
    if name not in NAMES:
        del config["quantization_config"]
    option = name if name in ("int8", "int10", "fp8") else None

    scores = Loaded(None, backend, config=config, quantization=option).scores(TOKENS[:40])

    assert np.isfinite(scores).all()
    assert 0.05 < scores.std() < 10


@pytest.mark.parametrize("name", NAMES)
@settings(derandomize=True, max_examples=5, deadline=None)
@given(st.randoms())
def test_any_piece_of_a_matrix_is_that_piece_of_the_whole(name, random):
    source, found = quantized(PACKED / name)
    whole = random.choice(found)
    rows = [range(*sorted(random.sample(range(part.outputs + 1), 2))) for part in whole.parts]
    first = random.randrange(0, whole.inputs, whole.input_unit)
    columns = range(
        first, whole.inputs if whole.form.shuffled else random.randint(first + 1, whole.inputs)
    )
    piece = whole.with_outputs(rows).with_inputs(columns, bias=False)

    starts = np.cumsum([0, *(part.outputs for part in whole.parts)])
    kept = [start + row for start, run in zip(starts, rows, strict=False) for row in run]
    expected = dense(source, whole)[kept][:, columns]
    np.testing.assert_array_equal(dense(source, piece), expected)
    np.testing.assert_array_equal(dense(source, replace(piece, form=Form())), expected)
