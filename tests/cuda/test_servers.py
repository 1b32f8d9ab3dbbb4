"""Real servers on a real card. Nothing else should be changing its use of the card meanwhile."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch

from brim.ops.cuda.card import find_cards
from tests.cuda.rig import needs_gpu
from tests.servers import server
from tests.tiny import tiny_checkpoint, write_tokenizer

pytestmark = needs_gpu

FLAGS = ["--device", "cuda", "--load-format", "dummy", "--max-model-len", "4096"]
QWEN_HALF_B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "dtype": "float16",
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}


@pytest.fixture(params=[{}, {"quantization_config": AWQ}], ids=["dense", "awq"])
def model(request, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_HALF_B | request.param))
    write_tokenizer(tmp_path, 512)
    return tmp_path


def planned(model, flags):
    command = [sys.executable, "-m", "brim", "plan", str(model), "--json", *flags]
    return json.loads(subprocess.check_output(command))


@contextmanager
def watching_the_card():
    """Yields a list of the bytes taken since the start, by NVML.

    It is the whole card's figure, because inside a container NVML's process ids are the host's.
    """
    gc.collect()
    torch.cuda.empty_cache()
    before, taken, over = find_cards()[0].free_bytes, [0], threading.Event()

    def watch():
        while not over.wait(0.02):
            taken.append(before - find_cards()[0].free_bytes)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield taken
        finally:
            over.set()
        watcher.result()


def complete(running, length, **fields):
    prompt = np.random.default_rng(length).integers(0, QWEN_HALF_B["vocab_size"], length).tolist()
    body = {"prompt": prompt, "max_tokens": 16, "ignore_eos": True} | fields
    answer = running.json("/v1/completions", body)
    assert answer["usage"]["completion_tokens"] == body["max_tokens"] * body.get("n", 1)
    return answer


def load_heavily(running, requests=300):
    """Full steps, full tiles of logits, every sampling pass, and more sequences than seats."""
    sampling = {"top_k": 50, "top_p": 0.9, "presence_penalty": 1.0, "logit_bias": {"5": 1.0}}
    with ThreadPoolExecutor(requests + 8) as pool:
        jobs = [pool.submit(complete, running, 4000 + i, echo=True, logprobs=5) for i in range(8)]
        jobs += [
            pool.submit(complete, running, 1 + 7 * i, max_tokens=1 + i, logprobs=20, **sampling)
            for i in range(requests)
        ]
    for job in jobs:
        job.result()
    complete(running, 5, n=100)


def test_the_worst_load_stays_in_budget_and_the_allowance_is_near_the_truth(model):
    flags = [*FLAGS, "--memory-budget", "4GiB"]
    plan = planned(model, flags)
    with watching_the_card() as taken, server(model, *flags) as running:
        load_heavily(running)
    allowance = plan["lines"]["runtime"]
    runtime = max(taken) - (sum(plan["lines"].values()) - allowance)
    print(f"The runtime took {runtime >> 20} MiB of an allowance of {allowance >> 20}.")
    assert max(taken) <= plan["budget_bytes"]
    assert allowance <= 1.25 * runtime


def test_two_servers_started_together_share_the_card(model):
    share = int(50 * find_cards()[0].free_bytes / find_cards()[0].total_bytes) / 100
    flags = [*FLAGS, "--gpu-memory-utilization", str(share)]
    plan = planned(model, flags)
    with watching_the_card() as taken, ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: stack.enter_context(server(model, *flags)), range(2)))
        answers = list(pool.map(lambda it: complete(it, 50, temperature=0, logprobs=0), both))
        list(pool.map(lambda it: load_heavily(it, 40), both))
    assert all(f"holds {plan['kv_tokens']:,} tokens" in running.log for running in both)
    assert answers[0]["choices"] == answers[1]["choices"]
    assert max(taken) <= 2 * plan["budget_bytes"]


@pytest.mark.parametrize("split", ["-tp 2", "-pp 2", "-dp 2 --enable-expert-parallel"])
def test_two_cards_answer_as_one_does(tmp_path, split):
    if len(find_cards()) < 2:
        pytest.skip("needs two GPUs")
    folder, found = tiny_checkpoint(tmp_path, "deepseek_v2"), []
    flags = "--device", "cuda", "--dtype", "float32", "--memory-budget", "4GiB"
    body = {"prompt": [[5, 6, 7], [8], [9] * 40], "max_tokens": 20, "temperature": 0, "logprobs": 0}
    for more in (), split.split():
        with server(folder, *flags, *more) as running:
            choices = running.json("/v1/completions", body | {"ignore_eos": True})["choices"]
        found.append([choice["logprobs"]["token_logprobs"] for choice in choices])
    np.testing.assert_allclose(*found, atol=1e-3)
