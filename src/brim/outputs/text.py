"""Tokens to text as they arrive, and the search for stop strings in it."""

from collections.abc import Iterator, Sequence

from tokenizers.decoders import DecodeStream

from brim.inputs.tokenizer import BROKEN, Tokenizer

_CONTEXT_TOKENS = 8
_MOST_HELD_TOKENS = 64  # the library decodes all that it holds again at each step


class TextStream:
    """The text that each token adds after `before`. Part of a character waits for the rest."""

    __slots__ = ("_held", "_skip", "_stream", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special
        self._held: list[int] = []
        self._restart(before)

    def _restart(self, before: Sequence[int]) -> None:
        """Decoders treat a text's first token differently, so give them some whole text first."""
        context: list[int] = []
        most = 0 if self._tokenizer.byte_level else min(len(before), _CONTEXT_TOKENS)
        for count in range(1, most + 1):
            text = self._tokenizer.decode(before[-count:], self._skip)
            if text and BROKEN not in text:
                context = list(before[-count:])
                break
        self._stream = DecodeStream(context, self._skip)

    def step(self, token: int) -> str:
        tokenizer = self._tokenizer
        if tokenizer.byte_level and not self._held:
            if self._skip and token in tokenizer.special_ids:
                return ""
            if BROKEN not in (whole := tokenizer.token_text(token)):
                return whole
        try:
            text = self._stream.step(tokenizer.backend, token)
        except Exception:  # a stray byte has changed text already given; there is no narrower type
            self._held.append(token)
            return self.flush()
        if text is not None:
            self._held.clear()
            return text
        self._held.append(token)
        return self.flush() if len(self._held) == _MOST_HELD_TOKENS else ""

    def flush(self) -> str:
        """Give up waiting: bytes that make no character become U+FFFD."""
        held, self._held = self._held, []
        if not held:
            return ""
        self._restart(held)
        return self._tokenizer.decode(held, self._skip)


def pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[str]:
    """The text of `ids`, special tokens and all, without ever holding the whole of it."""
    stream = TextStream(tokenizer, (), skip_special=False)
    for start in range(0, len(ids), 256):
        yield "".join(map(stream.step, ids[start : start + 256]))
    yield stream.flush()


class StopSearch:
    """Finds the stop string that ends first, keeping only as much text as a match could span."""

    __slots__ = ("_keep", "_length", "_stops", "_tail", "_text")

    def __init__(self, text: TextStream, stops: Sequence[str]) -> None:
        self._text = text
        self._stops = stops
        self._keep = max(map(len, stops))
        self._tail = ""
        self._length = 0

    def step(self, token: int) -> tuple[str, int] | None:
        """A stop string that ends in this token's text, and where it starts in the whole text."""
        new = self._text.step(token)
        old = len(self._tail)
        window = self._tail + new
        origin = self._length - old
        self._tail = window[-self._keep :]
        self._length += len(new)
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := window.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if not matches:
            return None
        _, at, stop = min(matches)
        return stop, origin + at
