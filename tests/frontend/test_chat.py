"""Chat templates, against transformers' `apply_chat_template`."""

import json

import pytest

from brim.errors import RequestError, SetupError
from brim.inputs.chat import ChatTemplate, Conversation, read_template, template_sources
from brim.inputs.tokenizer import Tokenizer
from brim.weights.files import ModelFiles

RICH = """{{ bos_token }}
{% if tools %}
  {% for tool in tools %}{{ tool | tojson }}{{ tool | tojson(indent=2) }}{% endfor %}
{% endif %}
{% for document in documents or [] %}[{{ document.title }}]{% endfor %}
{% set seen = namespace(count=0) %}
{% for message in messages %}
  {% if message.role == 'skip' %}{% continue %}{% endif %}
  {% set seen.count = seen.count + 1 %}
<{{ message.role }} {{ seen.count }}>{{ message.reasoning_content | default('') }}
  {% generation %}{{ message.content | trim }}{% endgeneration %}
  {% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{{ mood }} {{ strftime_now('%Y') | length }}{% endif %}
"""
PARTS = """{% for m in messages %}{% for part in m.content %}({{ part.text }}){% endfor %}
{% endfor %}"""
TALK = [
    {"role": "system", "content": "Be brief & <kind>."},
    {"role": "user", "content": "猫?"},
    {"role": "skip", "content": "unseen"},
    {"role": "assistant", "content": "It is ", "reasoning": "hm"},
]
TOOLS = [{"type": "function", "function": {"name": "z<é>", "description": "a", "parameters": {}}}]


@pytest.fixture(scope="module")
def theirs(smollm):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm)


@pytest.fixture(scope="module")
def ours(smollm):
    return Tokenizer.load(ModelFiles(str(smollm), None, None, None))


def render(source, messages, **how):
    return ChatTemplate(source, {}).render(Conversation(messages, **how)).text


@pytest.mark.parametrize("source", [None, RICH])
@pytest.mark.parametrize("prompt, go_on", [(True, False), (False, False), (False, True)])
def test_prompts_equal_transformers(theirs, ours, source, prompt, go_on):
    documents = [{"title": "t", "text": "x"}]
    template = ChatTemplate(source or ours.config["chat_template"], ours.special_tokens)

    text = template.render(
        Conversation(TALK, prompt, go_on, TOOLS, documents, {"mood": "calm"})
    ).text

    expected = theirs.apply_chat_template(
        TALK,
        tools=TOOLS,
        documents=documents,
        chat_template=source,
        add_generation_prompt=prompt,
        continue_final_message=go_on,
        mood="calm",
    )
    assert list(ours.encode_all(text)) == expected["input_ids"]


def test_content_takes_the_form_that_the_template_reads():
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}]
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    joining = "{% for m in messages %}{{ '>' + m.content }}{% endfor %}"

    assert render(plain, parts) == "a\nb"
    assert render(joining, parts) == ">a\nb"
    assert render(PARTS, parts) == "(a)(b)"
    assert render(PARTS, [{"role": "user", "content": "ab"}]) == "(ab)"


def test_earlier_tool_calls_reach_the_template_as_objects_and_developer_as_system():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"b":1,"a":"é"}'}}
    messages = [
        {"role": "developer", "content": "x"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]

    text = render(RICH, messages)

    assert '{"b": 1, "a": "é"}' in text
    assert "<system 1>" in text
    assert "None" not in text


@pytest.mark.parametrize(
    "source, words",
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 // 0 }}", "zero"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_refuses_the_request(source, words):
    with pytest.raises(RequestError, match=words):
        render(source, TALK)


def test_templates_are_found_wherever_checkpoints_keep_them(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    files = ModelFiles(str(tmp_path), None, None, None)
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]

    assert template_sources(files, {}) == {}
    assert template_sources(files, {"chat_template": named}) == {"default": "a", "tool_use": "b"}
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "c"}))
    assert template_sources(files, {}) == {"default": "c"}
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfd\r\ne")
    assert template_sources(files, {"chat_template": "old"}) == {"default": "d\ne"}


def test_a_mistyped_path_is_not_taken_for_a_template(tmp_path):
    with pytest.raises(SetupError, match="--chat-template"):
        read_template(str(tmp_path / "missing.jinja"))
    with pytest.raises(SetupError, match="line 2"):
        ChatTemplate("a\n{% for %}", {}).check()
