"""Every family and variant gives what transformers gives."""

import numpy as np
import pytest
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.models.scoring import (
    PATHS,
    Loaded,
    mean_error,
    network_scores,
    random_tokens,
    scores_by,
    transformers_scores,
    unread_tensors,
)
from tests.tiny import PROSE, edit_config, tiny_checkpoint, tiny_network
from tests.tiny_quantized import quantize, to_mxfp4

ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
ALTERNATING = ["sliding_attention", "full_attention"]
DEEPSEEK_YARN = {"mscale": 0.707, "mscale_all_dim": 0.707}
GROUPED = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
GROUPED |= {"routed_scaling_factor": 2.0, "attention_bias": True, "mlp_bias": True}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
SHARING = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "layer_types": ALTERNATING * 2}
SHARING |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
GEMMA_EXPERTS |= {
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
VARIANTS = {
    "gemma3": ("gemma3_text", {"rope_parameters": GEMMA_ROPE}),
    "gemma4-sharing": ("gemma4_text", SHARING | {"final_logit_softcapping": 3.0}),
    "gemma4-experts": ("gemma4_text", GEMMA_EXPERTS),
    "gemma4-unified": ("gemma4_unified_text", {}),
    "glm4-moe": ("glm4_moe", {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "gpt-oss": ("gpt_oss", {}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "llama-odd-sizes": (
        "llama",
        {
            "hidden_size": 72,
            "num_attention_heads": 6,
            "head_dim": 20,
            "intermediate_size": 100,
            "vocab_size": 517,
        },
    ),
    "llama-tied-fp16": ("llama", {"tie_word_embeddings": True, "dtype": "float16"}),
    "llama-sharded-fp32": ("llama", {"dtype": "float32", "shard": "100KB"}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "yarn-tuned": (
        "qwen3",
        {
            "rope_parameters": YARN
            | {
                "beta_fast": 8.0,
                "beta_slow": 2.0,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
            }
        },
    ),
    "yarn-gain": ("llama", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    "mistral-window": ("mistral", {"sliding_window": 32, "head_dim": 32}),
    "ministral": ("ministral", {"sliding_window": 17, "head_dim": 16, "layer_types": ALTERNATING}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"num_key_value_heads": 4, "attention_bias": True}),
    "qwen3-moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3-moe-stepped": ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 3}),
    "granitemoe": ("granitemoe", {"tie_word_embeddings": True}),
    "deepseek-v2": ("deepseek_v2", {"rope_parameters": YARN | DEEPSEEK_YARN}),
    "deepseek-v2-grouped": ("deepseek_v2", GROUPED | {"q_lora_rank": 24, "v_head_dim": 20}),
    "deepseek-v3": ("deepseek_v3", {"rope_parameters": YARN | DEEPSEEK_YARN, "rms_norm_eps": 0.01}),
}
TOKENS = random_tokens(150)


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    family, config = VARIANTS[request.param]
    folder = tiny_checkpoint(tmp_path_factory.mktemp(request.param), family, **config)
    return folder, *(transformers_scores(folder, TOKENS, t) for t in ("float32", "bfloat16"))


@pytest.mark.parametrize("path", ["prefill", "chunked", "cached"])
def test_the_reference_back_end_matches_float32(variant, path):
    folder, exact, _ = variant
    which, scores = scores_by(path, folder, TOKENS, "reference")

    np.testing.assert_allclose(scores, exact[which], atol=2e-4)


def test_the_cpu_is_closer_to_float32_than_bfloat16_is_and_the_same_by_any_path(variant):
    folder, exact, halved = variant
    (_, whole), *others = (scores_by(path, folder, TOKENS, "cpu") for path in PATHS)

    assert mean_error(whole, exact) <= mean_error(halved, exact)
    for which, scores in others:
        np.testing.assert_array_equal(scores, whole[which])


def test_each_can_be_quantized_on_load(variant):
    folder, exact, _ = variant
    rounded, other = Loaded(folder, quantization="int8").scores(TOKENS), np.roll(exact, 1)

    assert 2e-4 < mean_error(rounded, exact) < mean_error(other, exact) / 5


def test_exactly_the_saved_tensors_are_read(variant):
    assert unread_tensors(variant[0]) == set()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("deepseek-v2", "gptq-int8"),
        ("deepseek-v3", "fp8-block"),
        ("gemma3", "fp8-dynamic"),
        ("gemma4-experts", "fp8-block"),
        ("gemma4-sharing", "gptq-int8"),
        ("glm4-moe", "fp8-dynamic"),
        ("gpt-oss", "mxfp4"),
        ("granitemoe", "fp8-dynamic"),
        ("qwen3.5", "fp8-block"),
        ("qwen3.5-moe", "gptq-int8"),
    ],
)
def test_a_quantized_checkpoint_matches_its_rounded_weights(tmp_path, name, kind):
    folder = tiny_checkpoint(tmp_path / "model", VARIANTS[name][0], **VARIANTS[name][1])
    twin = to_mxfp4(folder) if kind == "mxfp4" else quantize(folder, kind)
    exact, halved = (transformers_scores(twin, TOKENS, t) for t in ("float32", "bfloat16"))

    np.testing.assert_allclose(Loaded(folder).scores(TOKENS), exact, atol=2e-4)
    assert mean_error(Loaded(folder, "cpu").scores(TOKENS), exact) <= mean_error(halved, exact)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "qwen3_5_moe_text"])
def test_experts_load_whether_fused_or_apart(tmp_path, family):
    network = tiny_network(family)
    network.save_pretrained(tmp_path, save_original_format=False)

    assert "experts.gate_up_proj" in " ".join(load_file(tmp_path / "model.safetensors"))
    np.testing.assert_allclose(
        Loaded(tmp_path).scores(TOKENS), network_scores(network, TOKENS), atol=2e-4
    )


def test_these_models_would_show_a_small_fault_in_positions(tmp_path):
    folder = tiny_checkpoint(tmp_path, "mistral", sliding_window=32)
    exact, halved = (transformers_scores(folder, TOKENS, t) for t in ("float32", "bfloat16"))

    wider = Loaded(edit_config(folder, sliding_window=33)).scores(TOKENS)
    slower = Loaded(
        edit_config(folder, sliding_window=32, rope_parameters={"rope_theta": 12e3})
    ).scores(TOKENS)

    assert min(mean_error(wider, exact), mean_error(slower, exact)) > 2 * mean_error(halved, exact)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_generating_past_a_window_after_a_chunked_prefill(tmp_path, backend):
    folder, prompt = tiny_checkpoint(tmp_path, "mistral", sliding_window=32), random_tokens(100)

    outputs = Loaded(folder, backend, step_tokens=24).run(prompt, max_tokens=50, seed=1, logprobs=0)

    tokens = prompt + [token for output in outputs for token in output.tokens]
    scores = np.frombuffer(b"".join(output.logprobs.logprobs for output in outputs), np.float32)
    exact, halved = (transformers_scores(folder, tokens, t)[99:] for t in ("float32", "bfloat16"))
    assert len(scores) == 50
    assert mean_error(scores, exact) <= mean_error(halved, exact)


@pytest.mark.parametrize(
    ("variant", "blocks"),
    [
        *((name, 14) for name in ("gemma3", "gemma4-experts", "gemma4-sharing", "gpt-oss")),
        *((name, 8) for name in ("deepseek-v3", "glm4-moe", "qwen3.5", "qwen3.5-moe")),
    ],
    indirect=["variant"],
)
def test_a_crowd_that_is_preempted_gets_the_bits_that_each_gets_alone(variant, blocks):
    prompts = [random_tokens(20 + i) for i in range(4)]

    (alone, never), (crowded, preemptions) = (
        Loaded(variant[0], "cpu", step_tokens=24, **options).crowd(prompts)
        for options in ({}, {"seats": 4, "blocks": blocks})
    )

    assert preemptions > never == 0
    assert crowded == alone


@pytest.fixture(scope="module")
def prose(smollm):
    tokens = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(PROSE).ids[:512]
    return tokens, *(transformers_scores(smollm, tokens, t) for t in ("float32", "bfloat16"))


@pytest.mark.parametrize("path", PATHS)
def test_a_real_model_on_prose_is_closer_to_float32_than_bfloat16_is(smollm, prose, path):
    tokens, exact, halved = prose
    which, scores = scores_by(path, smollm, tokens, "cpu")

    assert mean_error(scores, exact[which]) <= mean_error(halved[which], exact[which])


@pytest.mark.parametrize(("quantization", "times"), [("int10", 1), ("int8", 2)])
def test_quantizing_a_real_model_on_load_keeps_its_bound(smollm, prose, quantization, times):
    tokens, exact, halved = prose
    scores = Loaded(smollm, "cpu", quantization=quantization).scores(tokens)

    assert mean_error(scores, exact) <= times * mean_error(halved, exact)
