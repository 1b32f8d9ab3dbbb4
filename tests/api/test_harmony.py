"""gpt-oss's format: prompts against the library's own, replies cut everywhere, and a server."""

import json
import os
import random
from datetime import date
from importlib.metadata import distribution
from types import SimpleNamespace

import anthropic
import openai
import openai_harmony as harmony
import pytest
from openai_harmony import Author, Message, Role
from tokenizers import Tokenizer as Backend

from brim.api.chat import ChatReply
from brim.config.harmony import uses_harmony
from brim.config.options import Options
from brim.errors import RequestError, SetupError
from brim.inputs.chat import ChatTemplate, Conversation
from brim.inputs.harmony import Harmony
from brim.inputs.tokenizer import Tokenizer
from brim.outputs.harmony import HarmonySyntax
from tests.api.conftest import STRICT
from tests.api.fuzz import GOOD, ROUNDS, fuzz
from tests.api.harmony_parrot import write_harmony_parrot
from tests.outputs.reading import read, read_every_way
from tests.servers import server

CITY = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
HI = [{"role": "user", "content": "Hi"}]
ROME = '{"city":"Rome"}'
TURN = "<|end|><|start|>assistant"

both = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    return folder, write_harmony_parrot(folder)


@pytest.fixture(scope="module")
def form(checkpoint):
    return Harmony(Tokenizer(Backend.from_file(str(checkpoint[0] / "tokenizer.json")), {}), {})


@pytest.fixture(scope="module")
def served(checkpoint):
    flags = "--tool-call-parser openai --served-model-name oss --memory-budget 1GiB"
    with server(checkpoint[0], *flags.split()) as running:
        yield running
        assert "Traceback" not in running.log


def shown(form, messages, **how):
    return form.encoding.decode(form.render(Conversation(messages, **how)).ids.tolist())


def test_a_conversation_has_the_tokens_that_the_library_gives_it_whole(form):
    rng = random.Random(0)
    words = ["it's", "Über", "42", " ", "  ", "\n", "/", ".", '"', "猫", "。", "कि", "_", "<|end|>"]
    long = "".join(rng.choices(words, k=20_000))
    calls = [
        {"id": it, "function": {"name": name, "arguments": ROME}}
        for it, name in (("1", "weather"), ("2", "time"))
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": long},
        {"role": "assistant", "reasoning": "Forgotten.", "content": "Yes."},
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
        {"role": "assistant", "reasoning": "Kept.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort.HIGH)
    tools = [harmony.ToolDescription(**WEATHER)]
    developer, said = harmony.DeveloperContent.new, Message.from_role_and_content
    expected = [
        said(Role.SYSTEM, system.with_conversation_start_date(date.today().isoformat())),
        said(Role.DEVELOPER, developer().with_instructions("Be brief.").with_function_tools(tools)),
        said(Role.USER, long),
        said(Role.ASSISTANT, "Yes.").with_channel("final"),
        said(Role.DEVELOPER, developer().with_instructions("Be kind.")),
        said(Role.ASSISTANT, "Kept.").with_channel("analysis"),
        said(Role.ASSISTANT, "Wait.").with_channel("commentary"),
        *(
            said(Role.ASSISTANT, ROME)
            .with_channel("commentary")
            .with_recipient(f"functions.{name}")
            .with_content_type("json")
            for name in ("weather", "time")
        ),
        Message.from_author_and_content(Author.new(Role.TOOL, "functions.weather"), "Rain")
        .with_channel("commentary")
        .with_recipient("assistant"),
    ]

    ids = form.render(
        Conversation(messages, tools=TOOLS, variables={"reasoning_effort": "max"})
    ).ids

    whole = harmony.Conversation(messages=expected)
    assert ids.tolist() == form.encoding.render_conversation_for_completion(whole, Role.ASSISTANT)


def test_a_plain_conversation_reads_as_the_published_template_has_it(form):
    source = distribution("trl").locate_file("trl/chat_templates/gptoss.jinja").read_text()
    messages = [*HI, {"role": "assistant", "reasoning": "Hm.", "content": "Hello."}, *HI]

    assert shown(form, messages) == ChatTemplate(source, {}).render(Conversation(messages)).text


def test_a_message_is_continued_inside_its_channel_after_its_reasoning(form):
    begun = [*HI, {"role": "assistant", "reasoning": "Hm.", "content": "It is"}]

    text = shown(form, begun, add_generation_prompt=False, continue_final_message=True)

    assert text.endswith(f"analysis<|message|>Hm.{TURN}<|channel|>final<|message|>It is")


def test_a_conversation_goes_on_from_a_call_whose_name_no_tool_could_have(form):
    reply = f"<|channel|>commentary to=functions.weather[0]<|message|>{ROME}"
    [(name, _)] = read(HarmonySyntax(form.encoding, True, False, {"weather"}, True), reply)[2]
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name}}]}

    text = shown(form, [*HI, called, {"role": "tool", "content": "No such tool"}])

    assert "<|start|>functions.weather[0] to=assistant" in text


def test_an_endless_word_is_cut_in_a_message_and_refused_where_it_cannot_be(form):
    word = "a" * 200_000  # the library alone would take a quarter of a minute

    assert word in shown(form, [{"role": "user", "content": word}])
    for default in (word, " \n" * 100_000, [[]] * 100_000):
        schema = {"type": "object", "properties": {"a": {"default": default}}}
        with pytest.raises(RequestError, match="no word of over 2,048"):
            shown(form, HI, tools=[{"function": {"name": "f", "parameters": schema}}])


@pytest.mark.parametrize(
    "messages, how, cause",
    [
        ([{"role": "tool", "content": "Rain"}], {}, "after the call"),
        ([{"role": "critic", "content": "No."}], {}, "no role 'critic'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        (HI, {"variables": {"reasoning_effort": "heroic"}}, "effort must be"),
        (HI, {"documents": [{"text": "a"}]}, "documents"),
    ],
)
def test_what_the_format_cannot_say_is_refused(form, messages, how, cause):
    with pytest.raises(RequestError, match=cause):
        shown(form, messages, **how)


def test_another_vocabulary_is_refused_and_nothing_is_fetched_or_left(parrot_model):
    other = Tokenizer(Backend.from_file(str(parrot_model / "tokenizer.json")), {})

    with pytest.raises(SetupError, match="hash mismatch"):
        Harmony(other, {})
    assert "TIKTOKEN_ENCODINGS_BASE" not in os.environ


def test_gpt_oss_uses_the_library_unless_a_flag_names_another_format():
    config = {"model_type": "gpt_oss", "vocab_size": 201_088}

    assert uses_harmony(Options(), config)
    assert uses_harmony(Options(reasoning_parser="none"), config)
    assert not uses_harmony(Options(tool_call_parser="hermes"), config)
    assert not uses_harmony(Options(), config | {"vocab_size": 512})


CALLED = [("weather", {"city": "Rome"})]
REPLIES = [
    ("<|channel|>final<|message|> Yes.\n", " Yes.\n", []),
    ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", "{}", []),
    ("<|channel|>final<|message|>Write <|end|> there.", "Write <|end|> there.", []),
    (f" to=functions.weather<|channel|>commentary json<|message|>{ROME}<|call|>", "", CALLED),
    (f"<|channel|>analysis to=weather<|constrain|>json<|message|> {ROME}", "", CALLED),
    (
        f"<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>{ROME}",
        "",
        CALLED,
    ),
    (
        f"<|channel|>commentary<|message|>Wait.{TURN}"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ROME}",
        "Wait.",
        CALLED,
    ),
    (f"<|channel|>commentary<|message|>Wait.{TURN}<|channel|>final<|message|>So", "Wait.\nSo", []),
    ("<|channel|>analysis to=python code<|message|>print(1)", "", []),
    ("<|channel|>fin", "", []),
]


@pytest.mark.parametrize("reply, text, calls", REPLIES)
def test_channels_come_apart_wherever_a_reply_is_cut(form, reply, text, calls):
    syntax = HarmonySyntax(form.encoding, True, False, frozenset({"weather"}), True)

    assert read_every_way(syntax, reply) == ("", text, calls)
    thought = f"<|channel|>analysis<|message|>Hm.{TURN}"
    assert read_every_way(syntax, thought + reply) == ("Hm.", text, calls)


def test_any_jumble_of_markers_adds_up_the_same_however_it_is_cut(form):
    words = "<|channel|> <|message|> <|end|> <|start|> <|call|> <|constrain|> final analysis"
    words = [*words.split(), TURN, " to=", "functions.", "weather", ROME, *' \n{}"\\<猫', "a" * 200]
    rng = random.Random(0)
    for _ in range(300 * ROUNDS):
        reply = "".join(rng.choices(words, k=rng.randrange(24)))
        switches = [rng.random() < 0.5 for _ in range(3)]
        syntax = HarmonySyntax(form.encoding, *switches[:2], frozenset({"weather"}), switches[2])

        assert read(syntax, *reply, "") == read(syntax, reply), reply


def chat(served, stream, calls, **fields):
    """Each protocol gives the reasoning, the text, and the calls' names and arguments."""
    with openai.OpenAI(base_url=f"{served.url}/v1", **STRICT) as client:
        asked = {"model": "oss", "messages": HI, "tools": TOOLS, "reasoning_effort": "low"}
        if stream:
            with client.chat.completions.with_streaming_response.create(
                stream=True, extra_body=fields, **asked
            ) as raw:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                for chunk in raw.parse():
                    state.handle_chunk(chunk)
            [choice] = state.current_completion_snapshot.choices
        else:
            [choice] = client.chat.completions.create(extra_body=fields, **asked).choices
    said = choice.message
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    found = [(it.function.name, json.loads(it.function.arguments)) for it in said.tool_calls or ()]
    return said.reasoning, said.content or "", found


def responses(served, stream, calls, **fields):
    with openai.OpenAI(base_url=f"{served.url}/v1", **STRICT) as client:
        tools = [{"type": "function", "strict": False} | WEATHER]
        answer = client.responses.create(
            model="oss", input="Hi", tools=tools, stream=stream, extra_body=fields
        )
        answer = list(answer)[-1].response if stream else answer
    thought, *rest = answer.output
    assert answer.status == "completed"
    found = [(it.name, json.loads(it.arguments)) for it in rest if it.type == "function_call"]
    return thought.content[0].text, answer.output_text, found


def messages(served, stream, calls, **fields):
    with anthropic.Anthropic(base_url=served.url, timeout=60, **STRICT) as client:
        tools = [{"name": "weather", "input_schema": CITY}]
        asked = {"model": "oss", "max_tokens": 99, "messages": HI, "tools": tools}
        if stream:
            with client.messages.stream(extra_body=fields, **asked) as events:
                answer = events.get_final_message()
        else:
            answer = client.messages.create(extra_body=fields, **asked)
    thought, last = answer.content
    assert answer.stop_reason == ("tool_use" if calls else "end_turn")
    return thought.thinking, *(("", [(last.name, last.input)]) if calls else (last.text, []))


STEADY = {"temperature": 0, "presence_penalty": 2}


@both
@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_each_protocol_gets_reasoning_and_then_an_answer_or_a_call(
    served, checkpoint, protocol, stream
):
    bias = {"logit_bias": {checkpoint[1][it]: 0.5 for it in (b"comment", b'{"')}}
    shaped = {"structured_outputs": {"choice": ["Paris?"]}}

    assert protocol(served, stream, False, **STEADY) == ("Think hard", "Paris!", [])
    assert protocol(served, stream, False, **STEADY, **shaped) == ("Think hard", "Paris?", [])
    assert protocol(served, stream, True, **STEADY, **bias) == ("Think hard", "", CALLED)


def test_a_required_call_and_a_schema_come_after_the_reasoning(served):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}

    called = chat(served, False, True, tool_choice="required", **STEADY)
    thought, text, _ = chat(served, False, False, response_format=schema, **STEADY)

    assert called == ("Think hard", "", CALLED)
    assert (thought, json.loads(text)) == ("Think hard", {"city": "Rome"})


def test_a_budget_ends_the_reasoning_and_the_answer_follows(served):
    short, long = ({"type": "enabled", "budget_tokens": it} for it in (1, 6))

    assert chat(served, False, False, thinking_token_budget=1, **STEADY) == ("Think", "Paris!", [])
    assert messages(served, True, False, thinking=short, **STEADY) == ("Think", "Paris!", [])
    assert messages(served, True, False, thinking=long, **STEADY) == ("Think hard", "Paris!", [])


def test_under_a_grammar_a_budget_waits_for_the_end_of_a_character(served, checkpoint):
    fields = {"logit_bias": {checkpoint[1][b"\xe7"]: 100}, "guided_choice": ["Paris?"]}

    thought, text, _ = chat(
        served, False, False, tool_choice="none", thinking_token_budget=1, **fields, **STEADY
    )

    assert (len(thought), thought.encode()[0], text) == (1, 0xE7, "Paris?")


def test_the_last_update_in_a_conversation_sets_the_effort(served):
    def body(*efforts):
        updates = [{"type": "configuration_update", "reasoning": {"effort": it}} for it in efforts]
        return {"input": [*updates, *HI], "reasoning": {"effort": "heroic"}}

    served.json("/v1/responses/input_tokens", body("heroic", "low"))
    served.json("/v1/responses/input_tokens", body("low", "heroic"), status=400)


def test_a_chunk_holds_all_the_reasoning_that_came_at_once(form):
    reply = f"<|channel|>analysis<|message|>A{TURN}<|channel|>commentary<|message|>B{TURN}"
    reply += "<|channel|>analysis<|message|>C"
    parser = HarmonySyntax(form.encoding, True, False, frozenset(), True).parser()

    delta = ChatReply._parsed(SimpleNamespace(_include_reasoning=True), None, parser, reply, True)

    assert delta == {"reasoning": "AC", "content": "B"}


def test_tokenize_gives_the_prompt_and_the_plan_holds_the_library(served, form):
    ids = served.json("/tokenize", {"messages": HI, "tools": TOOLS})["tokens"]

    assert ids == form.render(Conversation(HI, tools=TOOLS)).ids.tolist()
    assert "harmony" in json.dumps(served.json("/memory"))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_no_request_gives_a_500(served, path):
    fuzz(served, path, GOOD[path], 60)
