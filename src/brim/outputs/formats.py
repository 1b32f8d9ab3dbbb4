"""How each family of models writes its reasoning and its tool calls. `markup.py` reads them all."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import re
from dataclasses import dataclass

NAME, ARGUMENTS = "FUNCTION_NAME", "ARGUMENTS"  # the blanks in a call's spelling
MARKER = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")  # what may be a token of its own


@dataclass(frozen=True)
class ReasoningFormat:
    names: tuple[str, ...]  # vLLM's
    opening: str
    closing: str


@dataclass(frozen=True)
class Elements:
    """Arguments that are each an element, whose value is JSON unless it is a string."""

    opening: str  # before the key
    middle: str
    closing: str  # after the value
    separator: str
    head: re.Pattern[str]  # all that comes before the value; group 1 is the key
    ends: tuple[str, ...]  # whatever may end a value


@dataclass(frozen=True)
class ToolFormat:
    """A reply's calls are `opening`, then each `call` with `separator` between, then `closing`.

    That is what a grammar makes a model write. Reading is more forgiving: after one of `triggers`,
    it passes over spaces and `filler`, and takes a call wherever `head` or a JSON object names one.
    """

    names: tuple[str, ...]  # vLLM's
    sign: str  # a chat template that has this is of this format
    call: str
    triggers: tuple[str, ...]
    filler: tuple[str, ...] = ()
    opening: str = ""
    separator: str = "\n"
    closing: str = ""
    head: re.Pattern[str] | None = None  # all that comes before the arguments; group 1 is the name
    elements: Elements | None = None  # if the arguments are not JSON
    quote: str = ""  # or else a marker that may quote their strings, with keys left bare
    bare: bool = False  # whether a reply that starts with an object needs no trigger
    ends_reasoning: bool = False  # whether a call may follow reasoning that was never closed
    alone: bool = False  # whether the template takes only one call in a message
    short_ids: bool = False  # whether the template insists on ids of nine letters and digits


_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_NAME = r"\s*([^\s<>\[\]{}\"]+)\s*"
_TAGS = "<tool_call>", "</tool_call>"
_CALLS, _CALL, _SEP = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
_CALL_END, _CALLS_END = "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"
_MISTRAL_HEAD = re.compile(_NAME + r"(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")


def _glm(name: str, gap: str) -> ToolFormat:
    middle, closing = f"</arg_key>{gap}<arg_value>", "</arg_value>"
    key = re.compile(r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>")
    return ToolFormat(
        (name,),
        sign="<arg_key>" if gap else middle,
        call=f"<tool_call>{NAME}{gap}{ARGUMENTS}</tool_call>",
        triggers=("<tool_call>",),
        filler=_TAGS,
        separator=gap,
        head=re.compile(f"{_NAME}(?=<arg_key>|</tool_call>)"),
        elements=Elements("<arg_key>", middle, closing, gap, key, (closing,)),
        ends_reasoning=True,
    )


# The first whose sign a template has is its format.
TOOL_FORMATS = (
    ToolFormat(
        ("qwen3_coder", "qwen3_xml"),
        sign="<parameter=",
        call=f"<tool_call>\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",
        triggers=("<tool_call>", "<function="),
        filler=(*_TAGS, "</function>"),
        head=re.compile(f"<function={_NAME}>"),
        elements=Elements(
            "<parameter=",
            ">\n",
            "\n</parameter>",
            "\n",
            head=re.compile(r"<parameter=([^<>]*)>(?:\n|(?=.))"),
            ends=("\n</parameter>", "</parameter>", "\n</function>", "</function>"),
        ),
        ends_reasoning=True,
    ),
    _glm("glm47", ""),
    _glm("glm45", "\n"),
    ToolFormat(
        ("gemma4",),
        sign="<|tool_call>",
        call=f"<|tool_call>call:{NAME}{ARGUMENTS}<tool_call|>",
        triggers=("<|tool_call>",),
        filler=("<|tool_call>", "<tool_call|>", "<|tool_response>"),
        separator="",
        head=re.compile(rf"(?:call)?:{_NAME}(?=\{{)"),
        quote='<|"|>',
        ends_reasoning=True,
    ),
    ToolFormat(
        ("hermes", "qwen3_json", "granite4"),
        sign="<tool_call>",
        call=f"<tool_call>\n{_OBJECT}\n</tool_call>",
        triggers=("<tool_call>",),
        filler=_TAGS,
    ),
    ToolFormat(
        ("llama3_json", "llama4_json"),
        sign='"parameters": dictionary of argument name',
        call=_OBJECT.replace('"arguments"', '"parameters"'),
        triggers=("<|python_tag|>",),
        filler=("<|python_tag|>", ";"),
        separator="; ",
        bare=True,
        alone=True,
    ),
    ToolFormat(
        ("mistral",),
        sign="[ARGS]",
        call=f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",
        triggers=("[TOOL_CALLS]",),
        filler=("[TOOL_CALLS]", "[", ",", "]"),
        separator="",
        head=_MISTRAL_HEAD,
        short_ids=True,
    ),
    ToolFormat(
        ("mistral",),
        sign="[TOOL_CALLS]",
        call=_OBJECT,
        triggers=("[TOOL_CALLS]",),
        filler=("[TOOL_CALLS]", "[", ",", "]"),
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
        head=_MISTRAL_HEAD,
        short_ids=True,
    ),
    ToolFormat(
        ("deepseek_v3",),
        sign="'```json'",
        call=f"{_CALL}function{_SEP}{NAME}\n```json\n{ARGUMENTS}\n```{_CALL_END}",
        triggers=(_CALLS,),
        filler=(_CALLS, f"```{_CALL_END}", _CALL_END, _CALLS_END),
        opening=_CALLS,
        closing=_CALLS_END,
        head=re.compile(rf"{_CALL}\s*function\s*{_SEP}{_NAME}\n```json\s*(?=\{{)"),
    ),
    ToolFormat(
        ("deepseek_v31",),
        sign=_CALLS,
        call=f"{_CALL}{NAME}{_SEP}{ARGUMENTS}{_CALL_END}",
        triggers=(_CALLS,),
        filler=(_CALLS, _CALL_END, _CALLS_END),
        opening=_CALLS,
        separator="",
        closing=_CALLS_END,
        head=re.compile(rf"{_CALL}{_NAME}{_SEP}\s*(?=\{{)"),
    ),
    ToolFormat(
        ("granite",),
        sign="<|tool_call|>",
        call=_OBJECT,
        triggers=("<|tool_call|>", "<tool_call>"),
        filler=("<|tool_call|>", *_TAGS, "[", ",", "]"),
        opening="<|tool_call|>[",
        separator=", ",
        closing="]",
    ),
)

REASONING_FORMATS = (
    ReasoningFormat(
        ("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3"),
        "<think>",
        "</think>",
    ),
    ReasoningFormat(("mistral",), "[THINK]", "[/THINK]"),
    ReasoningFormat(("gemma4",), "<|channel>thought", "<channel|>"),
)


def tool_format(template: str, name: str | None) -> ToolFormat:
    """The named format, or else the template's. Hermes's is taught to a model that has none."""
    named = [each for each in TOOL_FORMATS if name in each.names]
    fitting = [each for each in named or TOOL_FORMATS if each.sign in template]
    return fitting[0] if fitting else named[0] if named else tool_format("", "hermes")


def reasoning_format(template: str, name: str | None) -> ReasoningFormat | None:
    for each in REASONING_FORMATS:
        if name in each.names if name else each.opening in template or each.closing in template:
            return each
    return None
