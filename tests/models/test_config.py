"""The spellings, defaults and refusals of config.json."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from brim import LLM, SamplingParams
from brim.config.resolve import options_from_keywords
from brim.errors import SetupError
from brim.models import build_model
from brim.models.architectures import ARCHITECTURES, read_settings
from brim.models.families import FAMILIES
from brim.models.rope import read_rope
from brim.models.settings import Settings
from brim.ops.parameters import Constant
from brim.startup import plan_for
from brim.weights.files import ModelFiles
from tests.models.scoring import Loaded, matrices, parameters, random_tokens, transformers_scores
from tests.tiny import SIZES, edit_config, read_config, tiny_checkpoint

TYPES = [known.model_type for known in ARCHITECTURES if known.name.endswith("ForCausalLM")]
TYPES = [f"{name}_text" if name.startswith(("gemma", "qwen3_5")) else name for name in TYPES]
LLAMA = SIZES | {"architectures": ["LlamaForCausalLM"]}
TOKENS = random_tokens(100)


@pytest.mark.parametrize("family", TYPES)
def test_a_tied_head_is_the_same_however_it_is_saved(tmp_path, family):
    folder = tiny_checkpoint(tmp_path / "a", family, tie_word_embeddings=True, head_dim=16)
    tensors = load_file(folder / "model.safetensors")
    table = tensors.pop("model.embed_tokens.weight")
    assert "lm_head.weight" not in tensors
    scores = Loaded(folder).scores(TOKENS)
    np.testing.assert_allclose(scores, transformers_scores(folder, TOKENS), atol=2e-4)

    other = shutil.copytree(folder, tmp_path / "b")
    for names in (["lm_head", "model.embed_tokens"], ["lm_head"]):
        copies = {f"{name}.weight": table.clone() for name in names}
        save_file(tensors | copies, other / "model.safetensors")
        np.testing.assert_array_equal(Loaded(other).scores(TOKENS), scores)

    with pytest.raises(SetupError, match=r"no tensor lm_head\.weight.*tie_word_embeddings"):
        Loaded(edit_config(folder, tie_word_embeddings=False))


@pytest.mark.parametrize("own_head", [False, True])
def test_a_saved_head_that_differs_anywhere_is_planned_for_and_used(tmp_path, own_head):
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    head[-1] *= -1 if own_head else 1
    save_file(tensors, folder / "model.safetensors")
    tokens, options = [*TOKENS, len(head) - 1], {"skip_tokenizer_init": True, "max_model_len": 128}

    with LLM(folder, **options) as llm:
        (answer,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(prompt_logprobs=0))

    scores = [top[x].logprob for x, top in zip(tokens[1:], answer.prompt_logprobs[1:], strict=True)]
    np.testing.assert_allclose(scores, transformers_scores(folder, tokens), atol=0.01)
    found, forced = (
        plan_for(options_from_keywords(folder, **options, hf_overrides=changes), ModelFiles(folder))
        for changes in ({}, {"tie_word_embeddings": not own_head})
    )
    assert found.tied != own_head and found.lines == forced.lines


def test_tied_embeddings_are_stored_once():
    tied, untied = (build_model(LLAMA | {"tie_word_embeddings": tie}) for tie in (True, False))

    assert len(matrices(tied)) == len(matrices(untied)) - 1


@pytest.mark.parametrize("round_head", [True, False])
def test_quantizing_on_load_leaves_the_table_as_floats(round_head):
    config = LLAMA | {"tie_word_embeddings": True}
    table, *rest = matrices(build_model(config, "int8", round_head))

    assert table.form.code == "float"
    assert [matrix.form.code for matrix in rest] == ["int8"] * 8 + ["int10"] * round_head
    assert (rest[-1].parts == table.parts) == round_head


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_yarn_lengthens_the_context(tmp_path, key):
    scaling = {key: "yarn", "factor": 4, "original_max_position_embeddings": 128}
    folder, tokens = (
        tiny_checkpoint(tmp_path, "qwen2", max_position_embeddings=128),
        random_tokens(410),
    )
    edit_config(folder, without=["rope_parameters"], rope_theta=1e4, rope_scaling=scaling)

    assert build_model(read_config(folder)).max_length == 512
    np.testing.assert_allclose(
        Loaded(folder).scores(tokens), transformers_scores(folder, tokens), atol=5e-4
    )


def test_theta_is_found_in_either_place(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    default = Loaded(folder).scores(TOKENS)
    inside = Loaded(edit_config(folder, rope_parameters={"rope_theta": 500000})).scores(TOKENS)
    edit_config(folder, without=["rope_parameters"], rope_theta=500000, rope_scaling=None)

    np.testing.assert_array_equal(Loaded(folder).scores(TOKENS), inside)
    np.testing.assert_allclose(inside, transformers_scores(folder, TOKENS), atol=2e-4)
    assert np.abs(inside - default).max() > 0.1


def test_an_old_style_override_keeps_a_new_style_theta():
    scaling = {"rope_scaling": {"type": "linear", "factor": 2}}
    new = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}

    assert (
        build_model(new | scaling).rope == build_model(LLAMA | {"rope_theta": 5e5} | scaling).rope
    )
    assert build_model(new | scaling).max_length == 2 * SIZES["max_position_embeddings"]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 0, "layer_types": None}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2, "layer_types": None}),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["full_attention"] * 2}),
        ("mistral", {"layer_types": ["full_attention"] * 2}),
        ("llama", {"logits_scaling": 4.0}),
    ],
)
def test_a_window_that_is_switched_off_changes_nothing(tmp_path, family, fields):
    folder = tiny_checkpoint(tmp_path, family, sliding_window=None)
    plain = Loaded(folder).scores(TOKENS)

    edit_config(folder, sliding_window=32, **fields)

    np.testing.assert_array_equal(Loaded(folder).scores(TOKENS), plain)


@pytest.mark.parametrize("family", TYPES)
def test_absent_fields_take_the_defaults_of_transformers(family):
    from transformers import AutoConfig

    sizes = {"vocab_size": 8, "hidden_size": 2048, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 128, "num_experts_per_tok": 2}
    saved = json.loads(AutoConfig.for_model(family, **sizes).to_json_string())
    sparse, full = read_settings(sizes | {"model_type": family}), read_settings(saved)

    spelled_out = {"sliding_window", "rope_parameters", "num_experts", "num_local_experts"}
    for name in {*full.__struct_fields__, "experts"} - spelled_out:
        assert getattr(sparse, name) in (getattr(full, name), None), name  # None is derived

    def derived(settings, layer):
        own = settings.of_layer(layer) if "gemma" in family else settings
        return own.head_size, own.kv_heads, own.window(layer), read_rope(own)

    assert [derived(sparse, i) for i in range(30)] == [derived(full, i) for i in range(30)]


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gemma-3-4b", 3.9),  # without its tower
        ("gemma-4-12b", 12.0),
        ("gemma-4-31b", 31.3),
        ("gemma-4-e4b", 7.7),  # without its 0.3 for sound
        ("glm-4.7", 353),
        ("gpt-oss-20b", 20.9),
        ("qwen3-vl-8b", 8.8),
        ("qwen3.5-122b-a10b", 122),
        ("qwen3.5-9b", 9.4),
    ],
)
def test_published_shapes_come_to_their_stated_sizes(name, billions):
    used = matrices(build_model(read_config(Path(__file__).parent / "configs" / name)))

    assert sum(x.outputs * x.inputs for x in used) == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel.*Supported: .*Qwen3.* ForCausalLM",
        ),
        ({"architectures": ["LlamaForQuestionAnswering"], "model_type": "llama"}, "Question"),
        ({"architectures": None}, "No architecture"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'.*yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "by layer type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, r"\(4\).*num_key_value_heads \(3\)"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"head_dim": 7}, "head_dim"),
        (
            {"architectures": ["Qwen3ForCausalLM"], "layer_types": ["linear_attention"]},
            "linear_att",
        ),
    ],
)
def test_what_is_not_built_is_refused_by_name_in_one_line(fields, message):
    with pytest.raises(SetupError, match=message) as refusal:
        build_model(LLAMA | fields)

    assert "\n" not in str(refusal.value)


ODD = st.sampled_from(
    [None, True, -1, 0, 1, 3, 0.5, 1e308, float("inf"), float("nan"), "", "yarn", [], {}]
)
ROPE_KEYS = (
    "factor",
    "rope_theta",
    "beta_fast",
    "mscale",
    "mscale_all_dim",
    "low_freq_factor",
    "type",
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from(list(FAMILIES)),
    st.dictionaries(st.sampled_from(Settings.__struct_fields__), ODD, max_size=1),
    st.sampled_from(["default", "linear", "llama3", "yarn"]),
    st.dictionaries(st.sampled_from(ROPE_KEYS), ODD, max_size=2),
)
def test_an_odd_value_is_used_or_refused(family, fields, kind, rope):
    scaling = {"rope_scaling": {"type": kind, "factor": 2} | rope}
    with suppress(SetupError):
        model = build_model(SIZES | {"model_type": family} | scaling | fields)
        assert matrices(model)
        assert all(np.isfinite(x.values).all() for x in parameters(model, Constant))
        assert model.max_length > 0


def test_building_a_model_imports_no_array_library():
    code = (
        f"import sys, brim.models; brim.models.build_model({LLAMA}); print('numpy' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_every_eos_in_generation_config_stops(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    sevens = [
        SamplingParams(max_tokens=5, logit_bias={7: 100}, ignore_eos=x) for x in (False, True)
    ]

    with LLM(folder, memory_budget="600MiB", max_model_len=64) as llm:
        stopped, ran_on = (r.outputs[0] for r in llm.generate(["a", "a"], sevens, use_tqdm=False))

    assert (stopped.token_ids, stopped.finish_reason) == ([7], "stop")
    assert (ran_on.token_ids, ran_on.finish_reason) == ([7] * 5, "length")
