"""Crowds, clients that leave or stall, signals and a dead engine."""

import asyncio
import json
import re
import resource
import signal
import socket
from collections import Counter

import aiohttp
import pytest

from tests.servers import PATIENT, eventually, frozen, server

LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with server(tiny_model, *PATIENT, "--memory-budget", "450MiB", "--max-num-seqs", 8) as running:
        yield running
        assert "Traceback" not in running.log


def engine_of(running):
    return running.tree()[1]


def used(running):
    return running.json("/memory")["used"]


def is_idle(running):
    now = used(running)
    gauges = (f"vllm:num_requests_{state}" for state in ("running", "waiting"))
    held = now["kv_blocks"], now["work_bytes"], now["body_bytes"], *map(running.metric, gauges)
    return not any(held)


def test_closing_the_connection_frees_everything_streamed_or_not_running_or_queued(smol):
    """At once: no timer has a part in it, so the bound is counted in answers and steps."""
    before = smol.metric("vllm:request_success_total", finished_reason="abort")
    connections = [smol.send(LONG | {"stream": stream, "n": 70}) for stream in (True, False)]
    connections += [smol.send(LONG | {"stream": stream}) for stream in (True, False)]
    running, waiting = "vllm:num_requests_running", "vllm:num_requests_waiting"
    eventually(lambda: smol.metric(running) and smol.metric(running) + smol.metric(waiting) == 142)

    with frozen(engine_of(smol)):
        for connection in connections:
            connection.close()
        assert [smol.call("/health")[0] for _ in range(2)] == [200, 200]
        assert smol.metric("vllm:request_success_total", finished_reason="abort") == before + 142
        steps = smol.metric("vllm:iteration_tokens_total_count")

    eventually(lambda: is_idle(smol))
    assert smol.metric("vllm:iteration_tokens_total_count") <= steps + 1  # the one under way


def test_a_stop_string_frees_its_seat(tiny):
    body = LONG | {"max_tokens": 2000, "allowed_token_ids": [70], "n": 20}
    stop = tiny.json("/detokenize", {"tokens": [70] * 3})["prompt"]

    answer = tiny.json("/v1/completions", body | {"stop": stop})

    assert answer["usage"]["completion_tokens"] == 60
    eventually(lambda: is_idle(tiny))


def test_a_reader_that_stalls_holds_up_nobody_and_gets_everything_later(tiny):
    body = LONG | {"max_tokens": 1500, "n": 8, "logprobs": 20, "stream": True, "seed": 1}
    before = tiny.metric("vllm:request_success_total")
    stalled = tiny.send(body)

    eventually(lambda: tiny.metric("vllm:request_success_total") == before + 8)
    assert used(tiny)["work_bytes"] > 0  # the answer is more than the kernel will hold
    tiny.json("/v1/completions", SHORT)

    events = stalled.getresponse().read().split(b"\n\n")[:-2]
    choices = [json.loads(event[6:])["choices"][0] for event in events]
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 8 * 1500
    eventually(lambda: is_idle(tiny))


def test_senders_that_stall_do_not_hold_up_short_requests(tiny):
    limit = tiny.json("/memory")["limits"]["max_body_bytes"]
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    stalled = [socket.create_connection(("127.0.0.1", tiny.port)) for _ in range(10)]
    for connection in stalled:
        connection.sendall(f"{head}Content-Length: {limit}\r\n\r\n{{".encode())
    eventually(lambda: tiny.metric("vllm:num_requests_waiting") == 10)

    tiny.json("/v1/completions", SHORT)

    for connection in stalled:
        connection.close()
    eventually(lambda: is_idle(tiny))


def test_thousands_wait_probes_do_not_and_past_the_limit_is_503(tiny):
    limits = tiny.json("/memory")["limits"]
    clients, hard = limits["connections"] + 50, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10240), hard))

    async def ask(session):
        async with session.post("/v1/completions", json=SHORT) as answer:
            await answer.read()
            return answer.status, answer.headers.get("Retry-After")

    async def crowd():
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(tiny.url, connector=connector) as session:
            with frozen(engine_of(tiny)):
                asked = [asyncio.create_task(ask(session)) for _ in range(clients)]
                for _, refused in zip(range(50), asyncio.as_completed(asked), strict=False):
                    await refused
                assert (await asyncio.to_thread(tiny.call, "/health"))[0] == 200
            return Counter(await asyncio.gather(*asked))

    answers = asyncio.run(crowd())

    assert limits["connections"] > 2000
    assert set(answers) == {(200, None), (503, "1")}
    assert answers[503, "1"] <= 50 + limits["served_connections"] // 16
    eventually(lambda: is_idle(tiny))


@pytest.mark.parametrize("flag", ["--max-num-queued-reqs", "--max-num-queued-tokens"])
def test_the_operators_queue_limits_give_503(tiny_model, flag):
    with server(tiny_model, *PATIENT, flag, 1) as running:
        with frozen(engine_of(running)):
            first = running.send(SHORT)
            eventually(lambda: used(running)["work_bytes"])
            status, headers, body = running.call("/v1/completions", SHORT)

        assert (status, headers["Retry-After"]) == (503, "1")
        assert flag in json.loads(body)["error"]["message"]
        assert first.getresponse().status == 200
        running.json("/v1/completions", SHORT)


def test_sigterm_finishes_what_is_running_and_takes_nothing_new(tiny_model):
    with server(tiny_model, *PATIENT) as running:
        with frozen(engine_of(running)) as engine:
            stream = running.send(SHORT | {"stream": True}).getresponse()
            running.process.terminate()
            eventually(lambda: running.call("/health")[0] == 503)
            running.json("/v1/completions", SHORT, status=503)

        assert b'"finish_reason":"length"' in stream.read()
        assert running.wait() == 0
        assert not engine.is_running()
        assert "Traceback" not in running.log


@pytest.mark.parametrize("timeout_s", [0, 1000])
def test_the_timeout_or_a_second_signal_ends_the_drain(tiny_model, timeout_s):
    with (
        server(tiny_model, *PATIENT, "--shutdown-timeout", timeout_s) as running,
        frozen(engine_of(running)),
    ):
        stream = running.send(SHORT | {"stream": True}).getresponse()
        running.process.send_signal(signal.SIGINT)
        if timeout_s:
            eventually(lambda: "signal again" in running.log)
            running.process.send_signal(signal.SIGINT)

        assert b"shutting down" in stream.read()
        assert running.wait() == 0


def test_a_dead_engine_fails_requests_and_health_and_ends_the_server(tiny_model):
    with server(tiny_model, *PATIENT) as running, frozen(engine_of(running)) as engine:
        whole = running.send(SHORT)
        stream = running.send(SHORT | {"stream": True}).getresponse()

        whole.sock.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")

        engine.kill()

        answers = whole.sock.makefile("rb").read()
        assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"500", b"503"]
        error, done, _ = stream.read().split(b"\n\n")
        assert (json.loads(error[6:])["error"]["code"], done) == (500, b"data: [DONE]")
        assert running.wait() == 1
        assert "The engine was ended by SIGKILL" in running.log
