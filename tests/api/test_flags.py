"""What the server's flags and a checkpoint's own files change."""

import asyncio
import json
import shutil
import ssl
import subprocess
import sys
import urllib.request

import aiohttp
import openai
import pytest
from tokenizers import Tokenizer, processors

from tests.servers import eventually, server

HI = [{"role": "user", "content": "Hi"}]
ORIGIN = "http://localhost:3000"
KEY = {"Authorization": "Bearer second"}


@pytest.fixture(scope="module")
def opinionated(tiny_model, tmp_path_factory):
    """Its tokenizer and its template both write BOS, and it has sampling defaults."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token + messages[0].content }}{{ tail }}")
    defaults = {"eos_token_id": [2, 7], "top_k": 1, "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


@pytest.fixture(scope="module")
def guarded(opinionated):
    flags = f"""--api-key first second --root-path /llm --allowed-origins ["{ORIGIN}"]
        --enable-request-id-headers --enable-force-include-usage --response-role bot
        --default-chat-template-kwargs {{"tail":"!"}} --scheduling-policy priority
        --enable-tokenizer-info-endpoint --enable-log-requests"""
    with server(opinionated, *flags.split()) as running:
        yield running


def new_ids(running, path="/v1/completions", **fields):
    body = {"prompt": "a", "messages": HI, "return_token_ids": True} | fields
    return running.json(path, body, KEY)["choices"][0]["token_ids"]


def test_the_key_guards_all_but_health_and_metrics(guarded):
    for path in ("/v1/models", "/memory", "/openapi.json", "/llm/version", "/nowhere"):
        assert guarded.json(path, status=401) == {"error": "Unauthorized"}
    guarded.json("/tokenize", {"prompt": "a"}, {"Authorization": "Bearer sécond"}, status=401)
    with pytest.raises(openai.AuthenticationError):
        guarded.client("wrong").models.list()

    assert (
        guarded.call("/health")[0] == guarded.call("/metrics")[0] == guarded.call("/ping")[0] == 200
    )
    assert guarded.client("first").models.list().data
    assert guarded.json("/llm/v1/models", headers={"x-api-key": "second"})["data"]


def test_neither_keys_nor_prompts_are_logged(guarded):
    new_ids(guarded, prompt="a secret", priority=-1)

    eventually(lambda: "POST /v1/completions 200" in guarded.log)
    assert "secret" not in guarded.log
    assert "second" not in guarded.log


def test_only_listed_origins_are_allowed(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}

    status, listed, _ = guarded.call("/tokenize", None, {"Origin": ORIGIN} | asking, "OPTIONS")
    _, other, _ = guarded.call("/version", None, {"Origin": "http://localhost:1"} | KEY)

    assert (status, listed["Access-Control-Allow-Origin"]) == (200, ORIGIN)
    assert listed["Access-Control-Allow-Headers"] == "x-a"
    assert "Access-Control-Allow-Origin" not in other


def test_flags_shape_a_stream(guarded):
    body = {"messages": HI, "stream": True}

    _, headers, data = guarded.call("/v1/chat/completions", body, KEY | {"X-Request-Id": "mine"})

    *chunks, last = [json.loads(line[6:]) for line in data.split(b"\n\n")[:-2]]
    assert headers["X-Request-Id"] == "mine"
    assert chunks[0]["choices"][0]["delta"]["role"] == "bot"
    assert all("usage" in chunk for chunk in chunks)
    assert last["choices"] == []


def test_there_is_one_bos_in_a_chat_and_one_in_a_completion(guarded):
    body = {"prompt": "Hi!", "messages": HI, "return_token_ids": True}

    chat = guarded.json("/v1/chat/completions", body, KEY)["prompt_token_ids"]
    plain = guarded.json("/v1/completions", body, KEY)["choices"][0]["prompt_token_ids"]

    assert chat == plain
    assert (chat[0], chat.count(1)) == (1, 1)
    assert guarded.json("/tokenizer_info", headers=KEY)["bos_token"] == "<|im_start|>"


def test_an_eos_id_known_only_to_the_generation_config_stops_unless_ignored(guarded):
    assert new_ids(guarded, logit_bias={"7": 100}) == [7]
    assert new_ids(guarded, logit_bias={"7": 100}, ignore_eos=True) == [7] * 16


def test_the_checkpoints_defaults_apply_until_a_request_says_otherwise(guarded):
    greedy = new_ids(guarded, temperature=0, ignore_eos=True)

    assert new_ids(guarded, seed=1, ignore_eos=True) == greedy
    assert new_ids(guarded, seed=1, ignore_eos=True, top_k=0) != greedy
    assert len(new_ids(guarded, "/v1/chat/completions", ignore_eos=True)) == 5


def test_the_operator_can_set_the_defaults_aside_and_cap_the_output(opinionated):
    flags = '--generation-config vllm --override-generation-config {"max_new_tokens":9}'
    with server(opinionated, *flags.split(), "--max-model-len", 32) as running:
        sampled = new_ids(running, seed=1, ignore_eos=True)

        assert len(sampled) == 9
        assert sampled != new_ids(running, temperature=0, ignore_eos=True)
        assert new_ids(running, logit_bias={"7": 100}) == [7]
        assert len(new_ids(running, prompt=[5] * 29, ignore_eos=True)) == 3


def test_a_folder_with_only_a_config_serves_token_ids(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with server(tmp_path, "--load-format", "dummy", "--skip-tokenizer-init") as running:
        assert len(new_ids(running, prompt=[3, 4], ignore_eos=True, logprobs=1)) == 16
        refused = running.json("/v1/completions", {"prompt": "a"}, status=400)
        assert "--skip-tokenizer-init" in refused["error"]["message"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(tiny_model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)

    with server(tiny_model, "--ssl-keyfile", key, "--ssl-certfile", certificate) as running:
        body = json.dumps({"prompt": "1 " * 100_000}).encode()
        kind = {"Content-Type": "application/json"}
        with opener.open(urllib.request.Request(f"{running.url}/tokenize", body, kind)) as answer:
            assert running.url.startswith("https:")
            assert json.load(answer)["count"] >= 100_000
    assert "Traceback" not in running.log


def test_a_unix_socket_with_a_named_parser_and_no_automatic_choice(parrot_model, tmp_path):
    path, tools = tmp_path / "s", [{"type": "function", "function": {"name": "weather"}}]
    flags = "--tool-call-parser mistral --reasoning-parser none --no-enable-auto-tool-choice"
    command = [sys.executable, "-m", "brim", "serve", parrot_model, "--uds", path, *flags.split()]
    body = {"messages": [{"role": "user", "content": "<thought>"}], "temperature": 0}

    async def ask(**fields):
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(path))) as session:
            answer = await session.post("http://brim/v1/chat/completions", json=body | fields)
            return await answer.json()

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert any(b"Serving" in line for line in process.stdout)
            plain = asyncio.run(ask())
            automatic = asyncio.run(ask(tools=tools))
            forced = asyncio.run(ask(tools=tools, tool_choice=tools[0], logprobs=True))
        finally:
            process.terminate()
            process.communicate()

    assert plain["choices"][0]["message"]["content"].startswith("<think>")
    assert "--enable-auto-tool-choice" in automatic["error"]["message"]
    tokens = [each["token"] for each in forced["choices"][0]["logprobs"]["content"]]
    assert "".join(tokens).startswith("[TOOL_CALLS]weather[ARGS]{")
    assert not path.exists()
