"""Damaged messages, at each door of a split deployment. Nothing here dials what they name."""

import asyncio
import json
import socket
from contextlib import suppress
from unittest.mock import Mock

import pytest

from brim.api import router
from brim.engine.framing import frame
from brim.errors import RequestError
from brim.transfer.identity import prompt_digest
from brim.transfer.wire import Exposed, Grant, Placed, Pull, Refusal, Release, Renew, Units
from tests.engine.test_transfer import Impostor, Node, ask, call, expected
from tests.split.fuzzing import altered, damaged, garbled, rounds
from tests.split.test_router import PATH, StandIn, looped, post, routed, says
from tests.split.test_tickets import split

CHAT = [[4, 3, 2] * 7]
PARAMS = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 1}
PARAMS |= {"remote_request_id": "a" * 32}
KINDS = pytest.mark.parametrize("kind", [{}, {"window": 6}, {"snapshots": 4}], ids=str)


def damaged_json(noise, value):
    if noise.random() < 0.5:
        return garbled(noise, json.dumps(value).encode())
    return json.dumps(altered(noise, value)).encode()


@KINDS
def test_a_producer_outlives_any_message_and_leaks_nothing(kind):
    producer, consumer = Node(**kind), Node(**kind)
    side = producer.engine._producer._side
    digests = side.model, side.cache.layout, prompt_digest(ask(CHAT, None))
    for noise in rounds(150):
        producer.forget()
        handle = producer.lease(CHAT)
        pull = Pull(handle.lease, *digests, Units(0, 15, 20))
        message = noise.choice([pull] * 4 + [Renew([handle.lease]), Release([handle.lease])])
        with socket.create_connection((handle.host, handle.port), 20) as connection:
            connection.sendall(damaged(noise, message))
            with suppress(ConnectionError, OSError):
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
        with call(handle, Release([handle.lease])):
            producer.settle()

    assert consumer.finish(ask(CHAT, producer.lease(CHAT))) == [expected(CHAT)]
    assert not consumer.pulls[0].error


@KINDS
def test_a_consumer_answers_by_itself_whatever_its_peer_says(kind):
    consumer, peer = Node(caching=False, **kind), Impostor(b"")
    answers = Grant(), Refusal("lease"), Grant(Exposed(b"", 0, [Placed(16, 4, [0], [0] * 6, 0)]))
    for noise in rounds(100):
        consumer.forget()
        peer.words = damaged(noise, noise.choice(answers))[:60_000]
        peer.words += noise.randbytes(noise.choice([0, 500]))

        assert consumer.finish(ask(CHAT, peer.handle)) == [expected(CHAT)]
        assert consumer.pulls[-1].error.isprintable()
    consumer.settle()


def test_a_request_is_split_refused_or_left_to_its_route():
    (front := split()).keeper, named = Mock(), 0
    request_id = b"___prefill_addr_127.0.0.1:1___decode_addr_127.0.0.1:2_" + b"a" * 32
    for noise in rounds(1000):
        header = garbled(noise, request_id).decode(errors="surrogateescape")
        with suppress(RequestError), front.ticket({"X-Request-Id": header}, None) as ticket:
            ticket.read_body(bytearray(damaged_json(noise, {"kv_transfer_params": PARAMS})))
            if source := ticket.source:
                named += 1
                assert frame(source) and source.host.isprintable() and source.port < 2**16
    assert named > 100


@looped
async def test_no_client_gets_a_500_from_the_router_or_turns_it_against_its_servers(caplog):
    prefill, decode = StandIn(says(200, "{}")), StandIn(says(200))
    body = {"prompt": "hi", "stream": True, "kv_transfer_params": PARAMS}
    async with routed([prefill], [decode], deadline_s=None) as client:
        for noise in rounds(400):
            data = damaged_json(noise, body)
            path = noise.choice([PATH, f"{PATH}?a=%zz", "/v1/responses/a%2F%00", "/tokenize"])
            method, size = noise.choice(["POST"] * 4 + ["GET", "HEAD"]), len(data)
            framing = f"Content-Length: {size}"
            if noise.random() < 0.3:
                framing, data = (
                    "Transfer-Encoding: chunked",
                    b"%x\r\n%b\r\n0\r\n\r\n" % (size, data),
                )
                data = garbled(noise, data) if noise.random() < 0.5 else data
            head = f"{method} {path} HTTP/1.1\r\nHost: a\r\nX-Any: thing\r\n{framing}".encode()
            head = garbled(noise, head) if noise.random() < 0.6 else head
            reader, writer = await asyncio.open_connection("127.0.0.1", client._base_url.port)
            writer.write(head + b"\r\n\r\n" + data + b"\r\n" * 20_000)  # so that it is complete
            with suppress(ConnectionError):
                status = await asyncio.wait_for(reader.readline(), 20)
                assert b" 5" not in status, (head, data)
            writer.close()
    assert "is down" not in caplog.text


@looped
async def test_whatever_a_prefill_server_says_the_request_is_answered(monkeypatch):
    monkeypatch.setattr(router, "Keeper", Mock())
    prefill = StandIn(None)
    async with routed([prefill], [StandIn(says(200, "yes"))], deadline_s=None) as client:
        for noise in rounds(200):
            prefill.act = says(200, damaged_json(noise, {"kv_transfer_params": PARAMS, "id": 0}))

            assert await post(client) == (200, "yes")
