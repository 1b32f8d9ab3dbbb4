"""Replies as each family writes them, cut everywhere."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.frontend.calls import spell
from brim.outputs.formats import REASONING_FORMATS, TOOL_FORMATS, reasoning_format, tool_format
from brim.outputs.markup import MOST_HELD_CHARS, MarkupSyntax
from tests.api.fuzz import ROUNDS
from tests.outputs.reading import read, read_every_way

THINK = REASONING_FORMATS[0]
FUNCTIONS = {"f": frozenset({"a", "n"}), "g": frozenset()}
F, G = ("f", {"a": {"b": 1}}), ("g", {"s": 'x "}" \\ 猫'})
F_JSON, G_JSON = json.dumps(F[1]), json.dumps(G[1])
seeded = settings(max_examples=150 * ROUNDS)


def syntax_of(name, thinking=False, parallel=True):
    return MarkupSyntax(THINK, thinking, tool_format("", name), FUNCTIONS, parallel)


REPLIES = [
    ("hermes", f'<tool_call>\n{{"name": "f", "arguments": {F_JSON}}}\n</tool_call>', "", [F]),
    (
        "hermes",
        f'Sure.\n<tool_call>{{"name":"f","arguments":{F_JSON}}}</tool_call>\n'
        f'<tool_call>\n{{"arguments": {G_JSON}, "name": "g"}}\n</tool_call>\n',
        "Sure.",
        [F, G],
    ),
    ("hermes", '<tool_call>{"name": "g"}', "", [("g", {})]),
    ("hermes", f'<tool_call>{{"name": "f", "arguments": {json.dumps(F_JSON)}}}', "", [F]),
    ("hermes", " Write <tool_call> or <tool_call>{1} <tool ", None, []),
    (
        "qwen3_coder",
        "Ok\n\n<tool_call>\n<function=f>\n<parameter=a>\n{'b': True}\n</parameter>\n"
        '<parameter=n>\n12\n</parameter>\n<parameter=s>\n 12\n<b>"\n\n</parameter>\n</function>\n'
        "</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
        "Ok",
        [("f", {"a": {"b": True}, "n": 12, "s": ' 12\n<b>"\n'}), ("g", {})],
    ),
    ("qwen3_coder", "<function=f><parameter=n>NaN</function>", "", [("f", {"n": "NaN"})]),
    ("llama3_json", f'{{"name": "f", "parameters": {F_JSON}}}', "", [F]),
    (
        "llama3_json",
        f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {F_JSON}}}; '
        f'{{"name": "g", "parameters": {G_JSON}}}',
        "",
        [F, G],
    ),
    ("llama3_json", '{"name": "Ada", "parameters": {}} is JSON', None, []),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {F_JSON}, "id": "a1b2c3d4e"}}, '
        f'{{"name": "g", "arguments": {G_JSON}}}]',
        "",
        [F, G],
    ),
    (
        "mistral",
        f"Hm.[TOOL_CALLS]f[ARGS]{F_JSON}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{G_JSON}",
        "Hm.",
        [F, G],
    ),
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{F_JSON}\n"
        f"```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{G_JSON}\n"
        "```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "",
        [F, G],
    ),
    (
        "deepseek_v31",
        f"So:<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{F_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        "So:",
        [F],
    ),
    (
        "glm45",
        '<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>{"b": 1}</arg_value>\n</tool_call>\n'
        "<tool_call>g<arg_key>s</arg_key><arg_value>\n1</arg_value></tool_call><tool_call>g</tool_call>",
        "",
        [F, ("g", {"s": "\n1"}), ("g", {})],
    ),
    (
        "gemma4",
        '<|tool_call>call:f{a:{b:1}}<tool_call|><|tool_call>call:g{s:<|"|>x "}" \\ 猫<|"|>}'
        "<tool_call|>"
        '<|tool_call>:g{1:[true,-0.5, <|"|><|"|>,[]]}<tool_call|><|tool_response>',
        "",
        [F, G, ("g", {"1": [True, -0.5, "", []]})],
    ),
    ("granite", f'<|tool_call|>[{{"name": "f", "arguments": {F_JSON}}}]', "", [F]),
]


@pytest.mark.parametrize("name, reply, text, calls", REPLIES, ids=[row[0] for row in REPLIES])
def test_a_reply_cut_anywhere_gives_the_same_calls(name, reply, text, calls):
    text = reply if text is None else text

    assert read_every_way(syntax_of(name), reply) == ("", text, calls)
    thought = read_every_way(syntax_of(name), f"<think>\nA < b.\n</think>\n\n{reply}")
    assert thought == ("A < b.", text.lstrip(), calls)


@pytest.mark.parametrize(
    "thinking, reply, reasoning, text",
    [
        (True, "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (True, "<think>Hm. </thi", "Hm. </thi", ""),
        (False, "\n<think>\n\n</think>\n\nYes.", "", "Yes."),
        (False, "Say <think> and </think>.", "", "Say <think> and </think>."),
        (False, "<thi", "", "<thi"),
    ],
)
def test_reasoning_is_only_what_opens_a_reply(thinking, reply, reasoning, text):
    assert read_every_way(syntax_of("hermes", thinking), reply) == (reasoning, text, [])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47", "gemma4"])
def test_a_call_ends_reasoning_that_was_left_open(name):
    syntax = syntax_of(name, thinking=True)

    assert read_every_way(syntax, f"Hm.{spell(syntax.tools, *F)}") == ("Hm.", "", [F])


def test_arguments_stream_before_the_call_ends():
    for name, start in [
        ("hermes", '<tool_call>{"name": "g", "arguments": {"s": "abc'),
        ("qwen3_coder", "<tool_call><function=g><parameter=s>\nabc"),
    ]:
        pieces = syntax_of(name).parser().feed(start, last=False)

        assert pieces == [("call", "g"), ("arguments", '{"s": "abc')]
        assert read(syntax_of(name), start)[2] == [["g", '{"s": "abc']]  # and it is not made whole


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.names[0])
def test_a_reply_that_ends_early_has_called_only_if_its_arguments_are_all_there(form):
    arguments = {"a": [1], "s": "x"}
    reply = form.opening + spell(form, "f", arguments) + form.closing
    syntax = MarkupSyntax(None, False, form, FUNCTIONS)

    for end in range(len(reply) + 1):
        parser = syntax.parser()
        pieces = parser.feed(reply[:end], last=True)

        assert not parser.called or json.loads(pieces[1].text) == arguments, reply[:end]
    assert parser.called


def test_without_parallel_calls_only_the_first_is_kept():
    assert read_every_way(syntax_of("hermes", parallel=False), REPLIES[1][1])[2] == [F]


def test_a_value_too_long_to_hold_is_passed_on_as_it_comes():
    value = json.dumps(list(range(MOST_HELD_CHARS)))
    reply = f"<function=f><parameter=a>\n{value}\n</parameter></function>"

    held = len(reply) - 100 - len(syntax_of("qwen3_coder").parser().feed(reply[:-100], False)[1][1])

    assert held < 50
    assert json.loads(read(syntax_of("qwen3_coder"), reply)[2][0][1]) == {"a": json.loads(value)}


leaves = st.none() | st.booleans() | st.integers() | st.text(max_size=8)
values = st.recursive(
    leaves, lambda it: st.lists(it) | st.dictionaries(st.text(max_size=3), it), max_leaves=4
)


@seeded
@given(
    st.sampled_from(TOOL_FORMATS), st.lists(st.tuples(values, st.text()), min_size=1, max_size=2)
)
def test_what_a_format_spells_is_read_back(form, given):
    calls = [("f", {"a": [value], "s": text}) for value, text in given]
    reply = form.opening + form.separator.join(spell(form, *call) for call in calls) + form.closing

    _, text, found = read(MarkupSyntax(None, False, form, FUNCTIONS), *reply, "")

    assert (text, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


@seeded
@given(st.sampled_from(TOOL_FORMATS), st.booleans(), st.data())
def test_any_jumble_of_markers_adds_up_the_same_however_it_is_cut(form, thinking, data):
    call = form.opening + spell(form, "f", {"a": [1], "s": "x"})
    words = [
        *form.triggers,
        *form.filler,
        form.quote,
        "<think>",
        "</think>",
        *' \n{}"\\<[,a',
        " " * 200,
    ]
    fragments = st.sampled_from(words) | st.slices(len(call)).map(
        lambda at: call[at.start : at.stop]
    )
    reply = "".join(data.draw(st.lists(fragments | st.just(call), max_size=12)))
    syntax = MarkupSyntax(THINK, thinking, form, FUNCTIONS)

    assert read(syntax, *reply, "") == read(syntax, reply)


@pytest.mark.parametrize(
    "template, name",
    [
        ("'<tool_call>\\n<function=' + name + '<parameter=' + key", "qwen3_coder"),
        ('\'<tool_call>\\n{"name": "\'', "hermes"),
        ('"parameters": dictionary of argument name and its value', "llama3_json"),
        ("'[TOOL_CALLS]'", "mistral"),
        ("'<｜tool▁calls▁begin｜>' + '```json'", "deepseek_v3"),
        ("'<｜tool▁calls▁begin｜>'", "deepseek_v31"),
        ("<tool_call>{name}\n<arg_key>{key}</arg_key>\n<arg_value>", "glm45"),
        ("<tool_call>{name}<arg_key>{key}</arg_key><arg_value>", "glm47"),
        ("'<|tool_call>call:'", "gemma4"),
        ("{{ messages }}", "hermes"),
    ],
)
def test_the_template_decides_the_format_unless_a_flag_does(template, name):
    assert tool_format(template, None).names[0] == name
    assert tool_format(template, "granite").names[0] == "granite"
    assert reasoning_format(template, None) is None
    assert reasoning_format(f"{template}</think>", None) is reasoning_format("", "deepseek_r1")
    assert reasoning_format(f"{template}</think>", "none") is None
