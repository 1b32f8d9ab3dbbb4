"""Checkpoints in a folder, whole and damaged."""

import json
import logging
import shutil

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from brim.errors import SetupError
from brim.ops.parameters import Matrix, Part
from brim.weights.files import ModelFiles
from brim.weights.source import open_source
from tests.models.scoring import Loaded
from tests.reference import as_float32
from tests.tiny import edit_config, read_config, tiny_checkpoint

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"
PART = Part("layer", 3000)
MATRIX = Matrix((PART,), 37)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "my model é")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("padding", [0, 1])
def test_rows_are_read_from_any_offset(tmp_path, dtype, padding):
    weight, path = torch.randn(3000, 37).to(dtype), tmp_path / "model.safetensors"
    save_file({"layer.weight": weight, "a": torch.ones(3)}, path)
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")  # old writers did not align the tensors
    header = (length + padding).to_bytes(8, "little") + data[8 : 8 + length] + b" " * padding
    path.write_bytes(header + data[8 + length :])

    for start, stop in (0, 3000), (1, 2), (777, 2048), (2999, 3000):
        rows = open_source(str(tmp_path), {}).floats(MATRIX, PART, start, stop)
        assert rows.flags.aligned
        np.testing.assert_array_equal(as_float32(rows), weight[start:stop].float().numpy())


@pytest.mark.skipif(not psutil.LINUX, reason="lists the process's mappings")
def test_only_the_rows_asked_for_are_mapped_and_only_while_held(tmp_path):
    save_file({"layer.weight": torch.zeros(3000, 37)}, tmp_path / "model.safetensors")

    def mapped_bytes():
        return sum(m.size for m in psutil.Process().memory_maps() if str(tmp_path) in m.path)

    source = open_source(str(tmp_path), {})
    rows = source.floats(MATRIX, PART, 1000, 1100)
    assert rows.nbytes <= mapped_bytes() < 3000 * 37 * 4 / 3
    del rows
    assert mapped_bytes() == 0


def test_json_may_have_a_bom_and_crlf(folder):
    (folder / "config.json").write_bytes('\ufeff{\r\n"name": "é"\r\n}\r\n'.encode())

    assert ModelFiles(str(folder)).json("config.json") == {"name": "é"}
    assert ModelFiles(str(folder)).json("absent.json") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,}', "not valid JSON.*line 1"),
        ("[]", "object"),
        (POINTER, "git lfs pull"),
        ("[" * 10**5, "not valid JSON"),
    ],
    ids=["comma", "list", "pointer", "nested"],
)
def test_a_bad_json_file_is_named(folder, text, message):
    (folder / "config.json").write_text(text)

    with pytest.raises(SetupError, match=rf"config\.json.*{message}"):
        ModelFiles(str(folder)).json("config.json")


@pytest.mark.parametrize(
    "path", ["/no/such/model", "./absent", "~/absent/model", "a/b/c", "", "x" * 5000]
)
def test_a_mistyped_path_is_not_looked_up_on_the_hub(path):
    with pytest.raises(SetupError, match="There is no folder"):
        ModelFiles(path)


def test_a_file_is_not_a_model(folder):
    with pytest.raises(SetupError, match="Give the folder"):
        ModelFiles(str(folder / "model.safetensors"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: POINTER.encode(), "Git LFS pointer"),
        (lambda data: data[:-1], r"cut short: it has [\d,]+ of [\d,]+ bytes"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"<!doctype html>" * 20, "not a safetensors file"),
    ],
)
def test_a_damaged_weights_file_is_named(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(SetupError, match=rf"model\.safetensors.*{message}"):
        ModelFiles(str(folder)).weights()


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"only pytorch_model\.bin.*save_pretrained"):
        ModelFiles(str(folder)).weights()

    (folder / "pytorch_model.bin").unlink()
    with pytest.raises(SetupError, match="--load-format dummy"):
        ModelFiles(str(folder)).weights()


def test_the_index_decides_which_files_are_read(tmp_path):
    folder = tiny_checkpoint(tmp_path, shard="100KB")
    (folder / "consolidated.safetensors").write_text("another program's copy")
    assert ModelFiles(str(folder)).weights() == folder

    shard = min(folder.glob("model-*"))
    shard.unlink()
    with pytest.raises(SetupError, match=shard.name):
        ModelFiles(str(folder)).weights()

    index = {"weight_map": {"a": "../elsewhere.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SetupError, match="outside the model's folder"):
        ModelFiles(str(folder)).weights()


def test_a_missing_tensor_is_named(folder, tiny_model):
    tensors = load_file(tiny_model / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")

    with pytest.raises(SetupError, match=r"no tensor model\.layers\.1\.mlp\.up_proj\.weight"):
        Loaded(folder)


def test_a_wrong_shape_is_shown_beside_the_right_one(folder):
    with pytest.raises(SetupError, match=r"gate_proj\.weight.*\[160, 64\].*\[128, 64\]"):
        Loaded(edit_config(folder, intermediate_size=128))


def test_dummy_weights_depend_on_the_seed_and_not_on_how_they_are_read():
    whole = open_source(None, {}, 5).floats(MATRIX, PART, 0, 3000)

    np.testing.assert_array_equal(open_source(None, {}, 5).floats(MATRIX, PART, 7, 90), whole[7:90])
    assert (open_source(None, {}, -5).floats(MATRIX, PART, 0, 3000) != whole).any()
    assert len(np.unique(whole, axis=0)) == 3000


def test_what_a_mac_leaves_beside_the_weights_is_skipped(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    (folder / "._own.safetensors").write_bytes(b"resource fork")

    assert ModelFiles(folder).weights() == folder


@pytest.mark.parametrize(
    ("name", "fields", "method"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 64}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64}, "awq"),
    ],
)
def test_an_old_quantizers_own_file_is_read(tmp_path, name, fields, method):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text(json.dumps(fields))

    described = {"quant_method": method, "bits": 4, "group_size": 64}
    assert ModelFiles(tmp_path).config() == {"quantization_config": described}


def test_a_decoders_own_quantization_config_is_the_models(tmp_path):
    described = {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": described}))

    assert described.items() <= ModelFiles(tmp_path).config().items()


def test_an_adapter_given_as_the_model_is_told_what_it_is(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")

    with pytest.raises(SetupError, match="--lora-modules"):
        ModelFiles(tmp_path).config()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, ""),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, ""),
    ],
)
def test_weights_that_the_config_leaves_out_are_remarked(
    tiny_model, caplog, monkeypatch, fields, words
):
    monkeypatch.setattr(logging.getLogger("brim"), "propagate", True)
    open_source(str(tiny_model), read_config(tiny_model) | fields)

    assert words in caplog.text if words else not caplog.text
