"""Embedders and classifiers give the hidden states and logits that transformers gives."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from brim.errors import SetupError
from brim.models import build_model, native_task
from tests.models.programs import Direct
from tests.models.scoring import mean_error, random_tokens
from tests.tiny import SIZES, read_config, tiny_pooler

TOKENS = random_tokens(70)
SECOND = np.arange(len(TOKENS)) >= 30


def expected(folder, dtype="float32"):
    config = read_config(folder)
    network = getattr(transformers, config["architectures"][0]).from_pretrained(folder, dtype=dtype)
    pair = {"token_type_ids": torch.tensor(SECOND[None]).long()}
    with torch.no_grad():
        inputs = torch.tensor([TOKENS]), pair if config["model_type"] == "bert" else {}
        if native_task(config) == "classify":
            return network(inputs[0], **inputs[1]).logits.float().numpy()
        return network.base_model(inputs[0], **inputs[1])[0][0].float().numpy()


def found(folder, backend="reference"):
    task = "classify" if native_task(read_config(folder)) == "classify" else "embed"
    direct = Direct(folder, backend, task=task)
    kinds = direct.recording.kinds
    direct.body(TOKENS, {kinds: SECOND.astype(np.int32)} if kinds else {})
    summary = len(TOKENS) - 1 if direct.model.causal else 0
    return direct.vectors([summary] if task == "classify" else range(len(TOKENS)))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("BertModel", {}),
        ("BertForMaskedLM", {"hidden_act": "gelu_new"}),
        ("BertForSequenceClassification", {"num_labels": 40}),
        ("RobertaModel", {"type_vocab_size": 1}),
        ("XLMRobertaForSequenceClassification", {"type_vocab_size": 1, "num_labels": 40}),
        ("Qwen3Model", {}),
        ("Qwen2Model", {"is_causal": False}),
        ("MistralForCausalLM", {}),
        ("Qwen2ForSequenceClassification", {"num_labels": 40}),
    ],
)
def test_each_architecture_matches_transformers(tmp_path, name, fields):
    folder = tiny_pooler(tmp_path, name, **fields)
    exact, halved = expected(folder), expected(folder, "bfloat16")

    np.testing.assert_allclose(found(folder), exact, atol=1e-4)
    assert mean_error(found(folder, "cpu"), exact) <= mean_error(halved, exact)


def test_the_old_names_of_a_layer_norm_load(tmp_path):
    file = tiny_pooler(tmp_path, "BertModel") / "model.safetensors"
    before = found(tmp_path)
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(renamed, file)

    np.testing.assert_array_equal(found(tmp_path), before)


def test_roberta_loses_the_positions_before_its_padding():
    fields = {"max_position_embeddings": 514, "pad_token_id": 1}

    assert build_model(fields | {"architectures": ["RobertaModel"]}).max_length == 512
    assert build_model(fields | {"architectures": ["BertModel"]}).max_length == 514


@pytest.mark.parametrize(
    ("name", "task", "fields", "message"),
    [
        ("BertModel", "generate", {}, "BertModel cannot generate"),
        ("LlamaForCausalLM", "classify", {}, "cannot classify"),
        ("WhisperForConditionalGeneration", "embed", {}, "cannot embed"),
        ("BertModel", None, {"position_embedding_type": "rotary"}, "position_embedding_type"),
        ("BertModel", None, {"is_decoder": True}, "is_decoder"),
        ("MistralModel", None, {"is_causal": False}, "windows"),
    ],
)
def test_what_a_checkpoint_cannot_do_is_refused(name, task, fields, message):
    with pytest.raises(SetupError, match=message):
        build_model(SIZES | {"architectures": [name]} | fields, task=task)
