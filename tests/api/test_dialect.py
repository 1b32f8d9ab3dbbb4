"""What each family of templates is told, and that its grammars and its parser agree."""

import json
import random
from types import SimpleNamespace

import jsonschema
import pytest

from brim.engine.draws import _forced
from brim.engine.messages import ThinkingBudget
from brim.errors import RequestError
from brim.frontend.calls import spell
from brim.frontend.dialect import ToolChoice
from brim.frontend.params import Params
from brim.inputs.chat import Conversation
from brim.outputs.formats import MARKER, TOOL_FORMATS, tool_format
from tests.api.dialects import HI, SCHEMA, Model

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
ARGUMENTS = {"unit": "C", "days": [1, 7], "note": 'a "b"\n<c>'}
each_format = pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.names[0])


def model_of(form, folder, kind, more=""):
    marks = MARKER.findall(f"{form.call} {form.opening} {form.closing} {form.triggers}")
    marks = [it for it in marks if "function" not in it.lower()] + ["<think>", "</think>"]
    marks = [] if kind == "text" else marks
    return Model(folder, f"{{# {form.sign} {more} #}}{PLAIN}", marks, special=kind == "special")


def written(form, *calls):
    return form.opening + form.separator.join(spell(form, *call) for call in calls) + form.closing


@each_format
@pytest.mark.parametrize("kind", ["text", "added", "special"])
def test_required_calls_are_the_models_own_spelling_after_any_reasoning(form, kind, tmp_path):
    model = model_of(form, tmp_path, kind, "</think>")
    calls = written(form, ("f", ARGUMENTS), *[("g", {})] * (not form.alone))

    model.ask("required")

    assert model.params.skip_special_tokens == (kind != "special")
    assert model.allows(calls)
    assert model.allows(f"<think>\nWell, {{so}}.\n</think>\n\n{calls}")
    for wrong in ("Hello", "<think>a</think>b", written(form, ("h", {})), written(form, ("f", {}))):
        assert not model.allows(wrong)


@each_format
@pytest.mark.parametrize("kind", ["text", "special"])
def test_a_strict_function_holds_calls_to_their_schema_and_leaves_text_free(form, kind, tmp_path):
    model = model_of(form, tmp_path, kind)
    before = "" if form.bare else "Let me see.\n"

    model.ask("auto")

    assert model.allows("Hello < there")
    assert model.allows(before + written(form, ("f", ARGUMENTS)))
    assert not model.allows(before + written(form, ("f", ARGUMENTS | {"unit": "K"})))

    model.ask("auto", guided_choice=["yes"])

    assert [model.allows(it) for it in ("yes", written(form, ("g", {})), "no")] == [
        True,
        True,
        False,
    ]


@each_format
def test_whatever_the_grammar_allows_is_parsed_into_valid_calls(form, tmp_path):
    model, rng = model_of(form, tmp_path, "special"), random.Random(0)
    model.ask("required")
    ending = iter(model.backend.encode(1000 * (form.elements.closing if form.elements else "")).ids)

    def choose(allowed):
        free = form.elements and len(allowed) > 100
        return next(ending) if free else rng.choice(allowed)

    for _ in range(10):
        text = model.backend.decode(model.walk(choose), skip_special_tokens=False)

        pieces = model.syntax.parser().feed(text, last=True)

        assert [piece.kind for piece in pieces] == ["call", "arguments"] * (len(pieces) // 2), text
        for name, arguments in zip(pieces[::2], pieces[1::2], strict=True):
            jsonschema.validate(
                json.loads(arguments.text), SCHEMA if name.text == "f" else {"const": {}}
            )


@pytest.mark.parametrize(
    "ending, thinking", [("<think>\n", True), ("", False), ("<think>\n\n</think>\n\n", None)]
)
def test_the_prompts_end_says_whether_the_reply_starts_in_reasoning(ending, thinking, tmp_path):
    model = Model(tmp_path, f"{PLAIN}[assistant]{{{{ {ending!r} }}}}{{# </think> #}}")

    model.ask("none", guided_choice=["yes"])

    assert (model.syntax and model.syntax.thinking) == thinking
    assert model.allows("Hm.</think>\n\nyes") == bool(thinking)
    assert model.allows("yes") == (not thinking)


@pytest.mark.parametrize(
    "known, given", [("low medium xhigh", "low low medium xhigh xhigh"), ("high", "high " * 5)]
)
def test_an_effort_that_a_template_refuses_becomes_the_nearest(known, given, tmp_path):
    """Qwen3.8 has the first list and Mistral the second, while Claude Code asks for `high`."""
    check = f"{{{{ raise_exception('no') if reasoning_effort not in {known.split()} }}}}"
    dialect = Model(tmp_path, check + "{{ reasoning_effort }}").dialect

    asked = ({"reasoning_effort": it} for it in ("minimal", "low", "medium", "high", "max"))

    assert [dialect.render(Conversation(HI, variables=it)).text for it in asked] == given.split()


@pytest.mark.parametrize(
    "ending, tokens, budget",
    [
        ("<think>", 5, ThinkingBudget(5, closing=258, opening=None)),
        ("", 5, ThinkingBudget(6, closing=258, opening=[257])),
        ("<think></think>", 5, None),
        ("<think>", 98, None),  # `max_tokens` comes first
        ("<think>", -1, None),
    ],
)
def test_a_budget_counts_from_where_the_reasoning_opens(ending, tokens, budget, tmp_path):
    model = Model(tmp_path, f"{{# </think> #}}{PLAIN}{ending}", ["<think>", "</think>"])

    model.ask("none", thinking_tokens=tokens)

    assert model.sampling.thinking == budget


def forced_after(model, text):
    output = model.backend.encode(text).ids
    assert len(output) == model.sampling.thinking.at
    sequence = SimpleNamespace(
        sampling=model.sampling, prompt_length=1, guide=None, output=lambda *span: output
    )
    return _forced(sequence, len(output))


def test_a_budget_does_not_reach_into_a_call_that_ended_the_reasoning(tmp_path):
    model = model_of(tool_format("", "qwen3_coder"), tmp_path, "added", "</think>")
    model.ask("auto", thinking_tokens=5)

    assert forced_after(model, "<think>abcde") == model.sampling.thinking.closing
    assert forced_after(model, "<think>a<tool_call>\n<f") == -1


def test_a_budget_leaves_an_answer_that_starts_with_the_channels_name(tmp_path):
    marks = ["<|channel>", "thought", "<channel|>"]
    model = Model(tmp_path, f"{{# <channel|> #}}{PLAIN}", marks)
    model.ask("none", thinking_tokens=3)

    assert forced_after(model, "<|channel>thoughtabc") == model.sampling.thinking.closing
    assert forced_after(model, "thoughtabcd") == -1


TURNS = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", "developer", "user", "assistant", "user", "system"], "ABCDEF", strict=True
    )
]


@pytest.mark.parametrize(
    "rule, prompt",
    [
        ("false", "[system]A[system]B[user]C[assistant]D[user]E[system]F"),
        ("m.role == 'system' and not loop.first", "[system]A\n\nB[user]C[assistant]D[user]E\n\nF"),
        ("m.role == 'system'", "[user]A\n\nB\n\nC[assistant]D[user]E\n\nF"),
    ],
)
def test_system_messages_stay_in_place_whatever_a_template_refuses(rule, prompt, tmp_path):
    check = f"{{% for m in messages %}}{{{{ raise_exception('no') if {rule} }}}}{{% endfor %}}"

    assert Model(tmp_path, check + PLAIN).dialect.render(Conversation(TURNS)).text == prompt


def test_calls_are_fitted_to_what_mistrals_and_llamas_templates_insist_on(tmp_path):
    calls = [{"id": f"toolu_{at}", "function": {"name": "g", "arguments": "{}"}} for at in "12"]
    messages = [
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_2"},
    ]
    ids = "{% for m in messages %}{{ m.tool_calls | map(attribute='id') | join(',') }}"
    ids += "{{ m.tool_call_id }} {% endfor %}"

    def shown(sign):
        dialect = Model(tmp_path, f"{{# tools {sign} #}}{ids}").dialect
        return dialect.render(Conversation(messages)).text.split()

    both, answered = shown("[TOOL_CALLS]")
    assert (len(answered), answered.isalnum(), both.split(",")[1]) == (9, True, answered)
    assert shown(tool_format("", "llama3_json").sign) == ["toolu_1", "toolu_2", "toolu_2"]


def test_a_strict_pattern_that_xml_cannot_enforce_is_refused(tmp_path):
    schema = {"properties": {"a": {"type": "string", "pattern": "x"}}}
    chat = Conversation(
        HI, tools=[{"function": {"name": "f", "parameters": schema, "strict": True}}]
    )

    with pytest.raises(RequestError, match="pattern"):
        model_of(TOOL_FORMATS[0], tmp_path, "text").dialect.prepare(chat, Params(), ToolChoice())
