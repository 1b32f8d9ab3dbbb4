"""Two servers of one AWQ model share a device, each with a tenth of it (vllm#16141)."""

from pathlib import Path

from tests.memory.load import complete_all, foretold, peaks, prompt, together
from tests.servers import server

TESTS = Path(__file__).parents[1]
MODEL = TESTS / "weights/packed/awq-qwen2"
FLAGS = "--gpu-memory-utilization", 0.1, "--max-num-seqs", 1, "--max-model-len", 512
LOAD = [{"prompt": prompt(i, 480, 256), "max_tokens": 32, "temperature": 0} for i in range(8)]


def texts(running):
    return [answer["choices"][0]["text"] for answer in complete_all(running, LOAD)]


def test_servers_start_in_any_order_get_the_same_cache_and_stay_in_budget():
    plan = foretold(MODEL, *FLAGS)

    with peaks() as most, together(MODEL, FLAGS, FLAGS) as (first, second):
        expected = texts(first)
        with server(MODEL, *FLAGS) as late:
            for running in (first, second, late):
                assert plan.items() <= running.json("/memory").items()
            first.process.kill()
            for running in (second, late):
                assert texts(running) == expected
                assert running.metric("vllm:prefix_cache_hits_total") == 0

    if plan["device"] == "cpu":  # tests/cuda watches a card
        for running in (first, second, late):
            assert 0 < most[running.process.pid] <= plan["budget_bytes"]


def test_ten_of_the_real_model_fit_the_real_card():
    card = "--device", "cuda", "--device-memory", "44.55GiB"
    plan = foretold(TESTS / "memory/configs/qwen2.5-0.5b-awq", *FLAGS, *card)

    assert 10 * sum(plan["lines"].values()) <= 10 * plan["budget_bytes"] <= 44.55 * 2**30
    assert plan["kv_tokens"] > 200_000
