"""Adapters in slots give what PEFT gives."""

import json
import shutil

import numpy as np
import pytest
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from brim.engine.adapters import load_adapter
from brim.errors import SetupError
from brim.ops.adapters import adapt
from tests.models.programs import Direct
from tests.models.scoring import mean_error, network_scores, random_tokens, transformers_scores
from tests.tiny import tiny_adapter, tiny_checkpoint
from tests.tiny_quantized import quantize

TOKENS = random_tokens(80)


def peft_scores(base, adapter, dtype="float32"):
    network = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    return network_scores(PeftModel.from_pretrained(network, adapter), TOKENS)


class Slots(Direct):
    def __init__(self, folder, backend="reference"):
        super().__init__(folder, backend, change=lambda recording: adapt(recording, 2, 8))

    def load(self, slot, folder):
        load_adapter(self.backend, self.recording, slot, str(folder))

    def scores_in(self, slot):
        routes, ones = self.recording.adapters, np.ones(len(TOKENS), np.float32)
        self.body(TOKENS, {routes.experts: (ones * slot).astype(np.int32), routes.weights: ones})
        return self.scores(TOKENS)


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    some = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 3}
    uneven = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 3}}
    return [tiny_adapter(folder / str(i), tiny_model, **x) for i, x in enumerate((uneven, some))]


def test_each_slot_is_its_own_adapter_and_none_is_the_base(tiny_model, adapters):
    exact = [
        *(peft_scores(tiny_model, x) for x in adapters),
        transformers_scores(tiny_model, TOKENS),
    ]
    bar = mean_error(transformers_scores(tiny_model, TOKENS, "bfloat16"), exact[-1])
    assert min(mean_error(exact[slot], exact[-1]) for slot in (0, 1)) > 5 * bar

    for backend, bound in (("reference", 2e-5), ("cpu", bar)):
        slots = Slots(tiny_model, backend)
        slots.load(1, adapters[0])  # replaced, and none of it may be left
        for slot, folder in enumerate(adapters):
            slots.load(slot, folder)
        for slot in (0, 1, -1):
            assert mean_error(slots.scores_in(slot), exact[slot]) <= bound


def test_an_adapter_on_a_quantized_model_with_latents_and_experts(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "deepseek_v3")
    twin = quantize(folder, "gptq-int8")
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    adapter, slots = tiny_adapter(tmp_path / "a", twin, target_modules=targets), Slots(folder)
    slots.load(0, adapter)

    np.testing.assert_allclose(slots.scores_in(0), peft_scores(twin, adapter), atol=2e-4)


FIRST = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{FIRST}.lora_A.weight", f"{FIRST}.lora_B.weight"


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"use_dora": True}, None, "use_dora"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({"alpha_pattern": {"(": 1}}, None, "pattern"),
        (
            {},
            lambda t: t | {A: t[A].repeat(2, 1), B: t[B].repeat(1, 2)},
            "16.*--max-lora-rank is 8",
        ),
        ({}, lambda t: t | {B: t[B][:9]}, r"q_proj.lora_B.*\[9, 8\]"),
        ({}, lambda t: t | {B: t[B] / 0}, "finite"),
        ({}, lambda t: {A: t[A]}, "no tensor.*lora_B"),
        ({}, lambda t: {k.replace(".1.", ".2."): v for k, v in t.items()}, "layers.2"),
        ({}, lambda t: {"base_model.model.lm_head.weight": t[A]}, "lm_head.weight"),
        ({}, lambda t: {}, "no tensors"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(
    tiny_model, adapters, tmp_path, fields, change, message
):
    slots, bad = Slots(tiny_model), shutil.copytree(adapters[0], tmp_path / "bad")
    slots.load(0, adapters[1])
    before, config = slots.scores_in(0), bad / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    if change:
        tensors = load_file(adapters[0] / "adapter_model.safetensors")
        save_file(change(tensors), bad / "adapter_model.safetensors")

    with pytest.raises(SetupError, match=message):
        slots.load(0, bad)
    np.testing.assert_array_equal(slots.scores_in(0), before)
