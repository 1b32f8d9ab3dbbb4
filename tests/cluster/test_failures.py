"""A rank that dies, stalls or raises ends the server, and says so. Nothing outlives its parent."""

import os
import subprocess
import sys
from base64 import b64encode

import psutil
import pytest

from tests.cluster.rig import LONG, SMALL, all_end, begun, complete, health, workers
from tests.frontend.media import photo, saved
from tests.servers import eventually, server
from tests.tiny_vision import tiny_vision_checkpoint

FAULT = """from brim.cluster.groups import Group
def broken(group, x, working=Group.sum):
    if group.index:
        raise ArithmeticError("out of luck")
    working(group, x)
Group.sum = broken"""


def meddling(folder, code):
    """An environment in which every worker runs `code` first."""
    guard = "import sys\nif 'brim.engine.worker' in sys.orig_argv:\n"
    lines = (f"    {line}\n" for line in code.splitlines())
    (folder / "sitecustomize.py").write_text(guard + "".join(lines))
    return {"PYTHONPATH": str(folder)}


def serving(model, *flags, env=None):
    command = [sys.executable, "-m", "brim", "serve", model, "--port", 0, *SMALL, *flags]
    environment = os.environ | (env or {})
    return psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment)


@pytest.mark.parametrize(
    ("flags", "rank", "harm", "words"),
    [
        (("-tp", 2), 1, "kill", "Rank 1 was ended by SIGKILL."),
        (("-dp", 2, "-ep"), 1, "kill", "Rank 1 was ended by SIGKILL."),
        (("-pp", 2, "--rank-timeout", 2), 0, "suspend", "Rank 0 stalled"),
    ],
)
def test_a_lost_rank_fails_the_requests_and_ends_the_server(mixture, flags, rank, harm, words):
    with server(mixture, *flags, *SMALL) as running:
        tree, victim = running.tree(), workers(running)[rank]
        body = LONG | {"n": 32, "stream": True}  # half a million tokens in all
        streams = [begun(running, body), *(running.send(body).getresponse() for _ in range(7))]
        getattr(victim, harm)()

        with streams[-1]:
            assert words.encode() in streams.pop().read()
        assert health(running) in (503, None)
        assert running.wait() == 1 and words in running.log
        for stream in streams:
            stream.close()
        all_end(tree)


def test_a_step_that_never_ends_is_given_up(tiny_model, tmp_path):
    stall = "import signal, brim.engine.core as core\ncore.Engine.step = lambda _: signal.pause()"
    with server(tiny_model, *SMALL, "--step-timeout", 2, env=meddling(tmp_path, stall)) as running:
        answer = running.json("/v1/completions", {"prompt": [5]}, status=500)

        assert "one step (--step-timeout)" in answer["error"]["message"]
        assert health(running) in (503, None)
        assert running.wait() == 1


def test_a_long_step_that_makes_progress_is_no_stall_for_it_or_its_peer(tmp_path):
    model = tiny_vision_checkpoint(tmp_path / "model", "qwen3_vl_moe")
    slow = """import time, brim.ops.cpu.backend as cpu
def slowly(*arguments, run=cpu.CpuBackend.run):
    time.sleep(0.1)
    return run(*arguments)
cpu.CpuBackend.run = slowly"""
    flags = "-dp", 2, "-ep", "--step-timeout", 2, "--max-num-batched-tokens", 64
    with server(model, *flags, *SMALL, env=meddling(tmp_path, slow)) as running:
        url = "data:image/png;base64," + b64encode(saved(photo(320, 256), "PNG")).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        with begun(running, headers={"X-data-parallel-rank": "1"}):
            running.json("/v1/chat/completions", body, {"X-data-parallel-rank": "0"})

        assert health(running) == 200


def test_a_rank_that_raises_while_warming_up_is_named(mixture, tmp_path):
    with serving(mixture, "-tp", 2, env=meddling(tmp_path, FAULT)) as process:
        log = process.stderr.read()  # which ends only when every process has

    assert process.returncode == 1 and "Serving" not in log
    assert "brim: Rank 1 failed: ArithmeticError('out of luck')" in log


def test_the_old_ranks_come_back_if_scaled_ones_cannot_start(mixture, tmp_path):
    with server(mixture, "-ep", *SMALL, env=meddling(tmp_path, FAULT)) as running:
        expected = complete(running, 5)
        answer = running.json("/scale_elastic_ep", {"new_data_parallel_size": 2}, status=500)

        assert "out of luck" in answer["error"]["message"]
        assert complete(running, 5) == expected and len(workers(running)) == 1


@pytest.mark.parametrize("moment", ["Memory plan", "Serving"])
def test_no_rank_outlives_a_killed_front_end(mixture, moment):
    with serving(mixture, "-tp", 2) as process:
        next(line for line in process.stderr if moment in line)
        eventually(lambda: len(process.children()) == 2)
        ranks = process.children(recursive=True)
        process.kill()

    all_end(ranks)
