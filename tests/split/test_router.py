"""The router, between a client and stand-ins for the servers; then with servers of its own."""

import asyncio
import json
import signal
import socket
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
import msgspec
import psutil
import pytest
from aiohttp import web

from brim.api.router import Router
from brim.cli.main import main
from brim.engine.framing import HEADER_BYTES
from brim.transfer.wire import Release, Renew
from tests.servers import server
from tests.split.rig import BRIM, GREEDY, started
from tests.tiny import tiny_checkpoint

PATH = "/v1/completions"


async def listen(stack, protocol):
    server = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0)
    stack.callback(server.close)
    return server.sockets[0].getsockname()[1]


class StandIn:
    """It answers with `act`, notes the bodies, and notes what is said about its leases."""

    def __init__(self, act):
        self.act, self.bodies, self.told, self.healthy = act, [], asyncio.Queue(), True

    async def start(self, stack):
        port = await listen(stack, web.Server(self.handle, handler_cancellation=True))
        self.url = f"http://127.0.0.1:{port}"
        side = await asyncio.start_server(self.hear, "127.0.0.1", 0)
        stack.callback(side.close)
        self.side_port = side.sockets[0].getsockname()[1]

    async def hear(self, reader, writer):
        self.told.put_nowait(
            msgspec.msgpack.decode((await reader.read())[HEADER_BYTES:], type=Renew | Release)
        )
        writer.close()

    async def handle(self, request):
        if request.path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        body = await request.read()
        with suppress(ValueError, RecursionError):
            self.bodies.append(json.loads(body or b"null"))
        return await self.act(self, request)


async def leases(self, request):
    handle = {
        "remote_host": "127.0.0.1",
        "remote_port": self.side_port,
        "remote_request_id": "a" * 32,
    }
    return web.json_response({"kv_transfer_params": handle})


def says(status, text=""):
    async def act(self, request):
        return web.Response(status=status, body=text)

    return act


async def dies(self, request):
    request.transport.abort()
    raise asyncio.CancelledError


@asynccontextmanager
async def routed(prefill, decode, deadline_s=30):
    async with AsyncExitStack() as stack, asyncio.timeout(deadline_s):
        for each in *prefill, *decode:
            await each.start(stack)
        router = Router([p.url for p in prefill], [d.url for d in decode], 1 << 20, 20)
        stack.push_async_callback(router.session.close)
        stack.callback(asyncio.create_task(router.watch()).cancel)
        port = await listen(stack, web.Server(router.handle, handler_cancellation=True))
        await router.ready.wait()
        yield await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}"))


def looped(test):
    """Runs an async test. pytest reads the arguments from `__wrapped__`."""

    def run(**arguments):
        asyncio.run(test(**arguments))

    run.__wrapped__ = test
    return run


async def post(client, body=None, path=PATH):
    async with client.post(path, json=body or {"prompt": "hi"}) as answer:
        return answer.status, await answer.text()


@pytest.mark.parametrize("fault", [dies, says(503), says(200, 'data: {"error": {}}\n\n')])
@looped
async def test_a_request_is_tried_elsewhere_until_its_first_token(fault):
    prefill, decode = [StandIn(fault), StandIn(leases)], [StandIn(fault), StandIn(says(200, "yes"))]
    async with routed(prefill, decode) as client:
        assert await post(client, {"prompt": "hi", "stream": True}) == (200, "yes")

    assert prefill[0].bodies == [
        {"prompt": "hi", "store": False, "kv_transfer_params": {"do_remote_decode": True}}
    ]
    assert decode[0].bodies == decode[1].bodies and decode[1].bodies[0]["stream"]


@looped
async def test_a_stream_arrives_piece_by_piece_and_one_that_is_cut_does_not_pass_for_whole():
    seen = asyncio.Event()

    async def streams(self, request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"data: one\n\n")
        await seen.wait()
        await dies(self, request)

    spare = StandIn(says(200))
    async with (
        routed([StandIn(leases)], [StandIn(streams), spare]) as client,
        client.post(PATH, json={}) as answer,
    ):
        assert await answer.content.readline() == b"data: one\n"
        seen.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
    assert not spare.bodies


@looped
async def test_a_lease_is_renewed_while_its_request_waits_and_released_when_the_client_leaves():
    left = asyncio.Event()

    async def waits(self, request):
        try:
            await asyncio.Future()
        finally:
            left.set()

    prefill = StandIn(leases)
    async with routed([prefill], [StandIn(waits)]) as client:
        asking = asyncio.create_task(post(client))
        assert await prefill.told.get() == Renew(["a" * 32])
        asking.cancel()
        await left.wait()
        while await prefill.told.get() != Release(["a" * 32]):
            pass


@looped
async def test_a_refusal_is_passed_on_and_frees_the_lease():
    prefill, spare = StandIn(leases), StandIn(says(200))
    async with routed([prefill], [StandIn(says(413, "no")), spare]) as client:
        assert await post(client) == (413, "no")
        assert await prefill.told.get() == Release(["a" * 32])
    assert not spare.bodies


@looped
async def test_a_conversation_stays_with_its_servers_until_they_are_much_busier():
    go, arrived = asyncio.Event(), asyncio.Queue()

    async def waits(self, request):
        arrived.put_nowait(self)
        await go.wait()
        return web.Response()

    prefill, decode = [StandIn(leases) for _ in range(2)], [StandIn(waits) for _ in range(2)]
    async with routed(prefill, decode) as client:
        go.set()
        for turn, topic in enumerate("abbaab"):
            await post(client, {"prompt": topic * (2000 + 100 * turn)})
            await arrived.get()
        for servers in prefill, decode:
            assert [{body["prompt"][0] for body in s.bodies} for s in servers] == [{"a"}, {"b"}]

        go.clear()
        crowd = asyncio.gather(*(post(client, {"prompt": "a" * 2000}) for _ in range(6)))
        chosen = [await arrived.get() for _ in range(6)]
        go.set()
        await crowd
        assert [chosen.count(server) for server in decode] == [4, 2]


@looped
async def test_an_unhealthy_server_is_dropped_and_taken_back():
    decode = StandIn(says(200))
    async with routed([StandIn(leases)], [decode]) as client:
        for decode.healthy, status in (False, 503), (True, 200):
            while (await client.get("/health")).status != status:
                await asyncio.sleep(0.02)
            assert (await post(client))[0] == status
    assert len(decode.bodies) == 1


@looped
async def test_what_the_router_refuses_reaches_no_server():
    prefill, decode = StandIn(leases), StandIn(says(200))
    async with routed([prefill], [decode]) as client:
        assert (await post(client, {"prompt": "x" * 200_000}))[0] == 413
        assert (await post(client, ["a list"]))[0] == 400
        assert (await post(client, path="/reset_prefix_cache"))[0] == 404
        assert (await client.get("/v1/models")).status == 200
    assert (prefill.bodies, decode.bodies) == ([], [None])


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--prefill http://127.0.0.1:1",
        "--prefill here --decode there",
        "--servers 0 1 --serve m",
        "--serve m --port=9000",
        "--serve m --uds s",
    ],
)
def test_a_command_line_that_makes_no_deployment_is_refused(words, capsys):
    assert main(["router", *words.split()]) == 2
    assert "--" in capsys.readouterr().err


def test_one_command_starts_a_deployment_of_a_recurrent_model_which_ends_with_it(tmp_path):
    model = tiny_checkpoint(tmp_path, "qwen3_5_text")
    with server(model, "--enable-prompt-tokens-details", split=True) as router:
        asked = {"prompt": list(range(3, 73)), "logprobs": 1} | GREEDY
        pulled = router.json(PATH, asked)
        alone = router.json(
            PATH, asked | {"prompt": [asked["prompt"], [5]]}
        )  # a batch is not split
        assert pulled["choices"] == alone["choices"][:1]
        cached = [
            each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (pulled, alone)
        ]
        assert cached == [69, 0]

        processes = router.tree()
        router.process.send_signal(signal.SIGTERM)
        assert router.wait() == 0
        assert not psutil.wait_procs(processes[1:], 10)[1]


def test_a_second_signal_ends_the_router_though_a_request_is_unfinished():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with started((*BRIM, "router", "--port", 0, "--prefill", url, "--decode", url)) as (
            router,
        ):
            client = socket.create_connection(("127.0.0.1", router.port))
            client.sendall(f"POST {PATH} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n".encode())
            router.call("/health")  # so it has read what came before
            router.process.send_signal(signal.SIGTERM)
            with pytest.raises(subprocess.TimeoutExpired):
                router.wait(0.3)

            router.process.send_signal(signal.SIGINT)

            assert router.wait(10) == 0
            client.close()
