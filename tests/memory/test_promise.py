"""Real servers under hard loads, with their memory sampled from start to exit."""

import re
import subprocess
import sys

import pytest

from brim.memory.admission import MIB
from tests.memory.load import complete_all, foretold, peaks, prompt, together, undivided_bytes
from tests.servers import server
from tests.tiny import tiny_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has PSS")
CPU = "--device", "cpu"


def smallest_budget(model, *flags):
    """As the refusal of a smaller one gives it."""
    command = [sys.executable, "-m", "brim", "plan", model, *map(str, flags), "--memory-budget=1M"]
    refusal = subprocess.run(command, capture_output=True, text=True).stderr
    return int(re.search(r"--memory-budget (\d+)MiB", refusal)[1]) * MIB


@pytest.mark.timeout(900)
def test_the_worst_load_stays_in_the_budget_and_uses_nine_tenths_of_it(smollm):
    # Each short prompt leaves a block of its own in the prefix cache, so together they fill it.
    short = [{"prompt": prompt(i, 32), "max_tokens": 2} for i in range(1024)]
    scored = [{"prompt": prompt(i, 3000), "max_tokens": 1, "prompt_logprobs": 20} for i in "ab"]
    many = {"prompt": prompt("many", 20), "max_tokens": 8, "n": 300, "logprobs": 20}
    schemas = [{"type": "object", "required": [f"key{i}"]} for i in range(128)]
    structured = [{"prompt": "{", "ignore_eos": False, "guided_json": each} for each in schemas]
    flags = *CPU, "--memory-budget", "1200MiB", "--max-model-len", 4096

    with peaks() as most, server(smollm, *flags) as running:
        answers = complete_all(running, [*short[:512], *scored, many, *short[512:]])
        complete_all(running, structured)
        memory, used_bytes = running.json("/memory"), undivided_bytes(running.process.pid)

    assert sum(answer["usage"]["completion_tokens"] for answer in answers) == 2048 + 2 + 2400
    assert [len(a["choices"][0]["prompt_logprobs"]) for a in answers[512:514]] == [3000, 3000]
    assert memory["kv_tokens"] < 1024 * 32
    assert memory["used"]["kv_blocks"] == 0
    assert most[running.process.pid] <= 1200 * MIB
    assert 0.9 * 1200 * MIB <= used_bytes <= 1200 * MIB


def test_the_smallest_budget_is_under_700_mib_and_serves_a_full_context(smollm):
    flags = *CPU, "--max-model-len", 2048
    budget = smallest_budget(smollm, *flags)
    full = {"prompt": prompt(0, 2040), "max_tokens": 8, "echo": True, "logprobs": 20}

    with peaks() as most, server(smollm, *flags, "--memory-budget", budget) as running:
        [answer] = complete_all(running, [full])

    assert answer["usage"]["total_tokens"] == 2048
    assert most[running.process.pid] <= budget <= 700 * MIB


def test_the_first_start_compiles_within_the_smallest_budget(tiny_model, tmp_path):
    budget = smallest_budget(tiny_model, *CPU)
    flags, empty_cache = (*CPU, "--memory-budget", budget), {"XDG_CACHE_HOME": str(tmp_path)}

    with peaks(undivided_bytes) as most, server(tiny_model, *flags, env=empty_cache) as running:
        complete_all(running, [{"prompt": "Hello"}])

    assert any((tmp_path / "brim").rglob("*"))
    assert 0.7 * budget <= most[running.process.pid] <= budget


def test_scoring_long_prompts_does_not_take_length_times_vocabulary(tmp_path):
    model = tiny_checkpoint(tmp_path, vocab_size=49152)  # one prompt's logits would be 375 MiB
    scoring = {"echo": True, "logprobs": 5, "max_tokens": 1}
    flags = *CPU, "--kv-cache-memory-bytes", "16M"

    with peaks(undivided_bytes) as most, server(model, *flags) as running:
        complete_all(running, [{"prompt": prompt(i, 200)} | scoring for i in range(8)])
        plan, before = running.json("/memory"), undivided_bytes(running.process.pid)
        most.clear()
        answers = complete_all(running, [{"prompt": prompt(i, 2000)} | scoring for i in range(8)])

    assert {len(a["choices"][0]["logprobs"]["token_logprobs"]) for a in answers} == {2001}
    room = plan["lines"]["front_end"] + plan["lines"]["kv_cache"]
    assert most[running.process.pid] <= min(before + room, plan["budget_bytes"])


def test_more_choices_than_seats_and_more_tokens_than_cache_wait_their_turn(tiny_model):
    flags = *CPU, "--max-num-seqs", 8, "--num-gpu-blocks-override", 128

    with peaks() as most, server(tiny_model, *flags) as running:
        [many] = complete_all(running, [{"prompt": "Hello", "n": 40, "max_tokens": 4}])
        long = complete_all(running, [{"prompt": prompt(i, 1000)} for i in range(20)])
        memory = running.json("/memory")

    assert [choice["index"] for choice in many["choices"]] == list(range(40))
    assert many["usage"]["completion_tokens"] == 160
    assert {answer["usage"]["total_tokens"] for answer in long} == {1016}
    assert memory["kv_tokens"] == 4096
    assert most[running.process.pid] <= memory["budget_bytes"]


def test_a_windowed_model_holds_at_once_all_the_requests_that_its_plan_promises(tmp_path):
    model = tiny_checkpoint(tmp_path, "gemma3_text")  # three of its four layers see 24 tokens
    flags = *CPU, "--max-model-len", 1024, "--max-num-batched-tokens", 32

    with peaks() as most, server(model, *flags, "--num-gpu-blocks-override", 256) as running:
        memory, preempted = running.json("/memory"), []
        promised = memory["kv_tokens"] // 1024
        for count in (promised, promised + 2):
            prompts = [prompt(i, 4) for i in range(count)]
            [answer] = complete_all(running, [{"prompt": prompts, "max_tokens": 1020}])
            assert answer["usage"]["total_tokens"] == count * 1024
            preempted.append(running.metric("vllm:num_preemptions_total"))

    assert promised > 2 * (256 * 32 // 4 // 1024)  # twice what whole layers would leave room for
    assert preempted[0] == 0 < preempted[1]
    assert most[running.process.pid] <= memory["budget_bytes"]


def test_a_cache_of_a_stated_size_is_taken_at_the_start(tiny_model):
    with server(tiny_model, *CPU, "--kv-cache-memory-bytes", "256M") as running:
        assert running.json("/memory")["used"]["bytes"] > 256 * MIB


def test_the_fitted_context_is_announced_and_enforced(tiny_model):
    flags = *CPU, "--max-model-len", -1, "--num-gpu-blocks-override", 32
    with server(tiny_model, *flags) as running:
        assert "The context is 1,024 tokens, the longest that fits" in running.log
        assert running.json("/v1/models")["data"][0]["max_model_len"] == 1024
        running.json("/v1/completions", {"prompt": prompt(0, 1100)}, status=400)
        [answer] = complete_all(running, [{"prompt": prompt(0, 1000), "max_tokens": 24}])
    assert answer["usage"]["total_tokens"] == 1024


def test_servers_that_start_together_each_get_what_the_plan_foretold(tiny_model):
    flag_lists = [(*CPU, "--gpu-memory-utilization", share) for share in (0.35, 0.20)]
    plans = [foretold(tiny_model, *flags) for flags in flag_lists]

    with together(tiny_model, *flag_lists) as servers:
        for running, plan in zip(servers, plans, strict=True):
            complete_all(running, [{"prompt": "Hello"}])
            memory = running.json("/memory")
            assert plan.items() <= memory.items()
            assert memory["used"]["bytes"] < 400 * MIB  # cache pages are touched only when needed


def first_scores(running, prompts, **fields):
    """For each prompt, its usage and the log-probabilities of its likeliest tokens."""
    bodies = [
        {"prompt": each, "max_tokens": 1, "temperature": 0, "logprobs": 5} for each in prompts
    ]
    return [
        (answer["usage"], answer["choices"][0]["logprobs"]["top_logprobs"][0])
        for answer in complete_all(running, [body | fields for body in bodies])
    ]


def test_latent_attention_after_a_long_cached_prefix_takes_only_its_cache(tmp_path):
    model = tiny_checkpoint(tmp_path, "deepseek_v2", max_position_embeddings=8300)
    flags = *CPU, "--enable-prompt-tokens-details", "--num-gpu-blocks-override", 260

    with server(model, *flags) as running:
        sizes = []
        for length in (512, 8000):
            whole = prompt(length, length + 256)
            [(_, uncached)] = first_scores(running, [whole], cache_salt="apart")
            first_scores(running, [whole[:length]])
            [(usage, scores)] = first_scores(running, [whole])
            assert (usage["prompt_tokens_details"]["cached_tokens"], scores) == (length, uncached)
            sizes.append(undivided_bytes(running.process.pid))
        lines = running.json("/memory")["lines"]

    assert sizes[1] - sizes[0] <= lines["kv_cache"] + 4 * MIB


def test_full_steps_may_all_choose_the_experts_of_one_rank(tmp_path):
    from safetensors.torch import load_file, save_file

    model = tiny_checkpoint(tmp_path, "qwen3_moe")
    weights = load_file(model / "model.safetensors")
    routers = {name: 0 * each for name, each in weights.items() if name.endswith("mlp.gate.weight")}
    assert routers  # with every score tied, each token takes the first three of eight experts
    save_file(weights | routers, model / "model.safetensors")
    prompts = [prompt(i, 1100) for i in range(4)]
    alone, shared = (*CPU, "--return-tokens-as-token-ids"), ("-dp", 2, "-ep")

    with peaks() as most, together(model, alone, (*alone, *shared)) as (one, two):
        expected, got = first_scores(one, prompts), first_scores(two, prompts)
        budget = two.json("/memory")["budget_bytes"]

    assert [scores for _, scores in got] == [pytest.approx(x, abs=1e-3) for _, x in expected]
    assert most[two.process.pid] <= 2 * budget
