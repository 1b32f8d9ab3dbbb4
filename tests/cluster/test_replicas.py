"""Data parallelism, through each kind of front end."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest

from brim.memory.process import allow_open_files
from tests.cluster.rig import (
    LONG,
    SMALL,
    all_end,
    at_port,
    begun,
    complete,
    health,
    unfinished,
    workers,
)
from tests.memory.load import complete_all, prompt, together
from tests.servers import PATIENT, eventually, free_port, free_ports, server
from tests.tiny import tiny_adapter

SHARED = *SMALL, "--data-parallel-size", 2, "--enable-expert-parallel"
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


@pytest.fixture(scope="module")
def dense(tiny_model):
    with server(tiny_model, *SMALL, "-dp", 2, "--enable-prompt-tokens-details") as running:
        yield running


@pytest.fixture(scope="module")
def experts(mixture):
    with server(mixture, *SHARED) as running:
        yield running


def generated(running, ranks="01"):
    return [running.metric("vllm:generation_tokens_total", engine=rank) for rank in ranks]


def asleep(running):
    """Whether the whole tree takes no time in a while, by the kernel's count of clock ticks."""

    def ticks():
        return sum(sum(each.cpu_times()[:2]) for each in running.tree())

    before = ticks()
    with pytest.raises(subprocess.TimeoutExpired):
        running.process.wait(0.3)
    return ticks() == before


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_replicas_that_finish_apart_sleep_and_wake(kind, request):
    running = request.getfixturevalue(kind)
    before = generated(running)
    with ThreadPoolExecutor() as pool:
        short, long = pool.map(complete, [running] * 2, (5, 200), (0, 1))
    eventually(lambda: asleep(running))

    assert complete(running, 200, replica=0) == long
    assert complete(running, 5, replica=1) == short
    assert generated(running) == [count + 205 for count in before]


def test_a_grammar_on_one_replica_holds_up_neither(experts):
    def constrained():
        form = {"json": SCHEMA | {"additionalProperties": False}, "disable_any_whitespace": True}
        body = {"prompt": "x", "max_tokens": 64, "structured_outputs": form}
        answer = experts.json("/v1/completions", body, {"X-data-parallel-rank": "0"})
        return json.loads(answer["choices"][0]["text"])

    assert constrained().keys() == {"a"}
    with begun(experts, headers={"X-data-parallel-rank": "1"}) as stream:
        assert constrained().keys() == {"a"}
        assert stream.read().endswith(b"data: [DONE]\n\n")


def test_one_port_spreads_a_load_and_sends_a_prefix_back_to_its_cache(dense):
    bodies = [{"prompt": prompt(seed, 200), "max_tokens": 8} for seed in range(12)]
    before = generated(dense)
    complete_all(dense, bodies)

    assert all(now > then for now, then in zip(generated(dense), before, strict=True))
    for body in bodies[::-1]:
        usage = dense.json("/v1/completions", body)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 192


def test_scaling_up_and_down_under_load_loses_no_request(mixture):
    with server(mixture, *SMALL, *PATIENT, "-ep") as running, ThreadPoolExecutor(4) as pool:
        sizes = [3, 2]

        def client():
            while sizes:
                complete(running, 20)

        clients = [pool.submit(client) for _ in range(3)]
        try:
            for size in list(sizes):
                asked = "/scale_elastic_ep", {"new_data_parallel_size": size}
                with unfinished(running, 0, LONG | {"max_tokens": 20}) as stream:
                    scaled = pool.submit(running.json, *asked)
                    eventually(lambda: any(running.json("/is_scaling_elastic_ep", {}).values()))
                assert b'"finish_reason":"length"' in stream.read()
                assert health(running) == 200
                assert f"to {size} data parallel" in scaled.result()["message"]
                assert len(workers(running)) == running.json("/memory")["ranks"] == size
                complete(running, 3, replica=size - 1)
        finally:
            sizes.clear()
        for each in clients:
            each.result()
        assert running.json("/is_scaling_elastic_ep", {}) == {"is_scaling_elastic_ep": False}


def test_a_crowd_that_waits_for_a_replica_is_served_when_scaling_removes_it(tiny_model):
    allow_open_files(2048)
    flags = *SMALL, "-dp", 2, "--memory-budget", "2000MiB", *PATIENT
    with server(tiny_model, *flags) as running, ThreadPoolExecutor() as pool, ExitStack() as held:
        for _ in range(1100):  # so that the new rank's descriptors are past select's limit
            held.enter_context(socket.create_connection(("127.0.0.1", running.port)))
        with unfinished(running, 0) as stream, stream:  # draining lasts until this client leaves
            scaled = pool.submit(running.json, "/scale_elastic_ep", {"new_data_parallel_size": 1})
            while wait([late := pool.submit(complete, running, 1, 1)], 0.5).done:
                late.result()

        scaled.result()
        late.result()
        assert len(workers(running)) == 1


def test_an_adapter_reaches_every_rank_and_those_that_scaling_adds(tiny_model, tmp_path):
    flags = *SMALL, "--enable-lora", "--lora-modules", f"a={tiny_adapter(tmp_path, tiny_model)}"
    with together(tiny_model, flags, (*flags, "-tp", 2, "-pp", 2)) as (alone, divided):
        expected = complete(alone, 8, model="a")
        assert complete(divided, 8, model="a") == expected != complete(divided, 8)

        alone.json("/scale_elastic_ep", {"new_data_parallel_size": 2})
        assert [complete(alone, 8, replica, model="a") for replica in (0, 1)] == [expected] * 2


def test_scaling_that_cannot_be_changes_nothing(experts):
    def scale(status, **body):
        return experts.json("/scale_elastic_ep", body, status=status)["error"]["message"]

    before = workers(experts)
    assert "new_data_parallel_size" in scale(400, new_data_parallel_size=0)
    assert "8 experts do not go round 9" in scale(400, new_data_parallel_size=9)
    with begun(experts, LONG | {"n": 64}):
        assert "still running" in scale(408, new_data_parallel_size=1, drain_timeout=0.001)
    complete(experts, 3)
    assert workers(experts) == before


def test_separate_commands_share_experts_until_both_have_drained(mixture, experts):
    flags = *SHARED, "--data-parallel-rpc-port", free_port(), "--data-parallel-rank"
    with together(mixture, (*flags, 0), (*flags, 1)) as (first, second):
        assert complete(first, 20) == complete(second, 20) == complete(experts, 20)
        assert second.metric("vllm:generation_tokens_total", engine="1") == 20
        second.json("/scale_elastic_ep", {"new_data_parallel_size": 3}, status=400)

        first.process.terminate()
        eventually(lambda: health(first) is None)
        complete(second, 20)
        second.process.terminate()
        assert (first.wait(), second.wait()) == (0, 0)


def test_each_machines_port_balances_over_its_own_replicas_and_all_share_experts(mixture, experts):
    flags = *SMALL, "-dp", 3, "-ep", "--data-parallel-rpc-port", free_port()
    hybrid = ("-dpl", 1, "--data-parallel-hybrid-lb"), ("-dpl", 2, "--data-parallel-start-rank", 1)
    with together(mixture, *((*flags, *own) for own in hybrid)) as (first, second):
        assert complete(first, 5) == complete(experts, 5)
        complete_all(second, [{"prompt": prompt(seed, 50), "max_tokens": 8} for seed in range(8)])
        before = generated(second, "12")
        complete(second, 3, replica=1)

        assert all(before) and generated(first, "0") == [5]
        assert generated(second, "12") == [before[0], before[1] + 3]
        second.json("/v1/completions", LONG, {"X-data-parallel-rank": "2"}, status=400)
        for each in first, second:
            each.process.terminate()
        assert (first.wait(), second.wait()) == (0, 0)


def test_commands_that_disagree_are_both_told(mixture):
    flags = *SHARED, "--port", 0, "--data-parallel-rpc-port", free_port()
    command = [sys.executable, "-m", "brim", "serve", mixture, *map(str, flags), "-dpn"]

    def ended(words):
        return subprocess.run([*command, *words], capture_output=True, text=True, timeout=120)

    with ThreadPoolExecutor() as pool:
        for end in pool.map(ended, (["0"], ["1", "--max-num-batched-tokens", "256"])):
            assert end.returncode == 1 and "share experts, but differ" in end.stderr


@pytest.fixture
def multi_port(mixture):
    supervisor, *ports = free_ports(3)
    flags = "-dpm", "-dpl", 2, "--port", ports[0], "--data-parallel-supervisor-port", supervisor
    with server(mixture, *SHARED, *flags, *PATIENT) as running:
        views = [at_port(running, port) for port in (supervisor, *ports)]
        eventually(lambda: health(views[0]))
        yield views


def test_the_supervisor_turns_red_and_drains_every_port(multi_port):
    supervisor, first, second = multi_port
    assert [supervisor.call(path)[::2] for path in ("/ready", "/readyz")] == [(200, b"")] * 2
    assert supervisor.call("/v1/models")[0] == 404
    tree = supervisor.tree()

    with unfinished(second, 0, LONG | {"max_tokens": 100}) as stream:
        supervisor.process.terminate()
        eventually(lambda: health(supervisor) == 503 and health(first) is None)
    assert b'"finish_reason":"length"' in stream.read()
    assert supervisor.wait() == 0
    all_end(tree)


@pytest.mark.parametrize("victim", [0, 1], ids=["supervisor", "front end"])
def test_one_death_ends_every_port(multi_port, victim):
    supervisor, tree = multi_port[0], multi_port[0].tree()
    [tree[0], *tree[0].children()][victim].kill()

    assert supervisor.wait() == (1 if victim else -9)
    all_end(tree)
