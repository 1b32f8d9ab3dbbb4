"""Reads the replies of models that mark their reasoning and calls as `formats.py` describes."""

import ast
import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from brim.outputs.formats import Elements, ReasoningFormat, ToolFormat
from brim.outputs.parser import HEAD_CHARS, SPACE, Kind, Parser, Reading

MOST_HELD_CHARS = 8192  # of a call whose name comes last, or of an XML value that is not a string
_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*'
    r'"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_OBJECT_START = re.compile(r"\{\s*(\S)")
_PUNCTUATION = tuple("{}[],:")


@dataclass(frozen=True)
class MarkupSyntax:
    reasoning: ReasoningFormat | None
    thinking: bool  # whether the prompt has already opened the reasoning
    tools: ToolFormat | None
    # For each function, those of its parameters that are not strings: XML does not show it.
    functions: Mapping[str, frozenset[str]]
    parallel: bool = True

    def parser(self) -> Parser:
        return MarkupParser(self)


class MarkupParser(Parser):
    def __init__(self, syntax: MarkupSyntax) -> None:
        super().__init__(syntax.parallel)
        self._syntax = syntax
        self._space = ""  # kept until more prose follows it
        self._fresh = False  # whether a marker has just been read, so that spaces mean nothing

    def _reply(self) -> Reading[None]:
        reasoning, tools = self._syntax.reasoning, self._syntax.tools
        triggers = tools.triggers if tools else ()
        self._space = yield from self._skip()
        if reasoning and ((yield from self._take(reasoning.opening)) or self._syntax.thinking):
            self._space, self._fresh = "", True
            ends = reasoning.closing, *(triggers[:1] if tools and tools.ends_reasoning else ())
            yield from self._until(ends, partial(self._prose, "reasoning"))
            yield from self._take(reasoning.closing)
            yield from self._skip()
            self._space, self._fresh = "", True
        if tools and tools.bare and (yield from self._peek("{")):
            yield from self._calls(tools)
        while (yield from self._until(triggers, partial(self._prose, "text"))):
            assert tools is not None
            if not (yield from self._calls(tools)):  # the marker was only mentioned
                self._prose("text", self._cut(1))
        self._emit("text", self._space)

    def _calls(self, tools: ToolFormat) -> Reading[bool]:
        """Read a run of calls. If there is none, read nothing."""
        before = self.calls
        passed = yield from self._skip(*tools.filler)
        while (yield from self._call(tools)):
            self._space, self._fresh = "", True
            yield from self._skip(*tools.filler)
        if self.calls == before:
            self._rest = passed + self._rest
        return self.calls > before

    def _call(self, tools: ToolFormat) -> Reading[bool]:
        if (yield from self._peek("{")):
            return (yield from self._object_call(tools))
        head = (yield from self._match(tools.head)) if tools.head else None
        if head is None:
            return False
        self._cut(head.end())
        self._begin(head[1])
        if tools.elements:
            reading = self._elements(tools.elements, self._syntax.functions.get(head[1], ()))
        elif tools.quote and (start := (yield from self._match(_OBJECT_START))) and start[1] != '"':
            reading = self._marked(tools.quote)
        else:
            reading = self._json(self._arguments)
        self.in_call &= not (yield from reading)
        return True

    def _object_call(self, tools: ToolFormat) -> Reading[bool]:
        """A bare object may just as well be the answer, so it has to name a known function."""
        head = yield from self._match(_JSON_HEAD)
        if head and (not tools.bare or head[1] in self._syntax.functions):
            self._cut(head.end())
            self._begin(head[1])
            self.in_call &= not (yield from self._json(self._arguments))
            if (yield from self._skip(",")).strip() or (yield from self._peek("}")):
                yield from self._json(lambda text: None, depth=1)  # such as Mistral's "id"
            return True
        held: list[str] = []
        yield from self._json(held.append, most_chars=MOST_HELD_CHARS)
        call = _loads("".join(held), {})
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        arguments = _loads(arguments, None) if isinstance(arguments, str) else arguments
        named = isinstance(name, str) and name in self._syntax.functions
        if not (named and isinstance(arguments, dict)):
            self._rest = "".join(held) + self._rest
            return False
        self._begin(name)
        self._arguments(_dumps(arguments))
        self.in_call = False
        return True

    def _elements(self, form: Elements, not_strings: Container[str]) -> Reading[bool]:
        """Strings stream as they come. Other values are held, since they may not be JSON."""
        opening = "{"
        while True:
            yield from self._skip(form.closing.strip())
            if not (yield from self._peek(form.opening)) and not form.opening.startswith(
                self._rest
            ):
                self._arguments("{}" if opening == "{" else "}")
                return True
            if not (found := (yield from self._match(form.head))):
                return False  # A call that was cut short must not look whole.
            self._cut(found.end())
            key = found[1].strip()
            self._arguments(f"{opening}{_dumps(key)}: ")
            opening, held = ", ", list[str]()
            if key not in not_strings:
                yield from self._string(form.ends)
            elif (yield from self._until(form.ends, held.append, MOST_HELD_CHARS)):
                self._arguments(_dumps(_value("".join(held))))
            else:  # too long to hold, or cut short
                self._arguments("".join(held))
                yield from self._until(form.ends, self._arguments)

    def _marked(self, quote: str) -> Reading[bool]:
        """JSON but for its keys, which are bare, and its strings, which are not escaped."""
        depth = 0
        while True:
            yield from self._skip()
            if (mark := (yield from self._take(quote, *_PUNCTUATION))) == quote:
                yield from self._string((quote,))
                yield from self._take(quote)
            elif mark:
                depth += (mark in "{[") - (mark in "}]")
                self._arguments(f"{mark} " if mark in ",:" else mark)
                if not depth:
                    return True
            else:
                held: list[str] = []
                if not (yield from self._until((quote, *_PUNCTUATION), held.append, HEAD_CHARS)):
                    return False
                word = "".join(held).strip()
                self._arguments(_dumps(word if self._rest[0] == ":" else _value(word)))

    def _string(self, ends: tuple[str, ...]) -> Reading[None]:
        self._arguments('"')
        if (yield from self._until(ends, lambda text: self._arguments(_dumps(text)[1:-1]))):
            self._arguments('"')

    def _prose(self, kind: Kind, text: str) -> None:
        """The spaces on either side of a marker are the template's, and are dropped."""
        text = text.lstrip(SPACE) if self._fresh else self._space + text
        kept = max(len(text.rstrip(SPACE)), len(text) - HEAD_CHARS)
        self._fresh &= not text
        self._space = text[kept:]
        self._emit(kind, text[:kept])


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


def _loads(text: str, otherwise: Any) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return otherwise
    return value


def _value(text: str) -> Any:
    """Templates print values with Jinja, so models write Python's `True` as often as JSON's."""
    if (value := _loads(text, ...)) is not ...:
        return value
    try:
        return _loads(json.dumps(ast.literal_eval(text.strip())), text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
