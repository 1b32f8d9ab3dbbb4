"""The `brim` command, run as a user runs it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from brim import __version__
from brim.cli.sockets import bound
from brim.errors import SetupError
from tests.servers import free_port, server

SMALL = Path(__file__).parents[1] / "memory/configs/smollm2-135m"  # config.json, and no weights


def brim(*words, typed="", python=()):
    command = [sys.executable, *python, "-m", "brim", *map(str, words)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, input=typed, capture_output=True, text=True, env=env)


def one_line(done, status=1):
    assert (done.returncode, done.stdout) == (status, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("brim: ")
    return line


def test_help_and_version():
    assert brim("--version").stdout == f"{__version__}\n"
    assert "serve" in brim("--help").stdout
    assert brim().returncode == brim("srve").returncode == 2
    for command, word in {"serve": "--memory-budget", "plan": "--json", "chat": "--url"}.items():
        done = brim(command, "--help")
        assert (done.returncode, done.stderr) == (0, "")
        assert word in done.stdout


def test_plan_prints_a_table_and_imports_nothing_heavy():
    done = brim("plan", SMALL, "--memory-budget", "1GiB", python=["-X", "importtime"])
    for word in ("1,024 MiB", "weights", "workspace", "runtime", "front end", "KV cache", "###"):
        assert word in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "brim.memory.planner" in imported
    assert not imported & {"numpy", "torch", "numba", "aiohttp", "tokenizers", "huggingface_hub"}


def test_plan_gives_json_alone_on_standard_output():
    done = brim("plan", SMALL, "--json", "--device=cuda", "--device-memory=23.68GiB", "-O3")
    plan = json.loads(done.stdout)
    assert 0.999 * plan["budget_bytes"] < sum(plan["lines"].values()) <= plan["budget_bytes"]
    assert plan["kv_tokens"] > 800_000
    assert done.stderr == "Accepted, with no effect in brim: --optimization-level\n"


@pytest.mark.parametrize("command", ["plan", "serve"])
def test_errors_are_one_line(command, tmp_path):
    assert "--headless" in one_line(brim(command, SMALL, "--headless"), status=2)
    assert "config.json" in one_line(brim(command, tmp_path, "--port", 0))
    (tmp_path / "config.json").write_text('{"model_type": "t5", "architectures": ["T5Model"]}')
    assert "Llama" in one_line(brim(command, tmp_path, "--port", 0))


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_sought():
    done = brim("serve", SMALL, "--port", 0, "--memory-budget", "200MiB")
    assert done.returncode == 1
    assert done.stderr.startswith("brim: The budget is ")
    assert "safetensors" not in done.stderr
    assert "safetensors" in brim("serve", SMALL, "--port", 0).stderr


def test_an_absent_path_is_noted_by_plan_and_stops_serve_before_its_weights_are_sought():
    planned, served = (
        brim(x, SMALL, "--port=0", "--chat-template=nope") for x in ("plan", "serve")
    )
    assert (planned.returncode, served.returncode) == (0, 1)
    assert all("--chat-template: there is no 'nope'" in done.stderr for done in (planned, served))


def test_a_taken_port_is_reported_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = one_line(brim("serve", tmp_path, "--port", taken.getsockname()[1]))
    assert "already in use" in line


def test_a_server_that_is_loading_keeps_its_port_and_does_not_answer():
    with bound("127.0.0.1", 0, None) as [claimed]:
        address = claimed.getsockname()
        with pytest.raises(SetupError, match="already in use"), bound(*address, None):
            pass
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_a_port_can_be_taken_again_at_once():
    port = free_port()
    for _ in range(3):
        with bound("localhost", port, None) as [listener, *_]:
            listener.listen()
            with socket.create_connection(listener.getsockname()[:2]) as client:
                listener.accept()[0].close()  # closing first leaves the port in TIME_WAIT
                assert client.recv(1) == b""


def test_a_dead_servers_socket_file_is_replaced_and_nothing_else_is():
    with tempfile.TemporaryDirectory() as folder:  # pytest's can be too long for a socket
        path = Path(folder, "brim.sock")
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(path))
        with bound("", 0, str(path)) as [listener]:
            listener.listen()
            with pytest.raises(SetupError, match="already in use"), bound("", 0, str(path)):
                pass
        assert not path.exists()
        path.write_text("precious")
        with pytest.raises(SetupError, match="--uds"), bound("", 0, str(path)):
            pass
        assert path.read_text() == "precious"


@pytest.fixture(scope="module")
def served(tiny_model):
    greedy = '{"temperature": 0, "max_new_tokens": 6}'
    flags = "--api-key", "k", "--max-model-len", 128, "--override-generation-config", greedy
    with server(tiny_model, *flags) as running:
        yield running


def answer(served, *turns):
    messages = [{"role": role, "content": text} for role, text in turns]
    body = served.json("/v1/chat/completions", {"messages": messages}, {"x-api-key": "k"})
    return body["choices"][0]["message"]["content"]


def test_chat_keeps_the_conversation_until_it_is_cleared(served):
    opening = ("system", "Be brief."), ("user", "Hello")
    first = answer(served, *opening)
    second = answer(served, *opening, ("assistant", first), ("user", "Hello"))
    assert first != second
    flags = "--url", served.url, "--api_key", "k", "--system-prompt", "Be brief."
    done = brim("chat", *flags, typed="Hello\n\nHello\n/clear\nHello\n")
    assert done.stdout.splitlines() == f"{first}\n{second}\n{first}\n".splitlines()
    assert brim("chat", *flags, "-q", "Hello").stdout.splitlines() == f"{first}\n".splitlines()


def test_chat_says_what_went_wrong(served):
    assert "--api-key" in one_line(brim("chat", "--url", served.url, "-q", "Hi"))
    deep = brim("chat", "--url", f"{served.url}/v1/chat/completions", "--api-key", "k", "-q", "Hi")
    assert "Check --url" in one_line(deep)
    too_long = brim("chat", "--url", f"{served.url}/v1/", "--api-key", "k", "-q", "word " * 200)
    assert "maximum context length" in one_line(too_long)
    with bound("127.0.0.1", 0, None) as [silent]:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "brim serve" in one_line(brim("chat", "--url", url))


def test_the_tokenizer_may_be_elsewhere(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with server(tmp_path, "--load-format", "dummy", "--tokenizer", tiny_model) as running:
        assert running.json("/tokenize", {"prompt": "Hello"})["count"] > 0
