"""The routes for operators, routers and SageMaker."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.parrot import SCRIPTS
from tests.servers import eventually

PLAIN = SCRIPTS["<plain>"]
HI = [{"role": "user", "content": "Hi"}]
LONG = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True}


@pytest.fixture
def thread(parrot):
    with ThreadPoolExecutor(2) as pool:
        yield pool
        parrot.json("/resume", {})


def test_ping_and_invocations_serve_sagemaker(parrot):
    chat = parrot.json("/invocations", {"messages": HI})
    completion = parrot.json("/invocations", {"prompt": "<plain>", "logit_bias": {"9": -5}})

    assert parrot.call("/ping")[0] == parrot.call("/ping", b"")[0] == 200
    assert chat["choices"][0]["message"]["content"] == completion["choices"][0]["text"] == PLAIN
    assert "/v1/completions" in parrot.json("/invocations", {}, status=400)["error"]["message"]


def test_generate_takes_and_gives_token_ids(parrot, smol):
    ids = parrot.json("/tokenize", {"prompt": "<plain>"})["tokens"]
    body = {"token_ids": ids, "sampling_params": {"logprobs": 1}, "request_id": "mine"}

    whole = parrot.json("/inference/v1/generate", body)
    stream = parrot.call("/inference/v1/generate", body | {"stream": True, "output_mode": "text"})

    [choice] = whole["choices"]
    assert parrot.json("/detokenize", {"tokens": choice["token_ids"][:-1]})["prompt"] == PLAIN
    assert choice["logprobs"]["content"][-1]["token"] == "token_id:0"
    assert whole["request_id"].endswith("mine")
    deltas = [json.loads(line[6:])["choices"][0] for line in stream[2].split(b"\n\n")[:-2]]
    assert [token for delta in deltas for token in delta["token_ids"]] == choice["token_ids"]
    assert "".join(delta["text"] for delta in deltas) == PLAIN
    refused = smol.json("/inference/v1/generate", body, status=403)
    assert "--enable-scale-out" in refused["error"]["message"]


def test_the_controls_need_their_switch(smol):
    for path in ("/pause", "/resume", "/reset_prefix_cache"):
        smol.json(path, {}, status=404)


def test_a_pause_aborts_what_runs_and_holds_back_what_comes(parrot, thread):
    running = thread.submit(parrot.json, "/v1/completions", LONG)
    eventually(lambda: parrot.metric("vllm:num_requests_running") == 1)

    assert parrot.json("/pause", {}) == {"status": "paused"}
    assert running.result()["choices"][0]["finish_reason"] == "abort"
    held = thread.submit(parrot.json, "/v1/chat/completions", {"messages": HI})
    eventually(lambda: parrot.metric("vllm:num_requests_waiting") == 1)
    assert parrot.json("/is_paused") == {"is_paused": True}
    assert parrot.json("/load") == {"server_load": 1}
    assert parrot.json("/resume", {}) == {"status": "resumed"}
    assert held.result()["choices"][0]["message"]["content"] == PLAIN


@pytest.mark.parametrize("mode", ["wait", "keep"])
def test_other_pauses_lose_no_token(parrot, thread, mode):
    before = parrot.metric("vllm:generation_tokens_total")
    running = thread.submit(parrot.json, "/v1/completions", LONG | {"max_tokens": 2000})
    eventually(lambda: parrot.metric("vllm:generation_tokens_total") > before)

    parrot.json(f"/pause?mode={mode}", {})
    if mode == "keep":
        parrot.json("/resume", {})

    assert running.result()["usage"]["completion_tokens"] == 2000
    assert parrot.json("/pause?mode=later", {}, status=400)["error"]["param"] == "mode"


def test_the_prefix_cache_can_be_reset(parrot):
    def cached():
        usage = parrot.json("/v1/completions", {"prompt": "z" * 200, "max_tokens": 1})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached() > 0) == (0, True)
    assert parrot.json("/reset_prefix_cache", {}) == {"success": True}
    assert cached() == 0


def test_a_request_can_name_only_a_rank_that_exists(parrot):
    for rank, status in (("0", 200), ("1", 400), ("first", 400)):
        parrot.json("/v1/responses", {"input": "Hi"}, {"X-data-parallel-rank": rank}, status)


def test_openapi_describes_each_route_with_its_methods(parrot):
    described = parrot.json("/openapi.json")

    assert described["paths"]["/v1/responses/{id}"].keys() == {"get", "delete"}
    for path, methods in described["paths"].items():
        status, headers, _ = parrot.call(path.replace("{id}", "resp_1"), method="PUT")
        assert (status, headers["Allow"].lower()) == (405, ", ".join(methods))
    for reference in json.dumps(described).split('"#/components/schemas/')[1:]:
        assert reference.partition('"')[0] in described["components"]["schemas"]
