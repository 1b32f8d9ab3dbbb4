"""Tool calls and reasoning in chat, through the official client."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2]}},
    "required": ["city"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
TIME = {"type": "function", "function": {"name": "time", "description": "The time now."}}
CITIES = [{"city": city, "a": {"b": 1}} for city in ("Oslo", "Łódź")]


def ask(client, text, stream, model="parrot", **fields):
    """The answer's only choice; a stream's is rebuilt by the client."""
    messages = [{"role": "user", "content": text}]
    answer = client.chat.completions.create(model=model, messages=messages, stream=stream, **fields)
    if not stream:
        return answer.choices[0]
    state = ChatCompletionStreamState()
    for chunk in answer:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


both = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both
def test_two_calls_of_one_function_come_apart_from_the_reasoning_and_the_text(strict, stream):
    choice = ask(strict, "<calls>", stream, tools=[WEATHER])

    assert (choice.message.reasoning, choice.message.content) == ("Two cities.", "I'll look.")
    assert calls_of(choice) == [("weather", city) for city in CITIES]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert choice.finish_reason == "tool_calls"


def test_arguments_are_streamed_under_each_calls_index(strict):
    messages = [{"role": "user", "content": "<calls>"}]
    chunks = strict.chat.completions.create(
        model="parrot", messages=messages, tools=[WEATHER], stream=True, logprobs=True
    )

    choices = [chunk.choices[0] for chunk in chunks]

    calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [(call.index, call.function.name) for call in calls if call.id] == [
        (0, "weather"),
        (1, "weather"),
    ]
    assert sum(call.index == 1 for call in calls) > 1
    spelled = [bytes(it.bytes) for each in choices if each.logprobs for it in each.logprobs.content]
    assert b"".join(spelled).decode().startswith("<think>\nTwo cities.\n</think>")


@both
def test_a_client_can_have_one_call_or_none_and_no_reasoning(strict, stream):
    quiet = {"tools": [WEATHER], "extra_body": {"include_reasoning": False}}

    one = ask(strict, "<calls>", stream, parallel_tool_calls=False, **quiet)
    none = ask(strict, "<calls>", stream, tool_choice="none", **quiet)

    assert calls_of(one) == [("weather", CITIES[0])]
    assert not getattr(one.message, "reasoning", None)
    assert (calls_of(none), none.finish_reason) == ([], "stop")
    assert none.message.content.count("<tool_call>") == 2


@both
def test_a_call_that_is_cut_short_ends_with_length(strict, stream):
    choice = ask(strict, "<calls>", stream, tools=[WEATHER], max_tokens=31)

    assert choice.finish_reason == "length"
    assert json.dumps(CITIES[0]).startswith(choice.message.tool_calls[0].function.arguments)


@both
def test_a_call_that_a_stop_string_cuts_is_not_offered_and_can_be_sent_back(strict, stream):
    choice = ask(strict, "<calls>", stream, tools=[WEATHER], stop="Oslo")

    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("stop", '{"city": "')
    function = {"name": "weather", "arguments": call.function.arguments}
    said = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    retry = {"role": "tool", "tool_call_id": "1", "content": "That was not JSON."}
    assert strict.chat.completions.create(model="parrot", messages=[said, retry]).choices


@both
def test_a_schema_holds_from_where_the_reasoning_ends(strict, stream):
    choice = ask(strict, "<thought>", stream, extra_body={"guided_regex": r"It is \d\."})

    assert (choice.message.reasoning, choice.message.content) == ("Short.", "It is 4.")


@both
def test_a_real_model_is_made_to_call_a_required_or_named_function(client, stream):
    how = {"model": "smol", "tools": [WEATHER, TIME], "temperature": 0, "max_tokens": 80}
    named = {"type": "function", "function": {"name": "weather"}}

    required = ask(
        client, "Hello!", stream, tool_choice="required", parallel_tool_calls=False, **how
    )
    chosen = ask(client, "Is it raining in Oslo?", stream, tool_choice=named, **how)

    assert (len(calls_of(required)), required.finish_reason) == (1, "tool_calls")
    [(name, arguments)] = calls_of(chosen)
    jsonschema.validate(arguments, SCHEMA)
    assert (name, chosen.finish_reason, chosen.message.content or "") == ("weather", "stop", "")


def test_a_model_whose_template_has_no_tools_is_told_of_them_and_of_its_calls(smol):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Noon"},
    ]

    ids = smol.json("/tokenize", {"messages": messages, "tools": [TIME]})["tokens"]

    prompt = smol.json("/detokenize", {"tokens": ids})["prompt"]
    assert "The time now." in prompt
    assert 'assistant\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>' in prompt
    assert "user\nThe function returned:\n\nNoon" in prompt
