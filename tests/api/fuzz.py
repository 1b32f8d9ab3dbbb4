"""Good requests with parts damaged, or with any of the fields that /openapi.json lists.

BRIM_FUZZ_ROUNDS makes this and the parsers' fuzzers run that many times longer.
"""

import copy
import io
import json
import os
import random
import wave

ROUNDS = int(os.environ.get("BRIM_FUZZ_ROUNDS", "1"))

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
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
RESPONSES = {
    "input": [
        {"type": "reasoning", "summary": [{"text": "r"}]},
        {"type": "function_call", "call_id": "1", **CALL},
        {"type": "function_call_output", "call_id": "1", "output": "o"},
        {"type": "message", "role": "user", "content": TEXT},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {
            "type": "namespace",
            "name": "n",
            "tools": [
                {"type": "custom", "name": "c", "format": {"syntax": "regex", "definition": "a"}}
            ],
        },
    ],
    "tool_choice": {"type": "function", "name": "f"},
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
}
GOOD = {
    "/v1/completions": {"prompt": ["a"], "response_format": {"type": "structural_tag"} | TAG},
    "/v1/chat/completions": CHAT,
    "/invocations": CHAT,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [1]},
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/v1/responses": RESPONSES,
    "/v1/responses/input_tokens": RESPONSES,
    "/inference/v1/generate": {
        "token_ids": [1],
        "sampling_params": {"max_tokens": 4, "structured_outputs": {"grammar": 'root ::= "a"+'}},
    },
}
TEXTS = {"input": ["a", "b c"], "encoding_format": "base64", "truncate_prompt_tokens": 8}
POOLING = {
    "/v1/embeddings": TEXTS,
    "/pooling": {"input": [[1, 2]], "encoding_format": "bytes"},
    "/classify": {"input": "a"},
    "/score": {"queries": "a", "documents": ["b", "c"]},
    "/rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
}
LEAVES = [None, True, False, 0, 1, -1, 2, 0.5, 1e300, 2**63, -(2**70), "", "a", "1", "猫", "\0"]
LEAVES += ["{", "auto", "\ud800", "a" * 3000, "assistant", "tool", "<|end|>", "data:;base64,AA"]
KEYS = ["role", "content", "type", "text", "tool_calls", "function", "name", "json", "regex", "1"]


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
    """Each field's name, with the constants that its schema mentions."""
    [body] = described["paths"][path]["post"]["requestBody"]["content"].values()
    name = body["schema"].get("$ref", "ChatCompletionRequest").split("/")[-1]
    return {
        field: [it for owner, key in places(schema) if key == "enum" for it in owner[key]]
        for field, schema in described["components"]["schemas"][name]["properties"].items()
    }


def damaged(rng, good, fields):
    body = copy.deepcopy(good) | {"stream": rng.random() < 0.3}
    for _ in range(rng.choice((1, 1, 2, 3))):
        (owner, key), (source, other) = rng.choices(list(places(body)), k=2)
        field, how = rng.choice(list(fields)), rng.random()
        if how < 0.4:
            body[field] = rng.choice([anything(rng), rng.choice(LEAVES), *fields[field][:1]])
        elif how < 0.55 and len(body) > 1:
            del owner[key]
        else:
            owner[key] = anything(rng) if how < 0.85 else copy.deepcopy(source[other])
    limits = fields.keys() & {"max_tokens", "max_output_tokens", "max_completion_tokens"}
    return body | {name: body.get(name) or 16 for name in limits}  # or it could take a while


def fuzz(server, path, good, requests):
    """A body that has a `file` is sent as a form."""

    def send(body):
        return server.call(path, *(as_form(body) if "file" in good else [body]))

    rng, fields = random.Random(path), described_fields(server.json("/openapi.json"), path)
    assert send(good | {"max_tokens": 4})[0] == 200
    for _ in range(requests * ROUNDS):
        body = damaged(rng, good, fields)

        status, _, answer = send(body)

        assert status in (200, 400, 404), (body, answer)
        assert b"InternalServerError" not in answer and b"api_error" not in answer, body


def fuzz_pooling(server, requests=40):
    for path in sorted(POOLING.keys() & server.json("/openapi.json")["paths"].keys()):
        fuzz(server, path, POOLING[path], requests)


def fuzz_speech(server, requests=12):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(random.Random(0).randbytes(1600))
    good = {"file": file.getvalue(), "language": "en", "max_completion_tokens": 2, "prompt": "a"}
    fuzz(server, "/v1/audio/transcriptions", good | {"response_format": "json"}, requests)


def as_form(body):
    form = b""
    for name, value in body.items():
        for each in value if isinstance(value, list) else [value]:
            text = each if isinstance(each, str | bytes) else json.dumps(each, default=str)
            data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
            head = f'Content-Disposition: form-data; name="{name}{"[]" * (each is not value)}"'
            form += b"--cut\r\n%b\r\n\r\n%b\r\n" % (head.encode(), data)
    return form + b"--cut--\r\n", {"Content-Type": "multipart/form-data; boundary=cut"}
