"""Splits a reply into reasoning, text and tool calls while it arrives.

A parser is written as if it had the whole reply, and yields wherever it needs more. No decision
depends on how much has come, so the pieces add up to the same reply wherever the text is cut.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Kind = Literal["reasoning", "text", "call", "arguments"]

HEAD_CHARS = 256  # the most that a parser looks ahead
SPACE = " \t\r\n"
_STRUCTURE = re.compile(r'["\\{}\[\]]')


class Piece(NamedTuple):
    """A "call" has a function's name, and the "arguments" after it join to a JSON object."""

    kind: Kind
    text: str


class Syntax(Protocol):
    """What to look for in the replies to one request."""

    def parser(self) -> "Parser": ...


class Parser(ABC):
    """Unless calls may be `parallel`, those after the first are dropped."""

    def __init__(self, parallel: bool) -> None:
        self.calls = 0
        self.in_call = False  # whether the last call that was passed on has yet to end
        self._parallel = parallel
        self._rest = ""  # not yet read
        self._ended = False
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

    @abstractmethod
    def _reply(self) -> Reading[None]: ...

    def _json(
        self, emit: Callable[[str], object], depth: int = 0, most_chars: int = sys.maxsize
    ) -> Reading[bool]:
        """Pass on an object, or the rest of one `depth` deep, and say whether it was closed."""
        quoted, escaped_at = False, -1
        while True:
            text = self._rest[:most_chars]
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
        self, markers: tuple[str, ...], emit: Callable[[str], object], most_chars: int = sys.maxsize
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
                emit(self._cut(most_chars))
                return False
            emit(self._cut(end))
            most_chars -= end
            if found or self._ended:
                return found
            yield

    def _may_become(self, markers: tuple[str, ...], at: int = 0) -> bool:
        start = self._rest[at : at + HEAD_CHARS]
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
        while len(passed) < HEAD_CHARS and (more := (yield from self._take(*markers, *SPACE))):
            passed += more
        return passed

    def _match(self, head: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        while not (found := head.match(self._rest, 0, HEAD_CHARS)):
            if self._ended or len(self._rest) >= HEAD_CHARS:
                break
            yield
        return found

    def _cut(self, length: int) -> str:
        text, self._rest = self._rest[:length], self._rest[length:]
        return text

    def _begin(self, name: str) -> None:
        self.calls += 1
        self.in_call = self.calls == 1 or self._parallel
        self._emit("call", name)

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _emit(self, kind: Kind, text: str) -> None:
        dropped = kind in ("call", "arguments") and self.calls > 1 and not self._parallel
        if text and not dropped:
            if kind != "call" and self._pieces and self._pieces[-1].kind == kind:
                text = self._pieces.pop().text + text
            self._pieces.append(Piece(kind, text))
