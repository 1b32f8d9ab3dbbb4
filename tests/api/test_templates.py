"""The families' published chat templates, of which the `trl` package keeps copies."""

import json
import re
from importlib.metadata import distribution

import msgspec
import pytest

from brim.api.anthropic import MessagesRequest, conversation_of
from brim.frontend.dialect import ToolChoice
from brim.frontend.params import Params
from brim.inputs.chat import Conversation
from tests.api.dialects import Model
from tests.outputs.reading import read_every_way

# Each template's parsers, and what ends its model's turn.
FAMILIES = {
    "qwen3": ("hermes", "qwen3", "<|im_end|>"),
    "qwen3_vl": ("hermes", None, "<|im_end|>"),
    "qwen3_5_think": ("qwen3_coder", "qwen3", "<|im_end|>"),
    "qwen3_8": ("qwen3_coder", "qwen3", "<|im_end|>"),
    "gemma3": ("hermes", None, "<end_of_turn>"),
    "gemma4": ("gemma4", "gemma4", "<turn|>"),
    "gemma4_v2": ("gemma4", "gemma4", "<turn|>"),
    "gemma4_v10": ("gemma4", "gemma4", "<turn|>"),
    "glm4moe": ("glm45", "glm45", "<|observation|>"),
    "glm4_7": ("glm47", "glm47", "<|observation|>"),
    "mistral_v2": ("hermes", None, "</s>"),
    "mistral_nemo": ("mistral", None, "</s>"),
    "mistral_medium_3_5": ("mistral", "mistral", "</s>"),
    "deepseekv3_v3": ("deepseek_v3", None, "<\uff5cend"),
    "deepseekv3_v5": ("deepseek_v31", "deepseek_v3", "<\uff5cend"),
}
ARGUMENTS = {"b": True, "l": ["a", "é"], "n": 3, "o": {"k": [1.5, None]}, "s": '12 "q"\n 猫'}
TYPES = {"b": "boolean", "l": "array", "n": "integer", "o": "object", "s": "string"}
SCHEMA = {"type": "object", "properties": {key: {"type": it} for key, it in TYPES.items()}}
CALLS = [("f", ARGUMENTS), ("g", {})]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": SCHEMA}}
    for name, _ in CALLS
]
HI = [{"role": "user", "content": "Hi"}]

each_family = pytest.mark.parametrize("name", FAMILIES)


def dialect_of(name, folder):
    template = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return Model(folder, template.read_text()).dialect


@each_family
def test_the_parser_reads_back_what_the_template_writes(name, tmp_path):
    dialect, (calling, thinking, ending) = dialect_of(name, tmp_path), FAMILIES[name]
    how = {"tools": TOOLS, "variables": {"enable_thinking": True, "reasoning_effort": "high"}}
    calls = [{"id": it, "function": {"name": it, "arguments": json.dumps(to)}} for it, to in CALLS]
    said = {"role": "assistant", "reasoning": "Hm.", "tool_calls": calls}

    prompt = dialect.render(Conversation(HI, **how)).text
    whole = dialect.render(Conversation([*HI, said], add_generation_prompt=False, **how)).text
    _, syntax = dialect.prepare(Conversation(HI, **how), Params(), ToolChoice())

    assert calling in dialect.tools.names
    assert thinking in (dialect.reasoning.names if dialect.reasoning else [None])
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).partition(ending)[0]
    assert read_every_way(syntax, reply) == ("Hm." if "Hm." in reply else "", "", CALLS)


def text(words):
    return {"type": "text", "text": words}


USES = [{"type": "tool_use", "id": it, "name": "g", "input": {}} for it in "12"]
RESULTS = [{"type": "tool_result", "tool_use_id": it, "content": f"R{it}"} for it in "12"]
AGENT = [("user", [text("U1"), text("U2")]), ("assistant", USES)]


@each_family
@pytest.mark.parametrize(
    "turns",
    [
        [*AGENT, ("user", [*RESULTS, text("U3")])],
        [*AGENT, ("user", RESULTS), ("system", "S3")],
        [*AGENT, ("user", RESULTS), ("assistant", "A1"), ("user", "U3")],
        [("user", "U1"), ("user", "U2"), ("assistant", "A1"), ("assistant", "A2"), ("user", "U3")],
    ],
    ids=["words after results", "late system", "next turn", "repeated roles"],
)
def test_every_word_of_an_agents_conversation_reaches_the_prompt(name, turns, tmp_path):
    body = {
        "system": [text("S1"), text("S2")],
        "messages": [{"role": role, "content": content} for role, content in turns],
        "tools": [{"name": "g", "input_schema": SCHEMA}],
        "output_config": {"effort": "max"},
    }

    chat = conversation_of(msgspec.convert(body, MessagesRequest))
    prompt = dialect_of(name, tmp_path).render(chat).text

    assert [it for it in re.findall(r"\b[SUAR]\d\b", str(body)) if it not in prompt] == []
    assert "'type'" not in prompt
