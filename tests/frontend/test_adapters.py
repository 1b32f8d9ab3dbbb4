"""Any number of adapters take turns in the planned slots, and each gives PEFT's answer."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from brim import LLM, LoRARequest, SamplingParams
from brim.errors import RequestError
from tests.memory.load import prompt
from tests.servers import server
from tests.tiny import tiny_adapter

PROMPT = prompt(0, 64)
RUNTIME = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    ranks = {"a": 8, "b": 4, "c": 16, "wide": 32}
    return {name: tiny_adapter(root / name, tiny_model, r, r=r) for name, r in ranks.items()}


@pytest.fixture(scope="module")
def running(tiny_model, folders):
    modules = f"a={folders['a']}", f"b={folders['b']}", f'{{"name":"c","path":"{folders["c"]}"}}'
    flags = "--served-model-name", "base", "--enable-lora", "--max-loras", 2, "--threads", 1
    with server(tiny_model, *flags, "--lora-modules", *modules, env=RUNTIME) as started:
        yield started


def complete(running, model, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}
    answer = running.json("/v1/completions", body | {"return_token_ids": True} | fields)
    assert answer["model"] == model
    [choice] = answer["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("name", ["a", "b", "c", "base"])
def test_each_adapter_in_turn_matches_peft_on_one_prompt(running, tiny_model, folders, name):
    network = AutoModelForCausalLM.from_pretrained(tiny_model, dtype="float32")
    network = PeftModel.from_pretrained(network, folders[name]) if name in folders else network

    ids, scores = complete(running, name)

    with torch.no_grad():
        best = network(torch.tensor([PROMPT + ids[:-1]])).logits[0, 63:].log_softmax(-1).max(-1)
    assert ids == best.indices.tolist()
    np.testing.assert_allclose(scores, best.values, atol=5e-3)


def test_a_crowd_with_more_adapters_than_slots_gets_the_same_answers(running):
    names = ["a", "b", "c", "base"]
    alone = [complete(running, name, cache_salt=name) for name in names]

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda name: complete(running, name), names * 8)) == alone * 8
    assert running.metric("vllm:lora_requests_info", max_lora="2", running_lora_adapters="")


@pytest.mark.parametrize(
    "path, body",
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
    ],
)
def test_every_protocol_honours_the_adapter(running, path, body):
    def text(model):
        answer = running.json(path, body | {"model": model, "max_tokens": 16, "temperature": 0})
        return answer.get("choices") or answer.get("content") or answer["output"][0]["content"]

    assert text("a") == text("a") != text("base")


def test_adapters_come_and_go_while_serving(running, folders, tmp_path):
    def load(status=200, **fields):
        body = {"lora_name": "new", "lora_path": str(tmp_path)} | fields
        got, _, data = running.call("/v1/load_lora_adapter", body)
        assert got == status, data
        return data.decode()

    assert "adapter_config.json" in load(400)
    assert "rank" in load(400, lora_path=str(folders["wide"]))
    for name in ("a", "b"):  # The second has the first's name and path, but not its cache.
        shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True)
        assert load(load_inplace=name == "b").startswith("Success")
        assert complete(running, "new") == complete(running, name)
    assert "in use" in load(400)
    cards = {card.id: card.parent for card in running.client().models.list()}
    assert cards == {"base": None} | dict.fromkeys(("a", "b", "c", "new"), "base")

    statuses = [running.call("/v1/unload_lora_adapter", {"lora_name": "new"})[0] for _ in "12"]

    assert statuses == [200, 404]
    running.json("/v1/completions", {"model": "new", "prompt": "a"}, status=404)


def test_llm_takes_an_adapter_for_each_prompt(running, tiny_model, folders):
    names, params = ["a", "b", "base", "a"], SamplingParams(temperature=0, max_tokens=8)
    chosen = [LoRARequest(it, 1, folders[it]) if it in folders else None for it in names]

    with LLM(tiny_model, enable_lora=True, threads=1) as llm:
        with pytest.raises(RequestError, match="rank"):
            llm.generate(PROMPT, lora_request=LoRARequest("wide", 2, folders["wide"]))
        results = llm.generate([PROMPT] * 4, params, lora_request=chosen, use_tqdm=False)

    expected = [complete(running, name)[0] for name in names]
    assert [result.outputs[0].token_ids for result in results] == expected


def test_an_adapter_that_cannot_be_loaded_stops_the_start(tiny_model, folders):
    flags = "--enable-lora", "--lora-modules", f"wide={folders['wide']}"

    with pytest.raises(RuntimeError, match=r"--lora-modules.*rank"), server(tiny_model, *flags):
        pass
