import asyncio
import subprocess
import sys

import numpy as np
import psutil
import pytest

from brim import LLM, SamplingParams
from brim.errors import EngineError, RequestError

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm(smollm):
    with LLM(smollm, memory_budget="900MiB", max_model_len=512) as model:
        yield model


def greedy(**fields):
    return SamplingParams(temperature=0, **fields)


def test_chat_answers_one_conversation_or_many(llm):
    [one] = llm.chat(FRANCE, greedy(max_tokens=30), use_tqdm=False)
    both = llm.chat([FRANCE, FRANCE], greedy(max_tokens=30), use_tqdm=False)

    assert "Paris" in one.outputs[0].text
    assert "<|im_start|>user" in one.prompt
    assert [each.outputs[0].text for each in both] == [one.outputs[0].text] * 2
    assert both[0].num_cached_tokens > 0


def test_results_keep_the_order_of_prompts_in_any_form(llm, capsys):
    [first] = llm.generate("The capital of France is", greedy(max_tokens=9))
    ids = first.prompt_token_ids
    prompts = [{"prompt_token_ids": np.array(ids)}, {"prompt": first.prompt}, ids]

    results = llm.generate(prompts, [greedy(max_tokens=count) for count in (9, 2, 5)])

    expected = first.outputs[0].token_ids
    assert [r.outputs[0].token_ids for r in results] == [expected, expected[:2], expected[:5]]
    assert [r.prompt for r in results] == [None, first.prompt, None]
    assert "3/3" in capsys.readouterr().err


def test_scores_of_an_output_equal_its_scores_as_a_prompt(llm):
    params = SamplingParams(n=2, seed=1, max_tokens=5, logprobs=2, ignore_eos=True)
    [result] = llm.generate("Once upon a time", params, use_tqdm=False)
    output = result.outputs[1]

    whole = result.prompt_token_ids + output.token_ids
    [scored] = llm.generate(whole, greedy(max_tokens=1, prompt_logprobs=2), use_tqdm=False)

    assert scored.prompt_logprobs[0] is None
    assert scored.prompt_logprobs[-5:] == output.logprobs
    own = [row[token].logprob for token, row in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(own))


@pytest.mark.parametrize(
    "prompt, fields, words",
    [
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"max_tokens": "many"}, "max_tokens"),
        ("a", {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "takes no images"),
        ({"prompt": "a", "image": 1}, {}, "image"),
        ("word " * 600, {}, "maximum context length"),
    ],
)
def test_bad_input_is_refused_by_name(llm, prompt, fields, words):
    with pytest.raises(RequestError, match=words):
        llm.generate(["fine", prompt], SamplingParams(**fields), use_tqdm=False)


def test_a_failure_in_one_prompt_leaves_the_object_usable(llm):
    [seen] = llm.generate("red", greedy(max_tokens=1), use_tqdm=False)
    stuck = greedy(allowed_token_ids=seen.prompt_token_ids, bad_words=["red"])

    with pytest.raises(RequestError, match="bad_words"):
        llm.generate(["a", "b"], [greedy(max_tokens=400, ignore_eos=True), stuck], use_tqdm=False)

    assert llm.generate("red", greedy(max_tokens=1), use_tqdm=False)[0].outputs == seen.outputs


def test_it_works_inside_a_running_event_loop(llm):
    async def cell():
        return llm.generate("Hello", use_tqdm=False)

    assert 0 < len(asyncio.run(cell())[0].outputs[0].token_ids) <= 16


def test_more_prompts_than_the_front_end_holds_all_finish_and_dropping_it_ends_the_engine(
    tiny_model,
):
    before = set(psutil.Process().children())
    model = LLM(tiny_model, memory_budget="500MiB", max_model_len=128)
    [engine] = set(psutil.Process().children()) - before

    results = model.generate([[5, 6]] * 3000, greedy(max_tokens=1), use_tqdm=False)
    del model

    assert len({result.outputs[0].text for result in results}) == 1
    assert len(results) == 3000
    assert not engine.is_running()


def test_what_vllms_scripts_do_works(llm):
    ids = llm.get_tokenizer()(" word" * 500, return_tensors="np").input_ids[0]

    [result] = llm.generate(ids, SamplingParams(max_tokens=10**6, ignore_eos=True), use_tqdm=False)

    assert result.prompt_token_ids == ids.tolist()
    assert result.outputs[0].finish_reason == "length"


def test_a_dead_engine_raises(tiny_model):
    before = set(psutil.Process().children())
    with LLM(tiny_model, max_model_len=128) as model:
        [engine] = set(psutil.Process().children()) - before
        engine.kill()
        with pytest.raises(EngineError, match="SIGKILL"):
            model.generate([5, 6], use_tqdm=False)


def test_importing_the_package_loads_nothing_and_the_server_needs_no_numpy():
    script = (
        "import sys, brim; assert 'tokenizers' not in sys.modules;"
        "import brim.api.server; assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
