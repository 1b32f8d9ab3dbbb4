"""JSON written piece by piece, so that an answer of any size needs only a few KiB at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
encode = msgspec.json.Encoder().encode

BLANK = msgspec.Raw(b"\0")  # see `pattern`
DONE = b"data: [DONE]\n\n"
SHORT = 8  # so few rows are quicker to make at once
_TEXT_PIECE_CHARS = 4096


class Long:
    """A value that is made while it is written. It may lie anywhere in dicts and lists."""

    def pieces(self) -> Iterator[bytes]:
        raise NotImplementedError


class LongList(Long):
    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def pieces(self) -> Iterator[bytes]:
        opening = b"["
        for item in self._items:
            yield opening
            yield from pieces(item)
            opening = b","
        yield b"]" if opening == b"," else b"[]"


class LongNumbers(Long):
    def __init__(self, numbers: Iterable[float | None]) -> None:
        self._numbers = iter(numbers)

    def pieces(self) -> Iterator[bytes]:
        opening = b"["
        while batch := list(islice(self._numbers, 128)):
            yield opening + encode(batch)[1:-1]
            opening = b","
        yield b"]" if opening == b"," else b"[]"


class LongText(Long):
    def __init__(self, *parts: Iterable[str]) -> None:
        self._parts = parts

    def pieces(self) -> Iterator[bytes]:
        yield b'"'
        for part in self._parts:
            for text in part:
                for at in range(0, len(text), _TEXT_PIECE_CHARS):
                    yield encode(text[at : at + _TEXT_PIECE_CHARS])[1:-1]
        yield b'"'


class LongJson(Long):
    """Text that is known to be JSON."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = texts

    def pieces(self) -> Iterator[bytes]:
        return map(str.encode, self._texts)


def rows(make: Callable[[T], Any], keys: Sequence[T]) -> list[Any] | Long:
    return list(map(make, keys)) if len(keys) <= SHORT else LongList(map(make, keys))


def numbers(values: Sequence[float], short: int = 128) -> list[float] | Long:
    return list(values) if len(values) <= short else LongNumbers(values)


def pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, Long):
        yield from value.pieces()
        return
    try:
        whole = encode(value)
    except TypeError:  # something in it is long
        if not isinstance(value, dict | list):
            raise
    else:
        yield whole
        return
    if isinstance(value, list):
        yield from LongList(value).pieces()
        return
    opening = b"{"
    for key, item in value.items():
        yield b"%b%b:" % (opening, encode(key))
        yield from pieces(item)
        opening = b","
    yield b"}"


def event(value: Any, name: str = "") -> Iterable[bytes]:
    """A server-sent event."""
    head = b"event: %b\ndata: " % name.encode() if name else b"data: "
    try:
        return (b"%b%b\n\n" % (head, encode(value)),)
    except TypeError:
        return chain([head], pieces(value), [b"\n\n"])


def pattern(value: Any, name: str = "") -> bytes:
    """An event to repeat, with `%` putting JSON in place of each `BLANK`: cheaper than dicts."""
    return b"".join(event(value, name)).replace(b"%", b"%%").replace(b"\0", b"%b")
