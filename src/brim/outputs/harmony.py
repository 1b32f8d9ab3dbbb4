"""Reads gpt-oss's replies: a row of messages, each with a header that the library explains.

The library's streaming parser keeps every token and message, stalls on a stray byte and knows
nothing of stop strings. So it gets only the headers, and the text between them is passed on here.
"""

import re
from dataclasses import dataclass
from functools import partial

from openai_harmony import HarmonyEncoding, HarmonyError, Role

from brim.outputs.parser import HEAD_CHARS, Kind, Parser, Reading

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN = "<|constrain|>"
_ENDS = END, "<|call|>", "<|return|>"
_HEADER = re.compile(r"(?s).*?<\|message\|>")
_HEADER_STARTS = START, CHANNEL, " to=", "to="


@dataclass(frozen=True)
class HarmonySyntax:
    encoding: HarmonyEncoding
    reasoning: bool  # whether it is kept apart from the answer
    begun: bool  # whether the prompt ends inside the answer
    functions: frozenset[str]
    parallel: bool

    def parser(self) -> Parser:
        return HarmonyParser(self)


class HarmonyParser(Parser):
    def __init__(self, syntax: HarmonySyntax) -> None:
        super().__init__(syntax.parallel)
        self._syntax = syntax
        self._last: Kind | None = None  # of the message before
        self._gap = ""  # owed between two messages of one kind

    def _reply(self) -> Reading[None]:
        kind = "text" if self._syntax.begun else (yield from self._header())
        while True:
            if kind == "arguments":
                yield from self._skip()
                if (yield from self._peek("{")):
                    self.in_call &= not (yield from self._json(self._arguments))
                    kind = None
            if not (yield from self._until(_ENDS, partial(self._content, kind))):
                return
            end = yield from self._take(*_ENDS)
            if (yield from self._peek(START)):
                kind = yield from self._header()
            elif self._rest:  # the marker was only mentioned
                self._content(kind, end)

    def _header(self) -> Reading[Kind | None]:
        """What the next message holds. One that no client could use is None, and is dropped."""
        if not (yield from self._peek(*_HEADER_STARTS)):
            return "text"
        if not (found := (yield from self._match(_HEADER))):
            return None if self._ended and len(self._rest) < HEAD_CHARS else "text"
        channel, recipient = self._explained(self._cut(found.end()))
        name = recipient.removeprefix("functions.")
        if (
            self._syntax.functions
            and name
            and (name != recipient or name in self._syntax.functions)
        ):
            self._begin(name)
            self._last = None
            return "arguments"
        kind: Kind = "reasoning" if channel == "analysis" and self._syntax.reasoning else "text"
        self._gap = "\n" if kind == self._last else ""
        return None if recipient else kind

    def _explained(self, header: str) -> tuple[str | None, str]:
        """Its channel and recipient. A header that is not well formed opens an answer."""
        encoding = self._syntax.encoding
        ids = encoding.encode(
            header.removeprefix(START) + END,
            allowed_special={CHANNEL, MESSAGE, END, CONSTRAIN},
            disallowed_special=(),
        )
        try:
            message = encoding.parse_messages_from_completion_tokens(ids, Role.ASSISTANT)[0]
        except (HarmonyError, IndexError):
            return None, ""
        # The library takes a lone content type for a recipient, and keeps a repeated channel in it.
        recipient = (message.recipient or "").partition("<|")[0]
        return message.channel, recipient if "to=" in header else ""

    def _content(self, kind: Kind | None, text: str) -> None:
        if kind and text:
            self._emit(kind, text if kind == "arguments" else self._gap + text)
            self._last, self._gap = kind, ""
