"""Structured output from a real model, checked by jsonschema and re."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from brim import LLM, SamplingParams, StructuredOutputsParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 1, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
}
ASKED = [{"role": "user", "content": "Invent a person, in JSON."}]


def answers(running, **fields):
    body = {"messages": ASKED, "max_tokens": 150, "seed": 1} | fields
    choices = running.json("/v1/chat/completions", body)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


def test_each_sample_fits_the_schema_and_has_no_other_keys(smol):
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}

    people = list(map(json.loads, answers(smol, response_format=form, n=4, temperature=1.2)))

    for person in people:
        jsonschema.validate(person, PERSON | {"additionalProperties": False})
    assert len(set(map(str, people))) > 1


def test_the_client_parses_into_its_own_class(client):
    class Capital(pydantic.BaseModel):
        city: str

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with client.chat.completions.stream(
        model="smol", messages=messages, response_format=Capital, temperature=0
    ) as events:
        assert "Paris" in events.get_final_completion().choices[0].message.parsed.city


@pytest.mark.parametrize(
    "kind, value, pattern",
    [
        ("regex", r"[A-Z]\w{2,5}/\d\d", r"[A-Z]\w{2,5}/\d\d"),
        ("choice", ['a "b"', "猫 😊"], 'a "b"|猫 😊'),
        ("grammar", 'root ::= "(" root ")" | [xy]', r"(\(*)[xy]\)*"),
        ("grammar", 'start: "n=" DIGIT~2\nDIGIT: /[0-9]/', r"n=\d\d"),
        ("grammar", '?start: word\n?word: "a ::= b"', "a ::= b"),
        ("choice", ["<|im_end|>\x7f"], re.escape("<|im_end|>\x7f")),
        ("json", '{"type": "array", "items": {"const": 1}, "maxItems": 1}', r"\[\s*1?\s*\]"),
    ],
)
def test_each_kind_holds_under_its_new_and_its_old_name(smol, kind, value, pattern):
    [new] = answers(smol, structured_outputs={kind: value})

    assert re.fullmatch(pattern, new)
    assert answers(smol, **{f"guided_{kind}": value}) == [new]


def test_whitespace_is_bounded_or_fixed(smol):
    [space] = smol.json("/tokenize", {"prompt": " " * 8})["tokens"]
    eager = {"logit_bias": {space: 100}, "temperature": 0}
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}

    [loose] = answers(smol, structured_outputs={"json": schema}, **eager)
    [fixed] = answers(smol, structured_outputs={"json": schema, "disable_any_whitespace": True})

    assert (json.loads(loose), fixed) == ({"a": 1}, '{"a": 1}')


def test_a_structural_tag_constrains_only_what_follows_its_trigger(parrot):
    def said(city):
        schema = {"type": "object", "properties": {"name": {"const": city}}, "required": ["name"]}
        schema["additionalProperties"] = True
        call = {"begin": "<tool_call>\n", "schema": schema, "end": "\n</tool_call>"}
        form = {"type": "structural_tag", "structures": [call], "triggers": ["<tool_call>"]}
        body = {"prompt": "<calls>", "response_format": form, "max_tokens": 99, "temperature": 0}
        return parrot.json("/v1/completions", body)["choices"][0]["text"]

    assert said("weather").count('{"name": "weather"') == 2
    assert "I'll look." in said("other")
    assert "weather" not in said("other")


def test_an_output_that_outgrows_its_first_matcher_goes_on(parrot):
    body = {"prompt": "a", "guided_regex": "[a-z]{3000}", "max_tokens": 4000}

    text = parrot.json("/v1/completions", body)["choices"][0]["text"]

    assert re.fullmatch("[a-z]{3000}", text)


def test_more_sequences_than_there_is_memory_for_take_turns(parrot):
    body = {"prompt": "a", "guided_regex": "[0-9]{70}", "n": 60, "max_tokens": 71}

    texts = [choice["text"] for choice in parrot.json("/v1/completions", body)["choices"]]

    assert len(texts) == 60
    assert all(re.fullmatch("[0-9]{70}", text) for text in texts)


def test_a_grammar_that_grows_without_end_fails_alone(parrot):
    body = {"prompt": "a", "guided_grammar": 'start: a "!"\na: a a | /x/', "max_tokens": 9000}
    [end] = parrot.json("/tokenize", {"prompt": "!"})["tokens"]
    with ThreadPoolExecutor(1) as pool:
        growing = pool.submit(
            parrot.json, "/v1/completions", body | {"logit_bias": {end: -100}}, status=400
        )

        assert answers(parrot, guided_regex="Paris.*") == ["Paris, naturally: 猫."]
        assert "outgrown" in growing.result()["error"]["message"]


def test_llm_takes_vllms_parameters_and_preemption_changes_nothing(tiny_model):
    wanted = StructuredOutputsParams(regex=r"(\d{3}-){25}")
    params = SamplingParams(seed=1, max_tokens=110, structured_outputs=wanted, ignore_eos=True)
    prompts = [f"Call {name}" for name in "abcdef"]

    with LLM(tiny_model, max_model_len=128, block_size=32, num_gpu_blocks_override=6) as llm:
        crowded = llm.generate(prompts, params, use_tqdm=False)
        alone = [llm.generate(prompt, params, use_tqdm=False)[0] for prompt in prompts]

    assert all(re.fullmatch(wanted.regex, result.outputs[0].text) for result in crowded)
    assert [it.outputs[0].text for it in crowded] == [it.outputs[0].text for it in alone]
