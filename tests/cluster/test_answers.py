"""Real ranks, in each layout, give what transformers gives."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from brim import LLM, SamplingParams
from tests.cluster.rig import SMALL
from tests.engine.test_mtp import with_twin
from tests.frontend.media import photo
from tests.memory.load import together
from tests.models.scoring import mean_error, network_scores, random_tokens, transformers_scores
from tests.models.test_transformers import ALTERNATING
from tests.split.rig import GREEDY
from tests.split.test_faults import choices
from tests.tiny_vision import tiny_vision_checkpoint

PACKED = Path(__file__).parents[1] / "weights/packed"
NAMES = {"tp": "tensor", "pp": "pipeline", "dp": "data"}
PROMPTS = [random_tokens(length, 256) for length in (100, 1, 37, 64)]
SCORED = SamplingParams(max_tokens=6, logprobs=0, prompt_logprobs=0, seed=1, ignore_eos=True)


def ranks(folder, layout, **options):
    """A layout is written as in "tp2 dp2 ep"."""
    for word in layout.split():
        if word == "ep":
            options["enable_expert_parallel"] = True
        else:
            options[f"{NAMES[word[:2]]}_parallel_size"] = int(word[2:])
    options = {"max_model_len": 128, "max_num_batched_tokens": 48} | options
    return closing(LLM(folder, threads=1, **{"skip_tokenizer_init": True} | options))


def scored(llm, prompts=PROMPTS, params=SCORED):
    """For each prompt: all of its tokens, those generated too, and their scores."""
    answers = []
    for answer in llm.generate(prompts, params, use_tqdm=False):
        (output,) = answer.outputs
        tokens = answer.prompt_token_ids + output.token_ids
        rows = [*answer.prompt_logprobs[1:], *output.logprobs]
        answers.append((tokens, [row[t].logprob for row, t in zip(rows, tokens[1:], strict=True)]))
    return answers


def error_against(folder, answers):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    exact = np.concatenate([network_scores(network, tokens) for tokens, _ in answers])
    return mean_error(np.concatenate([scores for _, scores in answers]), exact)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("deepseek-v2", "tp2"),
        ("qwen3-moe", "dp2 ep"),
        ("granitemoe", "pp2"),
        ("granitemoe", "tp2 ep"),
        ("deepseek-v2-grouped", "tp3 ep"),  # 8 experts and 4 heads on 3 ranks, with biases
        ("deepseek-v3", "tp2 pp2 dp2 ep"),
    ],
)
def test_ranks_match_transformers(checkpoint, variant, layout):
    with ranks(checkpoint(variant), layout) as llm:
        answers = scored(llm)

    assert error_against(checkpoint(variant), answers) < 1e-3


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("gemma3", "tp2 pp2"),
        ("gemma4-experts", "tp2 ep"),
        ("glm4-moe", "dp2 ep"),
        ("gpt-oss", "tp2"),
        ("qwen3.5-moe", "tp2 pp2"),
    ],
)
def test_windows_states_and_sinks_on_ranks_are_closer_than_bfloat16(checkpoint, variant, layout):
    folder = checkpoint(variant)
    with ranks(folder, layout) as llm:
        answers = scored(llm)

    halved = [(tokens, transformers_scores(folder, tokens, "bfloat16")) for tokens, _ in answers]
    assert error_against(folder, answers) < error_against(folder, halved) / 4


@pytest.mark.parametrize(
    ("method", "layout"), [("mtp", "-tp 2"), ("mtp", "-dp 2 -ep"), ("ngram", "-pp 2")]
)
def test_speculation_on_ranks_changes_no_answer(tmp_path, tiny_model, method, layout):
    folder = with_twin(tmp_path) if method == "mtp" else tiny_model
    extra = {"prompt_lookup_min": 1} if method == "ngram" else {}
    config = json.dumps({"method": method, "num_speculative_tokens": 3} | extra)
    flags = *SMALL, *layout.split()
    bodies = [GREEDY | {"prompt": [*range(n)], "max_tokens": 60, "logprobs": 1} for n in (3, 512)]
    with together(folder, flags, (*flags, "--speculative-config", config)) as (plain, drafting):
        assert choices(drafting, bodies) == choices(plain, bodies)
        assert drafting.metric("vllm:spec_decode_num_draft_tokens_total")


@pytest.mark.parametrize("packed", ["awq-qwen2", "gptq-int4-actorder"])
def test_cutting_inside_groups_or_across_scattered_ones_changes_nothing(packed):
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0, prompt_logprobs=0)
    answers = []
    for layout in "", "tp2":
        with ranks(PACKED / packed, layout) as llm:
            answers.append(np.array(scored(llm, [random_tokens(100, 32)], params)[0][1]))

    assert mean_error(*answers) < 1e-3


def test_bits_are_the_same_alone_and_in_a_crowd_and_on_either_replica(checkpoint):
    with ranks(checkpoint("deepseek-v2"), "tp2 dp3 ep") as llm:
        alone = [scored(llm, [prompt])[0] for prompt in PROMPTS]
        assert scored(llm, PROMPTS * 5) == alone * 5


def test_a_pipeline_gives_one_ranks_bits_with_penalties_and_preemption(tiny_model):
    params = SamplingParams(
        max_tokens=40, seed=3, repetition_penalty=1.5, frequency_penalty=1.0, logprobs=0
    )
    answers = []
    for layout in "", "pp2":
        with ranks(tiny_model, layout, num_gpu_blocks_override=6) as llm:
            outputs = llm.generate(PROMPTS[1:] * 3, params, use_tqdm=False)
            answers.append([output.outputs for output in outputs])

    assert answers[0] == answers[1]


def test_replicas_draw_differently_for_requests_with_no_seed(tiny_model):
    with ranks(tiny_model, "dp2") as llm:
        one, other = llm.generate([[5]] * 2, SamplingParams(ignore_eos=True), use_tqdm=False)

    assert one.outputs[0].token_ids != other.outputs[0].token_ids


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_pictures_pass_through_shards_and_stages(tmp_path, family):
    layers = {"num_hidden_layers": 3}  # The first two take in more of the picture.
    text = "<|vision_start|><|image_pad|><|vision_end|>What is it?"
    if family == "gemma4":
        layers = {"num_hidden_layers": 6, "layer_types": ALTERNATING * 3}
        text = "<|image|>What is it?"
    folder = tiny_vision_checkpoint(tmp_path, family, **layers)
    question = {"prompt": text, "multi_modal_data": {"image": photo(336, 280)}}
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=0, repetition_penalty=1.2)
    outputs = []
    for layout in "", "tp2 pp2":
        sizes = {"max_model_len": 256, "max_num_batched_tokens": 80}
        with ranks(folder, layout, skip_tokenizer_init=False, **sizes) as llm:
            outputs += llm.generate(question, params, use_tqdm=False)[0].outputs

    assert outputs[0].token_ids == outputs[1].token_ids
    assert outputs[0].cumulative_logprob == pytest.approx(outputs[1].cumulative_logprob, abs=5e-3)
