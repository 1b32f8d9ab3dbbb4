"""A reply as a row of blocks: reasoning, text and tool calls.

Only token ids are kept, so whoever needs a block's text again reads it again.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from brim.api.routes import Reply
from brim.errors import RequestError
from brim.frontend.generation import Choice, Reader
from brim.frontend.params import Params
from brim.outputs.parser import Kind, Parser, Piece, Syntax


class Block(NamedTuple):
    kind: Kind  # never "arguments": those are a call's `texts`
    name: str  # of the function that is called
    texts: Iterator[str]  # to be read before the next block is asked for


def parse(parser: Parser | None, text: str, last: bool) -> list[Piece]:
    if parser is not None:
        return parser.feed(text, last)
    return [Piece("text", text)] if text else []


def pieces(choice: Choice, syntax: Syntax | None) -> Iterator[Piece]:
    reader, parser = Reader(choice), syntax.parser() if syntax else None
    while reader.behind:
        yield from parse(parser, reader.read(256), reader.done)


def blocks(choice: Choice, syntax: Syntax | None) -> Iterator[Block]:
    calls = 0

    def block_of(piece: Piece) -> tuple[Kind, int]:
        nonlocal calls
        calls += piece.kind == "call"
        return "call" if piece.kind == "arguments" else piece.kind, calls

    for (kind, _), group in groupby(pieces(choice, syntax), block_of):
        texts = (piece.text for piece in group)
        yield Block(kind, next(texts) if kind == "call" else "", texts)


def parsed(choice: Choice, syntax: Syntax) -> Parser:
    """A parser that has been through the whole of a finished choice."""
    reader, parser = Reader(choice), syntax.parser()
    while reader.behind:
        parser.feed(reader.read(256), reader.done)
    return parser


def reasoning_tokens(choice: Choice, syntax: Syntax | None) -> int:
    """How many tokens there are up to the end of the reasoning that opens a finished choice."""
    if syntax is None:
        return 0
    reader, parser, count = Reader(choice), syntax.parser(), 0
    while reader.behind:
        kinds = {piece.kind for piece in parser.feed(reader.read(1), reader.done)}
        count = reader.position if "reasoning" in kinds else count
        if kinds - {"reasoning"}:
            break
    return count


def one_answer(params: Params) -> None:
    if params.n not in (None, 1):
        raise RequestError("This protocol has room for one answer, so `n` must be 1.", "n")
    if params.prompt_logprobs is not None:
        raise RequestError("This protocol has no `prompt_logprobs`.", "prompt_logprobs")


class BlockReply(Reply):
    """A protocol with one answer, whose stream opens and closes each block."""

    syntax: Syntax | None
    index = -1  # of the block that is being streamed
    kind: Kind | None = None
    _reader: Reader | None = None

    @abstractmethod
    def first_events(self, choice: Choice) -> Iterable[bytes]: ...

    @abstractmethod
    def open_block(self, name: str) -> Iterable[bytes]: ...

    @abstractmethod
    def add_to_block(self, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self, last: bool) -> Iterable[bytes]: ...

    def events(self, changed: Iterable[Choice]) -> Iterator[bytes]:
        for choice in changed:
            if self._reader is None:
                self._reader = Reader(choice)
                self._parser = self.syntax.parser() if self.syntax else None
                yield from self.first_events(choice)
            reader = self._reader
            while reader.behind:
                for kind, text in parse(self._parser, reader.read(64), reader.done):
                    if kind == "call" or kind not in (self.kind, "arguments"):
                        if self.kind:
                            yield from self.close_block(last=False)
                        self.index, self.kind = self.index + 1, kind
                        yield from self.open_block(text if kind == "call" else "")
                    if kind != "call":
                        yield self.add_to_block(text)
                if reader.done and self.kind:
                    yield from self.close_block(last=True)
