"""/v1/messages and /v1/responses, through the official clients with their checks turned on."""

import base64
import io
import json

import anthropic
import openai
import pydantic
import pytest
from PIL import Image

from tests.api.parrot import SCRIPTS
from tests.servers import eventually, server
from tests.tiny_vision import tiny_vision_checkpoint

PLAIN = SCRIPTS["<plain>"]
CITIES = [{"city": city, "a": {"b": 1}} for city in ("Oslo", "Łódź")]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
RULES = "You are a coding agent. Read before you write, and run the tests. " * 60
STUCK = {"allowed_token_ids": [69], "bad_words": ["a"]}  # 69 is "a"

both = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def user(text):
    return {"role": "user", "content": text}


def message(claude, stream, messages, **fields):
    fields = {"model": "parrot", "max_tokens": 32000, "messages": messages} | fields
    if not stream:
        return claude.messages.create(**fields)
    with claude.messages.stream(**fields) as events:
        return events.get_final_message()


def response(client, stream, **fields):
    """A stream's items must be the same in its deltas, in its "done" events and at its end."""
    if not stream:
        return client.responses.create(model="parrot", **fields)
    events = list(client.responses.create(model="parrot", stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    final = events[-1].response
    assert [it.item for it in events if it.type == "response.output_item.done"] == final.output
    for item in final.output:
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item.type, "text")
        text = getattr(item.content[0] if key == "text" else item, key)
        assert "".join(getattr(event, "delta", "") for event in own) == text
        for event in filter(lambda it: it.type.endswith(".done"), own):
            assert getattr(getattr(event, "part", event), key) == text
    return final


@both
def test_a_message_has_thinking_text_and_tool_use(claude, stream):
    answer = message(claude, stream, [user("<calls>")], tools=[TOOL])

    thinking, text, *calls = answer.content
    assert (thinking.thinking, text.text) == ("Two cities.", "I'll look.")
    assert [(call.name, call.input) for call in calls] == [("weather", city) for city in CITIES]
    assert calls[0].id != calls[1].id
    assert answer.stop_reason == "tool_use"


@both
def test_a_message_says_why_it_stopped(claude, stream):
    ended = message(claude, stream, [user("Hi")])
    stopped = message(claude, stream, [user("Hi")], stop_sequences=["ally"])
    cut = message(claude, stream, [user("<calls>")], tools=[TOOL], max_tokens=31)

    assert (ended.stop_reason, ended.content[0].text) == ("end_turn", PLAIN)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "ally")
    assert stopped.content[0].text == "Paris, natur"
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 31)
    assert cut.content[-1].type == "tool_use"


def test_count_tokens_agrees_with_usage(claude):
    fields = {"messages": [user("Hi")], "system": "Be brief.", "tools": [TOOL]}

    counted = claude.messages.count_tokens(model="parrot", **fields).input_tokens

    usage = message(claude, False, **fields).usage
    assert counted == usage.input_tokens + usage.cache_read_input_tokens > 50


def test_a_real_model_continues_a_message_fills_a_schema_and_uses_a_named_tool(smol):
    claude = anthropic.Anthropic(base_url=smol.url, api_key="none", timeout=60)
    how = {"model": "smol", "max_tokens": 40, "extra_body": {"temperature": 0}}
    asked = [user("What is the capital of France?")]

    class City(pydantic.BaseModel):
        city: str

    begun = message(claude, False, [*asked, {"role": "assistant", "content": "It is"}], **how)
    parsed = claude.messages.parse(messages=asked, output_format=City, **how)
    named = message(
        claude, True, asked, tools=[TOOL], tool_choice={"type": "tool", "name": "weather"}, **how
    )

    assert "Paris" in begun.content[0].text
    assert not begun.content[0].text.startswith("It is")
    assert "Paris" in parsed.parsed_output.city
    assert [block.name for block in named.content] == ["weather"]


def test_a_message_may_only_fill_the_cache_or_run_out_of_context(claude):
    fields = {"messages": [user(RULES)], "extra_body": {"cache_salt": "warm"}}
    endless = {"ignore_eos": True}

    warming = message(claude, True, max_tokens=0, **fields)
    warmed = message(claude, False, **fields)
    full = message(claude, False, [user("a" * 16_300)], extra_body=endless)

    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert warmed.usage.cache_read_input_tokens > len(RULES) - 32
    assert full.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    "block, more",
    [
        ({"type": "tool_result", "tool_use_id": "1", "content": "No"}, {"is_error": True}),
        ({"type": "document", "source": {"type": "text", "data": "a"}}, {"title": "Minutes"}),
        ({"type": "document", "source": {"type": "content", "content": "a"}}, {"context": "Old"}),
    ],
)
def test_what_a_block_says_about_its_text_reaches_the_prompt(claude, block, more):
    bare, whole = (
        claude.messages.count_tokens(model="parrot", messages=[user([it])]).input_tokens
        for it in (block, block | more)
    )

    assert whole > bare


@pytest.mark.parametrize(
    "path, fields, cause",
    [
        ("messages", {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ("messages", {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ("responses", {"thinking_token_budget": 1024}, "one token"),
        ("responses", {"tools": [FUNCTION], "tool_choice": {"type": "shell"}}, "tool_choice"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "a"}]}, "compaction"),
        ("responses", {"context_management": [{"type": "compaction"}]}, "context_management"),
        ("responses", {"input": []}, "`input` must not be empty"),
        ("chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("chat/completions", {"moderation": {"model": "a"}}, "moderation"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
    ],
)
def test_what_only_the_protocols_makers_can_do_is_refused(parrot, path, fields, cause):
    body = {"messages": [user("Hi")], "input": "Hi"} | fields

    assert cause in parrot.json(f"/v1/{path}", body, status=400)["error"]["message"]


def test_what_agents_send_unasked_is_not_refused(claude, strict):
    thinking = {"type": "enabled", "budget_tokens": 1024}  # this model closes in several tokens
    cleared = {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}

    said = message(
        claude, True, [user("Hi")], tools=[SEARCH], thinking=thinking, extra_body=cleared
    )
    answer = response(strict, False, input="Hi", tools=[{"type": "web_search"}])

    assert said.content[0].text == answer.output_text == PLAIN


def test_both_clients_list_and_look_up_models(claude, strict):
    assert [it.display_name for it in claude.models.list()] == ["parrot"]
    assert claude.models.retrieve("parrot").max_input_tokens == 16384
    assert strict.models.retrieve("parrot") == strict.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="`org/other` does not exist"):
        strict.models.retrieve("org/other")


@both
def test_a_custom_tool_in_a_namespace_is_called_with_free_text(strict, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": ".*"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [patch]}]

    first = response(strict, stream, input="<patch>", tools=tools)
    [call] = first.output
    asked = {
        "previous_response_id": first.id,
        "input": [{"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}],
        "tools": tools,
    }
    second = response(strict, stream, **asked)

    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert call.input == '+ "a"\n'
    assert strict.responses.input_tokens.count(**asked).input_tokens == second.usage.input_tokens


def test_errors_come_in_anthropics_form(claude):
    with pytest.raises(anthropic.NotFoundError) as unknown:
        message(claude, False, [user("Hi")], model="other")
    with pytest.raises(anthropic.BadRequestError, match="document") as unread:
        message(claude, False, [user([{"type": "document", "source": {"type": "file"}}])])
    with pytest.raises(anthropic.APIStatusError, match="bad_words"):
        message(claude, True, [user("Hi")], extra_body=STUCK)

    assert unknown.value.body["error"]["type"] == "not_found_error"
    assert unread.value.body["type"] == "error"


def test_ten_turns_of_an_agent_over_messages_come_from_the_cache(claude):
    tools = [TOOL, SEARCH]
    history, cached, total = [user("<calls> Fix the bug.")], 0, 0
    for turn in range(10):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"},
            {"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}},
        ]
        answer = message(claude, turn % 2, history, system=system, tools=tools)
        calls = [block.id for block in answer.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": it, "content": "Rain"} for it in calls]
        history += [
            {"role": "assistant", "content": answer.content},
            user(results),
            {"role": "system", "content": f"<calls> {9 - turn} turns are left."},
        ]
        assert len(calls) == 2
        if turn:
            cached += answer.usage.cache_read_input_tokens
            total += answer.usage.cache_read_input_tokens + answer.usage.input_tokens

    assert cached / total >= 0.9


def test_ten_turns_of_an_agent_over_responses_come_from_the_cache(strict):
    tools = [FUNCTION, {"type": "web_search"}, {"type": "custom", "name": "apply_patch"}]
    history = [{"role": "developer", "content": "Mind the sandbox."}, user("<calls> Fix the bug.")]
    cached = total = 0
    for turn in range(10):
        answer = response(
            strict, turn % 2, input=history, instructions=RULES, tools=tools, store=False
        )
        calls = [item.call_id for item in answer.output if item.type == "function_call"]
        history += answer.output
        history += [
            {"type": "function_call_output", "call_id": it, "output": "Rain"} for it in calls
        ]
        history.append({"type": "web_search_call", "id": "ws_1", "status": "completed"})
        history.append({"role": "system", "content": [{"type": "input_text", "text": "<calls>"}]})
        assert len(calls) == 2
        if turn:
            cached += answer.usage.input_tokens_details.cached_tokens
            total += answer.usage.input_tokens

    assert cached / total >= 0.9


def test_the_three_protocols_make_one_prompt_of_one_conversation(claude, strict):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    how = {"extra_body": {"cache_salt": "three"}}
    said = {"role": "assistant", "content": "Wait.", "reasoning": "Hm."}
    chat = strict.chat.completions.create(
        model="parrot",
        messages=[
            user(RULES),
            said | {"tool_calls": [{"id": "1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ],
        **how,
    )
    items = [
        user(RULES),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "text", "text": "Rain"}],
    }

    second = response(strict, False, input=items, **how).usage
    third = message(
        claude, False, [user(RULES), said | {"content": blocks}, user([result])], **how
    ).usage

    assert chat.usage.prompt_tokens == second.input_tokens
    assert chat.usage.prompt_tokens == third.input_tokens + third.cache_read_input_tokens
    assert third.cache_read_input_tokens == second.input_tokens_details.cached_tokens
    assert third.input_tokens <= 32


@both
def test_a_response_has_reasoning_a_message_and_function_calls(strict, stream):
    answer = response(strict, stream, input="<calls>", tools=[FUNCTION], metadata={"a": "b"})

    reasoning, _, *calls = answer.output
    assert (reasoning.content[0].text, answer.output_text) == ("Two cities.", "I'll look.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert (answer.status, answer.metadata, answer.tools[0].name) == (
        "completed",
        {"a": "b"},
        "weather",
    )
    assert 0 < answer.usage.output_tokens_details.reasoning_tokens < 10
    assert strict.responses.retrieve(answer.id) == answer


@both
def test_a_call_that_a_stop_string_cuts_is_unfinished_in_both_protocols(claude, strict, stream):
    first = message(claude, stream, [user("<calls>")], tools=[TOOL], stop_sequences=["Oslo"])
    second = response(
        strict, stream, input="<calls>", tools=[FUNCTION], extra_body={"stop": "Oslo"}
    )

    assert (first.stop_reason, second.output[-1].status) == ("stop_sequence", "incomplete")
    assert response(strict, False, input="Again.", previous_response_id=second.id).output_text


@both
def test_a_response_that_is_cut_short_is_incomplete(strict, stream):
    answer = response(strict, stream, input="Hi", max_output_tokens=2)

    assert (answer.status, answer.output[0].status) == ("incomplete", "incomplete")
    assert answer.incomplete_details.reason == "max_output_tokens"


def test_the_clients_helpers_stream_and_parse_a_real_models_response(client):
    class City(pydantic.BaseModel):
        city: str

    asked = {"model": "smol", "input": "What is the capital of France?", "temperature": 0}
    with client.responses.stream(text_format=City, max_output_tokens=40, **asked) as events:
        answer = events.get_final_response()

    assert "Paris" in answer.output_parsed.city
    assert answer.store is False
    with pytest.raises(openai.BadRequestError, match="--enable-responses-api-store"):
        client.responses.create(previous_response_id=answer.id, **asked)


def test_a_previous_response_brings_its_conversation_but_not_its_instructions(strict):
    first = response(strict, False, input="<thought>", instructions="Forget me.")

    linked = response(strict, False, input="And?", previous_response_id=first.id)

    spelled = response(strict, False, input=[user("<thought>"), *first.output, user("And?")])
    assert linked.usage.input_tokens == spelled.usage.input_tokens
    strict.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        response(strict, False, input="And?", previous_response_id=first.id)


def test_the_store_forgets_the_oldest_and_what_it_is_told_not_to_keep(strict):
    names = [response(strict, False, input="Hi", store=False).id]
    padding = {"type": "web_search_call", "query": "x" * 300_000}
    names += [response(strict, False, input=[padding, user("Hi")]).id for _ in range(16)]

    assert strict.responses.retrieve(names[-1]).output_text == PLAIN
    for name in names[:2]:
        with pytest.raises(openai.NotFoundError):
            strict.responses.retrieve(name)


def test_a_response_in_the_background_is_polled_or_cancelled(parrot, strict):
    short = response(strict, False, input="Hi", background=True)
    eventually(lambda: strict.responses.retrieve(short.id).output_text == PLAIN)
    parrot.json("/pause?mode=keep", {})
    held = response(strict, False, input="Hi", background=True)

    assert (held.status, strict.responses.retrieve(held.id).status) == ("queued", "in_progress")
    assert strict.responses.cancel(held.id).status == "cancelled"
    parrot.json("/resume", {})
    eventually(lambda: parrot.json("/load") == {"server_load": 0})
    assert strict.responses.retrieve(held.id).status == "cancelled"
    assert strict.responses.cancel(short.id).status == "completed"
    with pytest.raises(openai.BadRequestError):
        strict.responses.cancel(response(strict, False, input="Hi").id)


def test_a_response_that_fails_in_mid_stream_raises(strict):
    with pytest.raises(openai.APIError, match="bad_words"):
        response(strict, True, input="Hi", extra_body=STUCK)


def test_a_picture_is_the_same_prompt_in_each_protocol(tmp_path):
    file = io.BytesIO()
    Image.radial_gradient("L").resize((84, 56)).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, source = f"data:image/png;base64,{data}", {"type": "base64", "media_type": "image/png"}
    asked = [user([{"type": "image", "source": source | {"data": data}}])]
    how = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}

    with server(tiny_vision_checkpoint(tmp_path, "qwen2_5_vl")) as running:
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        chat = running.json("/v1/chat/completions", {"messages": [user(parts)]} | how)
        parts = [{"type": "input_image", "image_url": url}]
        second = running.json("/v1/responses", {"input": [user(parts)]} | how)
        third = running.json("/v1/messages", {"messages": asked} | how)
        counted = running.json("/v1/messages/count_tokens", {"messages": asked})

    text, tokens = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    assert text == second["output"][0]["content"][0]["text"] == third["content"][0]["text"]
    assert {it["input_tokens"] for it in (second["usage"], third["usage"], counted)} == {tokens}
