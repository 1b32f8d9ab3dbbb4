"""A crowd that never retries, on each port of an expert-parallel DeepSeek-V2 (vllm#43222)."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from brim.memory.process import tree_bytes
from tests.cluster.rig import at_port, health, workers
from tests.memory.load import complete_all, prompt
from tests.servers import PATIENT, eventually, free_ports, frozen, server
from tests.tiny import tiny_checkpoint

CLIENTS, BUDGET = 1024, 1000 << 20
SHAPES = {
    "short continuations of one prefix": lambda i: prompt(0, 640) + prompt(i, 6),
    "long prefixes with hundreds of new tokens": lambda i: prompt(i % 2, 800) + prompt(2 + i, 200),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("deepseek"), "deepseek_v2")


@contextmanager
def deployed(model, *more):
    """The report's command line. Yields the supervisor, and the server of each rank."""
    supervisor, *ports = free_ports(3)
    flags = f"""--port {ports[0]} --data-parallel-supervisor-port {supervisor}
        --enable-expert-parallel --data-parallel-size 2 --data-parallel-size-local 2
        --data-parallel-start-rank 0 --data-parallel-multi-port-external-lb --enforce-eager
        --shutdown-timeout 15 --memory-budget 1000MiB"""
    with server(model, *flags.split(), *more) as running:
        supervisor = at_port(running, supervisor)
        eventually(lambda: health(supervisor))
        with watched(supervisor):
            yield supervisor, [at_port(running, port) for port in ports]
        running.process.terminate()
        assert running.wait() == 0


@contextmanager
def watched(supervisor):
    """Health stays green, and each rank in its budget, even if it pays for the supervisor too."""
    top, done, most = psutil.Process(supervisor.process.pid), threading.Event(), Counter()

    def watch():
        while not done.wait(0.1):
            assert health(supervisor) == 200
            for rank in top.children():
                most[rank] = max(most[rank], tree_bytes(rank.pid) + top.memory_full_info().pss)

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
        watching.result()
    if supervisor.log.count("Memory plan (CPU"):
        assert len(most) == 2 and max(most.values()) <= BUDGET


def crowd(shape, max_tokens):
    return [{"prompt": SHAPES[shape](i), "max_tokens": max_tokens} for i in range(CLIENTS)]


def test_every_client_of_both_ports_is_served_in_both_shapes(model):
    with deployed(model) as (_, ranks), ThreadPoolExecutor() as pool:
        for shape in SHAPES:
            for answers in pool.map(complete_all, ranks, [crowd(shape, 4)] * 2):
                assert [a["usage"]["completion_tokens"] for a in answers] == [4] * CLIENTS
        for rank in ranks:
            hits, queries = (
                rank.metric(f"vllm:prefix_cache_{n}_total") for n in ("hits", "queries")
            )
            assert hits > 0.8 * queries


def test_as_many_run_at_once_as_in_the_report(model):
    flags = "--max-num-seqs", CLIENTS, *PATIENT
    with deployed(model, *flags) as (supervisor, (rank, _)), ThreadPoolExecutor() as pool:
        # Or a tiny model would finish the first before the last had come.
        with frozen(engine := workers(supervisor)[0]):
            answers = pool.submit(
                complete_all, rank, crowd("short continuations of one prefix", 96)
            )
            eventually(lambda: rank.json("/load")["server_load"] >= CLIENTS)

        def running():
            with frozen(engine):  # so that the crowd cannot come and go during one slow scrape
                return rank.metric("vllm:num_requests_running")

        eventually(lambda: running() >= 809)
        assert len(answers.result()) == CLIENTS
