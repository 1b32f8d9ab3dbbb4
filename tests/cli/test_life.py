"""A server from start to end: its log, its rest, its caches and what it leaves behind."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.rig import all_end
from tests.memory.load import together
from tests.servers import eventually, free_port, server

SHORT = {"prompt": "a", "max_tokens": 2, "temperature": 0, "ignore_eos": True}


def text(running):
    return running.json("/v1/completions", SHORT)["choices"][0]["text"]


def test_an_idle_server_is_silent_and_takes_under_a_fiftieth_of_a_core(tiny_model):
    window_s, alone = 10, ("--log-stats-interval", 0.5)

    def busy_s(running):
        return sum(sum(process.cpu_times()[:2]) for process in running.tree())

    with together(tiny_model, alone, (*alone, "-tp", 2)) as servers:
        for running in servers:
            text(running)
        eventually(lambda: all("0 running, 0 waiting" in running.log for running in servers))
        before = [(busy_s(running), running.log) for running in servers]
        with pytest.raises(subprocess.TimeoutExpired):
            servers[0].process.wait(window_s)

        for running, (then_s, log) in zip(servers, before, strict=True):
            assert busy_s(running) - then_s < window_s / 50
            assert running.log == log


def test_the_log_gives_a_request_that_works_and_statistics_while_any_is_unfinished(tiny_model):
    with server(tiny_model, "--log-stats-interval", 0.1) as running:
        eventually(lambda: "Try: " in running.log)
        _, url, *_, body = shlex.split(re.search("Try: (.*)", running.log)[1])
        running.json(url.removeprefix(running.url), body.encode())

        eventually(lambda: re.search(r"[1-9][\d,]* prompt and .* 0% prefix hits", running.log))
        with socket.create_connection(("127.0.0.1", running.port)) as slow:
            slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n")
            slow.sendall(b"Content-Type: application/json\r\n\r\n")
            eventually(lambda: " 0 output tokens/s; 0 running, 1 waiting" in running.log)


def test_nothing_outlives_a_kill_while_loading_or_serving_and_a_restart_works(tiny_model, tmp_path):
    port = free_port()
    env = {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "brim", "serve", tiny_model, "--port", str(port)]
    started = {"stderr": subprocess.PIPE, "text": True, "cwd": tmp_path, "env": os.environ | env}
    for moment in ("Memory plan", "Serving"):
        with psutil.Popen(command, **started) as process:
            next(line for line in process.stderr if moment in line)
            children = process.children(recursive=True)
            process.kill()
        assert children
        all_end(children)

    with server(tiny_model, "--port", port, env=env) as running:
        assert text(running)
        tree = running.tree()

    assert running.wait() == 0
    assert not any(process.is_running() for process in tree)
    assert not any(tmp_path.iterdir())


def test_a_damaged_kernel_is_mended_and_one_that_cannot_be_saved_still_runs(tiny_model, tmp_path):
    with server(tiny_model) as running:
        expected = text(running)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    drafts = shutil.ignore_patterns("*.*")  # of other tests' servers, which may be compiling
    shutil.copytree(cache / "brim/kernels", tmp_path / "brim/kernels", ignore=drafts)
    for path in tmp_path.rglob("Remember_*"):
        path.write_bytes(b"cut short")
    for path in list(tmp_path.rglob("Angles_*")):  # as on a full disk, even for root
        path.unlink()
        path.mkdir()
    files = set(tmp_path.rglob("*"))

    with server(tiny_model, env={"XDG_CACHE_HOME": str(tmp_path)}) as running:
        assert text(running) == expected

    assert any(path.read_bytes() != b"cut short" for path in tmp_path.rglob("Remember_*"))
    assert all(path.name.startswith("lock_") for path in set(tmp_path.rglob("*")) - files)
