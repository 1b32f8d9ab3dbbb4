"""Splits a reply into reasoning, text and tool calls while it arrives.

The parser is written as if it had the whole reply, and yields wherever it needs more. No decision
depends on how much has come, so the pieces add up to the same reply wherever the text is cut.
"""

import ast
import json
import re
from collections.abc import Callable, Container, Generator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from brim.outputs.formats import Elements, ReasoningFormat, ToolFormat

T = TypeVar("T")
Reading = Generator[None, None, T]
Kind = Literal["reasoning", "text", "call", "arguments"]

MOST_HELD_CHARS = 8192  # of a call whose name comes last, or of an XML value that is not a string
_HEAD_CHARS = 256
_SPACE = " \t\r\n"
_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*'
    r'"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_OBJECT_START = re.compile(r"\{\s*(\S)")
_PUNCTUATION = tuple("{}[],:")
_STRUCTURE = re.compile(r'["\\{}\[\]]')


class Piece(NamedTuple):
    """A "call" has a function's name, and the "arguments" after it join to a JSON object."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Syntax:
    """What to look for in the replies to one request."""

    reasoning: ReasoningFormat | None
    thinking: bool  # whether the prompt has already opened the reasoning
    tools: ToolFormat | None
    # For each function, those of its parameters that are not strings: XML does not show it.
    functions: Mapping[str, frozenset[str]]
    parallel: bool = True  # if not, calls after the first are dropped


class Parser:
    def __init__(self, syntax: Syntax) -> None:
        self.calls = 0
        self.in_call = False  # whether the last call that was passed on has yet to end
        self._syntax = syntax
        self._rest = ""  # not yet read
        self._ended = False
        self._space = ""  # kept until more prose follows it
        self._fresh = False  # whether a marker has just been read, so that spaces mean nothing
        self._pieces: list[Piece] = []
        self._reading = self._reply()

    @property
    def called(self) -> bool:
        """Whether there are calls, all of them whole."""
        return self.calls > 0 and not self.in_call

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._rest += text
        self._ended = last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Reading[None]:
        reasoning, tools = self._syntax.reasoning, self._syntax.tools
        triggers = tools.triggers if tools else ()
        self._space = yield from self._skip()
        if reasoning and ((yield from self._take(reasoning.opening)) or self._syntax.thinking):
            self._space, self._fresh = "", True
            # Some models go from their reasoning to a call, and never close it.
            ends = (
                (reasoning.closing, *triggers[:1])
                if tools and tools.elements
                else (reasoning.closing,)
            )
            yield from self._until(ends, lambda text: self._prose("reasoning", text))
            yield from self._take(reasoning.closing)
            yield from self._skip()
            self._space, self._fresh = "", True
        if tools and tools.bare and (yield from self._peek("{")):
            yield from self._calls(tools)
        hidden = (reasoning.answer, *reasoning.hidden) if reasoning and reasoning.answer else ()
        while (yield from self._until(triggers + hidden, lambda text: self._prose("text", text))):
            if (yield from self._take(*hidden)):
                continue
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
                if not (yield from self._until((quote, *_PUNCTUATION), held.append, _HEAD_CHARS)):
                    return False
                word = "".join(held).strip()
                self._arguments(_dumps(word if self._rest[0] == ":" else _value(word)))

    def _string(self, ends: tuple[str, ...]) -> Reading[None]:
        self._arguments('"')
        if (yield from self._until(ends, lambda text: self._arguments(_dumps(text)[1:-1]))):
            self._arguments('"')

    def _json(
        self, emit: Callable[[str], object], depth: int = 0, most_chars: float = float("inf")
    ) -> Reading[bool]:
        """Pass on an object, or the rest of one `depth` deep, and say whether it was closed."""
        quoted, escaped_at = False, -1
        while True:
            text = self._rest[: int(min(most_chars, len(self._rest)))]
            for mark in _STRUCTURE.finditer(text):
                if mark.start() == escaped_at:
                    continue
                if mark[0] == "\\":
                    escaped_at = mark.end()
                elif mark[0] == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += 1 if mark[0] in "{[" else -1
                    if not depth:
                        emit(self._cut(mark.end()))
                        return True
            emit(self._cut(len(text)))
            escaped_at, most_chars = escaped_at - len(text), most_chars - len(text)
            if self._ended or not most_chars:
                return False
            yield

    def _until(
        self, markers: tuple[str, ...], emit: Callable[[str], object], most_chars: float = 1e18
    ) -> Reading[bool]:
        """Pass on the text before the first of `markers`, and say whether one came in time."""
        starts = {marker[0] for marker in markers}
        while True:
            rest = self._rest
            end, found = len(rest), False
            if not starts.isdisjoint(rest):
                for at in (at for at, char in enumerate(rest) if char in starts):
                    found = rest.startswith(markers, at)
                    if found or self._may_become(markers, at):
                        end = at
                        break
            if end > most_chars:
                emit(self._cut(int(most_chars)))
                return False
            emit(self._cut(end))
            most_chars -= end
            if found or self._ended:
                return found
            yield

    def _may_become(self, markers: tuple[str, ...], at: int = 0) -> bool:
        start = self._rest[at : at + _HEAD_CHARS]
        return not self._ended and any(m != start and m.startswith(start) for m in markers)

    def _peek(self, *markers: str) -> Reading[str]:
        """The first of `markers` that comes next, if any."""
        while self._may_become(markers):
            yield
        return next(filter(self._rest.startswith, markers), "")

    def _take(self, *markers: str) -> Reading[str]:
        return self._cut(len((yield from self._peek(*markers))))

    def _skip(self, *markers: str) -> Reading[str]:
        """Pass over spaces and `markers`, and return them."""
        passed = ""
        while len(passed) < _HEAD_CHARS and (more := (yield from self._take(*markers, *_SPACE))):
            passed += more
        return passed

    def _match(self, head: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        while not (found := head.match(self._rest, 0, _HEAD_CHARS)):
            if self._ended or len(self._rest) >= _HEAD_CHARS:
                break
            yield
        return found

    def _cut(self, length: int) -> str:
        text, self._rest = self._rest[:length], self._rest[length:]
        return text

    def _prose(self, kind: Kind, text: str) -> None:
        """The spaces on either side of a marker are the template's, and are dropped."""
        text = text.lstrip(_SPACE) if self._fresh else self._space + text
        kept = max(len(text.rstrip(_SPACE)), len(text) - _HEAD_CHARS)
        self._fresh &= not text
        self._space = text[kept:]
        self._emit(kind, text[:kept])

    def _begin(self, name: str) -> None:
        self.calls += 1
        self.in_call = self.calls == 1 or self._syntax.parallel
        self._emit("call", name)

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _emit(self, kind: Kind, text: str) -> None:
        dropped = kind in ("call", "arguments") and self.calls > 1 and not self._syntax.parallel
        if text and not dropped:
            if kind != "call" and self._pieces and self._pieces[-1].kind == kind:
                text = self._pieces.pop().text + text
            self._pieces.append(Piece(kind, text))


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
