"""A bad request gets a 4xx that names the field, and harms no other."""

import json
import socket

import openai
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "strnig"}}}
CHAIN = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(3000)} | {"3000": {}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

# The first field of each is the one at fault.
EITHER = [
    {"temperature": 2.5},
    {"temperature": "nan"},
    {"temperature": "hot"},
    {"top_p": 0},
    {"top_k": -2},
    {"min_p": 1.5},
    {"presence_penalty": 3},
    {"repetition_penalty": 0},
    {"n": 0},
    {"n": 2, "temperature": 0},
    {"n": 16_000, "max_tokens": 4000},
    {"max_tokens": 0},
    {"max_tokens": 4097},
    {"min_tokens": 9, "max_tokens": 8},
    {"seed": 2**64},
    {"stop": [""]},
    {"stop": ["a"] * 300},
    {"stop_token_ids": [-1]},
    {"logit_bias": {"999999": 5}},
    {"logit_bias": {"cat": 5}},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [2], "min_tokens": 1},
    {"bad_words": [""]},
    {"prompt_logprobs": 21},
    {"prompt_logprobs": 1, "stream": True},
    {"stream_options": {"include_usage": True}},
    {"truncate_prompt_tokens": 0},
    {"priority": 1},
    {"cache_salt": ""},
    {"request_id": "a\r\nb"},
    {"response_format": SCHEMA},
    {"guided_choice": []},
    {"structured_outputs": {"regex": "a("}},
    {"structured_outputs": {}},
    {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
    {"guided_regex": "a", "response_format": {"type": "json_object"}},
    {"guided_json": "{"},
    {"guided_json": {"enum": list(range(30_000))}},
    {"guided_grammar": "root ::= missing"},
    {"guided_grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000},
    {"guided_grammar": "root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000},
    {"guided_regex": "(" * 20_000 + ")" * 20_000},
    {"guided_json": {"$ref": "https://127.0.0.1:1/schema.json"}},
    {"guided_json": {"$ref": "#/$defs/0", "$defs": CHAIN}},  # overflows the compiler's stack
    {"guided_regex": r"\pN\PL\pM\pL" * 3000},  # takes 80 MiB
    {"structural_tag": {"format": {"type": "any_text"}}},
    {"response_format": {"type": "json_schema"}},
    {"allowed_token_ids": [5], "guided_regex": "a"},
    {"use_beam_search": True},
]
COMPLETIONS = [
    {"prompt": ""},
    {"prompt": None},
    {"prompt": [[]]},
    {"prompt": ["a", ""]},
    {"prompt": ["a", 1]},
    {"prompt": [49152]},
    {"prompt": [2**40]},
    {"prompt": ["a"] * 1025},
    {"logprobs": 21},
    {"suffix": "end"},
]
CHATS = [
    {"messages": []},
    {"messages": [{"content": "no role"}]},
    {"messages": [{"role": "user", "content": 5}]},
    {"messages": [{"role": "user", "content": [PICTURE]}]},
    {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]},
    {"top_logprobs": 2},
    {"tools": []},
    {"tool_choice": "required"},
    {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [TOOL]},
    {"tool_choice": "always", "tools": [TOOL]},
    {"tools": [{"type": "function", "function": {"name": "two words"}}]},
    {"continue_final_message": True},
    {
        "response_format": {"type": "json_object"},
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
    {"chat_template": "{{ 1 }}"},
    {"chat_template_kwargs": {"messages": []}},
]
CASES = [("/v1/completions", case) for case in EITHER + COMPLETIONS]
CASES += [("/v1/chat/completions", case) for case in EITHER + CHATS]


@pytest.mark.parametrize("path, fields", CASES, ids=lambda value: str(value)[:40])
def test_a_bad_field_is_named(smol, path, fields):
    error = smol.json(path, {"prompt": "a", "messages": HI} | fields, status=400)["error"]

    assert (error["param"], error["code"]) == (next(iter(fields)), 400), error
    assert error["type"] in ("Bad Request", "BadRequestError")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"suffix":' + b"[" * 5000,
    ],
    ids=lambda body: str(body[:20]),
)
def test_a_body_that_is_not_a_request_gets_400(smol, body):
    assert smol.json("/v1/completions", body, status=400)["error"]["type"] == "Bad Request"


def test_wrong_routes_methods_types_and_models(smol, client):
    assert smol.json("/v1/embeddings", {}, status=404)["error"]["code"] == 404
    assert smol.json("/v1/completions", status=405)["error"]["code"] == 405
    smol.json("/v1/completions", {"prompt": "a"}, {"Content-Type": "text/plain"}, status=400)
    with pytest.raises(openai.NotFoundError) as raised:
        client.completions.create(model="gpt", prompt="a")
    assert (raised.value.param, raised.value.type) == ("model", "NotFoundError")


@pytest.mark.parametrize("prompt", [[5] * 4096, "word " * 150_000], ids=["ids", "text"])
def test_an_over_long_prompt_is_refused_in_vllms_words(smol, prompt):
    error = smol.json("/v1/completions", {"prompt": prompt}, status=400)["error"]

    assert "maximum context length is 4096" in error["message"]


def test_a_body_that_could_never_fit_gets_413_with_the_limit(smol):
    limit = smol.json("/memory")["limits"]["max_body_bytes"]
    body = json.dumps({"prompt": "a" * limit}).encode()
    objects = {"messages": [{}] * (limit // 5)}

    for sent in (body, iter([body])):  # with a length, and in chunks
        error = smol.json("/v1/completions", sent, status=413)["error"]
        assert f"{limit:,} bytes" in error["message"]
    assert "to parse" in smol.json("/v1/chat/completions", objects, status=413)["error"]["message"]


def test_a_head_without_end_is_cut_off(smol):
    with socket.create_connection(("127.0.0.1", smol.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n" + (b"A: " + b"a" * 1000 + b"\r\n") * 33)

        assert b" 431 " in connection.recv(100)


def test_an_error_in_mid_stream_is_an_event_and_fails_that_request_alone(smol, client):
    ids = smol.json("/tokenize", {"prompt": "red"})["tokens"]
    stuck = {"allowed_token_ids": ids, "bad_words": ["red"]}
    other = client.completions.create(
        model="smol", prompt="a", stream=True, extra_body={"ignore_eos": True}
    )

    status, _, data = smol.call("/v1/completions", {"prompt": "a", "stream": True} | stuck)

    error, done, _ = data.split(b"\n\n")
    assert (status, done) == (200, b"data: [DONE]")
    assert "bad_words" in json.loads(error.removeprefix(b"data: "))["error"]["message"]
    assert list(other)[-1].choices[0].finish_reason == "length"
