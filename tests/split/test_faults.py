"""What goes wrong between real servers. A decode server that is called directly is a single one."""

import http.client
import json
import signal
import socket
import threading
from contextlib import closing, contextmanager
from functools import partial

import pytest

from brim.engine.framing import HEADER_BYTES, frame
from brim.transfer.wire import Done, Grant
from tests.engine.test_transfer import Impostor
from tests.memory.load import complete_all, prompt
from tests.servers import eventually, free_port
from tests.split.rig import (
    GREEDY,
    assert_empty,
    pulling,
    pulls,
    routing,
    serving,
    started,
)

PATH = "/v1/completions"
NARROW = "--kv-cache-dtype", "int8"  # the scenarios have 16 bits


def body(seed, tokens=100, /, **fields):
    return {"prompt": prompt(seed, tokens), "logprobs": 1} | GREEDY | fields


def choices(running, bodies):
    return [answer["choices"] for answer in complete_all(running, bodies)]


def leased(prefill, asked):
    """The body that a proxy would send to the decode server."""
    answer = prefill.json(PATH, asked | {"kv_transfer_params": {"do_remote_decode": True}})
    return asked | {"kv_transfer_params": answer["kv_transfer_params"]}


def expiries(prefill):
    return prefill.metric("vllm:nixl_num_kv_expired_reqs_total")


@pytest.fixture(scope="module")
def deployment(tiny_model):
    """The two differ in their block size, and in how long a prompt they take."""
    with (
        started(
            serving(tiny_model, "producer", *NARROW, "--max-model-len", 1000),
            serving(
                tiny_model,
                "consumer",
                *NARROW,
                "--block-size",
                64,
                "--num-gpu-blocks-override",
                32,
                peer_timeout=3,
            ),
        ) as (prefill, decode),
        started(routing([prefill.url], [decode.url])) as (router,),
    ):
        yield prefill, decode, router


@pytest.fixture
def pair(deployment):
    prefill, decode, _ = deployment
    yield deployment
    assert_empty(prefill, decode)
    assert expiries(prefill) == 0  # so all that was freed was freed at once


@pytest.mark.parametrize("tokens", [1, 2, 64, 65, 999])
def test_the_same_prompt_twice_is_pulled_once(pair, tokens):
    _, decode, router = pair
    asked = body(tokens, tokens, repetition_penalty=1.5)
    again = (tokens - 1) % 64 if tokens % 64 else 0  # a block that is not full is not cached

    with pulling(decode, tokens - 1 + again):
        answers = [choices(router, [asked]) for _ in range(2)]

    assert answers == [choices(decode, [asked])] * 2


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"n": 3, "temperature": 1, "seed": 5, "min_tokens": 4}, 99),
        ({"echo": True}, 0),  # The prompt's scores can only be had by computing it.
        ({"prompt": [prompt(11, 50), prompt(12, 70)]}, 0),
        ({"kv_transfer_params": {"do_remote_prefill": True, "remote_host": "127.0.0.1"}}, 99),
    ],
)
def test_other_kinds_of_request_get_the_single_answer(pair, fields, tokens):
    _, decode, router = pair
    asked = body(str(fields), **fields)

    with pulling(decode, tokens):
        answer = choices(router, [asked])

    assert answer == choices(decode, [asked | {"kv_transfer_params": None}])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_protocol_is_split(pair, path):
    _, decode, router = pair
    turns = [{"role": "user", "content": path + " and more" * 20}]
    asked = (
        {"input": turns, "max_output_tokens": 16}
        if "responses" in path
        else {"messages": turns, "max_tokens": 4}
    )
    before = pulls(decode)

    usage = router.json(path, asked | {"model": decode.json("/v1/models")["data"][0]["id"]})[
        "usage"
    ]

    length = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get(
        "cache_read_input_tokens", 0
    )
    assert pulls(decode) == (before[0] + length - 1, before[1])


def test_a_decoder_that_answers_400_frees_the_lease_at_once(pair):
    prefill, decode, _ = pair
    asked = leased(prefill, body("refused"))
    assert prefill.metric("vllm:kv_leases_open") == 1

    assert decode.json(PATH, asked | {"top_p": 7}, status=400)["error"]["param"] == "top_p"


def test_a_prompt_too_long_for_the_prefill_server_gets_the_single_answer(pair):
    _, decode, router = pair

    with pulling(decode, 0):
        assert choices(router, [body(0, 1003)]) == choices(decode, [body(0, 1003)])


def test_transferred_requests_that_are_preempted_get_the_single_answers(pair):
    _, decode, router = pair
    bodies, before = (
        [body(-seed, 60, max_tokens=200) for seed in range(100, 116)],
        decode.metric("vllm:num_preemptions_total"),
    )

    with pulling(decode, 16 * 59):
        answers = choices(router, bodies)

    assert decode.metric("vllm:num_preemptions_total") > before
    assert answers == choices(decode, bodies)


@pytest.mark.parametrize(
    "params",
    [
        "text",
        {"remote_port": 70000},
        {"remote_host": "a\nb"},
        {"remote_request_id": None},
        {"remote_block_ids": [0] * 3000},
    ],
)
def test_params_that_no_brim_server_wrote_are_refused(deployment, params):
    _, decode, _ = deployment
    fair = {
        "do_remote_prefill": True,
        "remote_host": "127.0.0.1",
        "remote_port": free_port(),
        "remote_request_id": "0" * 32,
    }
    asked = body(0, kv_transfer_params=params if params == "text" else fair | params)

    assert decode.json(PATH, asked, status=400)["error"]["param"] == "kv_transfer_params"


@contextmanager
def halfway(asked, hang_up):
    """Puts a relay before the prefill server that passes on only a pull's first 10,000 bytes."""
    params, reached = asked["kv_transfer_params"], threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def relay():
            while not reached.is_set():
                with (
                    listener.accept()[0] as near,
                    socket.create_connection(("127.0.0.1", params["remote_port"])) as far,
                ):
                    header = near.recv(HEADER_BYTES, socket.MSG_WAITALL)
                    far.sendall(
                        header + near.recv(int.from_bytes(header, "little"), socket.MSG_WAITALL)
                    )
                    if half := far.recv(10_000, socket.MSG_WAITALL):  # a renewal has no answer
                        near.sendall(half)
                        reached.set()
                        near.recv(0 if hang_up else 1)

        threading.Thread(target=relay, daemon=True).start()
        yield (
            asked | {"kv_transfer_params": params | {"remote_port": listener.getsockname()[1]}},
            reached,
        )


def test_a_connection_cut_in_the_middle_of_a_pull_costs_a_prefill(pair):
    prefill, decode, _ = pair
    asked = body("cut", 500)

    with pulling(decode, 0, fallbacks=1), halfway(leased(prefill, asked), hang_up=True) as (cut, _):
        assert choices(decode, [cut]) == choices(decode, [asked])

    eventually(lambda: decode.log.count("the connection was cut") == 1)


@pytest.mark.parametrize("fields", [{"repetition_penalty": 2}, {"n": 3, "temperature": 1}], ids=str)
def test_a_peer_that_sends_nans_costs_a_prefill(pair, fields):
    prefill, decode, _ = pair
    moved = partial(decode.metric, "vllm:nixl_bytes_transferred_sum")
    asked, before = body(f"NaN {fields}", seed=1, **fields), moved()
    honest = leased(prefill, asked)
    expected = choices(decode, [honest])
    liar = Impostor(frame(Grant()) + b"\xff" * int(moved() - before) + frame(Done()))
    params = honest["kv_transfer_params"] | {"remote_port": liar.handle.port}

    with pulling(decode, 99, fallbacks=1):
        assert choices(decode, [asked | {"kv_transfer_params": params}]) == expected

    liar.words = liar.words.replace(b"\xff", b"\0")  # It recovers, and its NaNs are gone.
    with pulling(decode, 99):
        choices(decode, [asked | {"kv_transfer_params": params}])


def test_a_client_that_leaves_while_the_prefill_side_is_silent_leaks_nothing(pair):
    prefill, decode, _ = pair

    with halfway(leased(prefill, body("silent", 500)), hang_up=False) as (asked, reached):
        with closing(http.client.HTTPConnection("127.0.0.1", decode.port)) as client:
            client.request("POST", PATH, json.dumps(asked), {"Content-Type": "application/json"})
            assert reached.wait(30)
        eventually(lambda: "timed out" in decode.log)


def test_no_request_is_lost_when_the_prefill_server_is_frozen_killed_and_restarted(
    tiny_model, pair
):
    _, decode, _ = pair
    command = serving(
        tiny_model,
        "producer",
        *NARROW,
        port=free_port(),
        side_port=free_port(),
        kv_lease_duration=3,
    )

    def through(running, seed, params=lambda asked: asked):
        asked = params(body(seed))
        return lambda: choices(running, [asked]) == choices(decode, [body(seed)])

    with (
        started(command) as (prefill,),
        started(routing([prefill.url], [decode.url], "--health-timeout", 2)) as (router,),
    ):
        stale = [
            through(decode, f"stale {i}", lambda asked: leased(prefill, asked)) for i in range(3)
        ]
        for process in prefill.tree():
            process.send_signal(signal.SIGSTOP)
        with pulling(decode, 0, fallbacks=1):
            assert through(router, "frozen")() and stale[0]()
        assert router.json("/health") == {"prefill": 0, "decode": 1}

        for process in prefill.tree():
            process.send_signal(signal.SIGCONT)
        assert_empty(prefill)
        assert expiries(prefill) >= 2
        eventually(lambda: router.json("/health")["prefill"])
        with pulling(decode, 99):
            assert through(router, "thawed")()

        for process in reversed(prefill.tree()):
            process.kill()
        prefill.wait()
        with pulling(decode, 0, fallbacks=1):
            assert through(router, "killed")() and stale[1]()

        with started(command) as (prefill,), pulling(decode, 99, fallbacks=1):
            eventually(lambda: router.json("/health")["prefill"])
            assert through(router, "restarted")() and stale[2]()
            assert_empty(prefill)
