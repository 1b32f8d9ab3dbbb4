"""Requests made from /openapi.json, and good ones with one part damaged, never give a 500."""

import copy
import random

import pytest

SCHEMA = {
    "type": "object",
    "properties": {"a": {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/b"}]}},
    "required": ["a"],
    "$defs": {"b": {"type": "array", "items": {"enum": [1, "x"]}}},
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
CALL = {"name": "f", "arguments": '{"a": "x"}'}
TEXT = [{"type": "text", "text": "<calls>"}]
TAG = {"triggers": ["<t"], "structures": [{"begin": "<t>", "schema": SCHEMA, "end": "</t>"}]}
MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "reasoning": "r", "tool_calls": [{"id": "1", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": TEXT},
]
CHAT = {
    "messages": MESSAGES,
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": CALL}]},
    },
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
}
ANTHROPIC = {
    "system": TEXT,
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "r"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "x"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
GOOD = {
    "/v1/completions": {"prompt": ["a"], "response_format": {"type": "structural_tag"} | TAG},
    "/v1/chat/completions": CHAT,
    "/invocations": CHAT,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [1]},
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "summary": [{"text": "r"}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "o"},
            {"type": "message", "role": "user", "content": TEXT},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "f"},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/inference/v1/generate": {
        "token_ids": [1],
        "sampling_params": {"max_tokens": 4, "structured_outputs": {"grammar": 'root ::= "a"+'}},
    },
}
LEAVES = [None, True, False, 0, 1, -1, 2, 0.5, 1e300, 2**63, "", "a", "1", "猫", "\0", "{", "auto"]
KEYS = ["role", "content", "type", "text", "tool_calls", "function", "name", "json", "regex", "1"]
REQUESTS = 150  # for each route


def anything(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    inner = (anything(rng, depth - 1) for _ in range(rng.randrange(3)))
    if kind < 2:
        return rng.choice(LEAVES)
    return list(inner) if kind == 2 else {rng.choice(KEYS): each for each in inner}


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def described_fields(described, path):
    body = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    name = body.get("$ref", "ChatCompletionRequest").split("/")[-1]
    return list(described["components"]["schemas"][name]["properties"])


def test_every_route_that_takes_a_body_is_fuzzed(parrot):
    paths = parrot.json("/openapi.json")["paths"]

    assert {it for it in paths if "requestBody" in paths[it].get("post", {})} - GOOD.keys() <= {
        "/scale_elastic_ep"
    }


@pytest.mark.parametrize("path", GOOD)
def test_no_request_gives_a_500(parrot, path):
    rng, fields = random.Random(path), described_fields(parrot.json("/openapi.json"), path)
    good = GOOD[path] | {"max_tokens": 4}
    assert parrot.call(path, good)[0] == 200
    for _ in range(REQUESTS):
        body = copy.deepcopy(good) | {"stream": rng.random() < 0.3}
        owner, key = rng.choice(list(places(body)))
        if rng.random() < 0.4:
            body[rng.choice(fields)] = anything(rng)
        elif rng.random() < 0.3:
            del owner[key]
        else:
            owner[key] = anything(rng)
        body["max_tokens"] = body.get("max_tokens") or 4  # or it could take a while

        status, _, answer = parrot.call(path, body)

        assert status in (200, 400, 404), (body, answer)
        assert b"InternalServerError" not in answer, body
