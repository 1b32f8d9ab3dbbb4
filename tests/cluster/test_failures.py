"""A rank that dies, stalls or raises ends the server, and says so. Nothing outlives its parent."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.cluster.rig import SMALL, all_end, begun, health, workers
from tests.servers import eventually, server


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
        streams = [begun(running) for _ in range(8)]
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
        assert running.wait() == 1


def test_a_rank_that_raises_while_warming_up_is_named(mixture, tmp_path):
    fault = """from brim.cluster.groups import Group
def broken(group, x, working=Group.sum):
    if group.index:
        raise ArithmeticError("out of luck")
    working(group, x)
Group.sum = broken"""
    with serving(mixture, "-tp", 2, env=meddling(tmp_path, fault)) as process:
        log = process.stderr.read()  # which ends only when every process has

    assert process.returncode == 1 and "Serving" not in log
    assert "brim: Rank 1 failed: ArithmeticError('out of luck')" in log


@pytest.mark.parametrize("moment", ["Memory plan", "Serving"])
def test_no_rank_outlives_a_killed_front_end(mixture, moment):
    with serving(mixture, "-tp", 2) as process:
        next(line for line in process.stderr if moment in line)
        eventually(lambda: len(process.children()) == 2)
        ranks = process.children(recursive=True)
        process.kill()

    all_end(ranks)
