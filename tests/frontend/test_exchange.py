"""What a stream looks like on the wire, read from a bare socket."""

import json
import socket
from http.client import HTTPResponse

import pytest

from tests.servers import server

BODY = {"prompt": "a", "max_tokens": 40, "n": 3, "seed": 1, "ignore_eos": True, "logprobs": 5}


@pytest.fixture(scope="module")
def running(tiny_model):
    with server(tiny_model, "--threads", 1) as started:
        yield started


def exchange(connection, method, path, body=b"", version="1.1"):
    head = f"{method} {path} HTTP/{version}\r\nHost: a\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    answer = HTTPResponse(connection, method=method)
    answer.begin()
    assert answer.status == 200
    return answer


def texts(events):
    *chunks, last = events.removesuffix(b"\n\n").split(b"\n\n")
    assert last == b"data: [DONE]"
    choices = [json.loads(chunk.removeprefix(b"data: "))["choices"][0] for chunk in chunks]
    indices = sorted({choice["index"] for choice in choices})
    return ["".join(it["text"] for it in choices if it["index"] == at) for at in indices]


@pytest.mark.parametrize("version, turns", [("1.0", 1), ("1.1", 2)])
def test_a_stream_is_the_whole_answer_with_chunks_or_without(running, version, turns):
    expected = [it["text"] for it in running.json("/v1/completions", BODY)["choices"]]
    body = json.dumps(BODY | {"stream": True}).encode()

    with socket.create_connection(("127.0.0.1", running.port)) as connection:
        for _ in range(turns):
            answer = exchange(connection, "POST", "/v1/completions", body, version)
            assert texts(answer.read()) == expected


def test_a_reader_that_waits_until_the_engine_is_done_misses_nothing(running):
    large = BODY | {"n": 20, "max_tokens": 500, "logprobs": 20}  # more than a socket holds
    body = json.dumps(large | {"stream": True}).encode()

    with socket.create_connection(("127.0.0.1", running.port)) as connection:
        answer = exchange(connection, "POST", "/v1/completions", body)
        whole = running.json("/v1/completions", large | {"logprobs": None})

        assert texts(answer.read()) == [it["text"] for it in whole["choices"]]


def test_the_head_of_a_long_answer_has_no_body(running):
    assert len(running.call("/openapi.json")[2]) > 16384

    with socket.create_connection(("127.0.0.1", running.port)) as connection:
        exchange(connection, "HEAD", "/openapi.json").read()

        assert exchange(connection, "GET", "/v1/models").read().startswith(b"{")
