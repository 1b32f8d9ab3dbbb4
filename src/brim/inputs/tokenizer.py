"""Text to token ids and back, in bounded memory however long the text."""

import hashlib
import os
import re
import threading
import unicodedata
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from brim.errors import RequestError, SetupError
from brim.weights.files import ModelFiles

BROKEN = "\ufffd"  # what decoding gives for part of a character

_PIECE_CHARS = 2048
_KEYED_CHARS = _PIECE_CHARS + 128  # a piece is kept under this much text, from its start
_ENTRY_BYTES = 512  # what a kept piece takes beside its ids
_LONGEST_PIECE_BYTES = 16384
_CONTEXT_CHARS = 64
_WORD_END = re.compile(r"(?<=\w)\W")
_INSIDE_WORDS = "Mn", "Mc", "Me", "Cf"  # accents, vowel signs and joiners, which `\W` matches
# A byte-level vocabulary spells printable bytes as themselves, and the rest in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNSPELL = dict(enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)), start=0x100))


class Frame(NamedTuple):
    """The special tokens that go with one text, or with a pair."""

    around: list[list[int]]  # before, between and after
    typed: bool  # whether the second text has a token type of its own


class _Piece(NamedTuple):
    ids: "array[int]"
    chars: int
    next_skipped: int  # the tokens of its last characters, which are the next piece's context


class PieceCache:
    """The pieces last used, so that a conversation's history is not tokenized at every turn."""

    def __init__(self, size_bytes: int = 0) -> None:
        self._free_bytes = size_bytes
        self._pieces: OrderedDict[bytes, _Piece] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> _Piece | None:
        with self._lock:
            if piece := self._pieces.get(key):
                self._pieces.move_to_end(key)
            return piece

    def put(self, key: bytes, piece: _Piece) -> None:
        with self._lock:
            if self._pieces.setdefault(key, piece) is piece:
                self._free_bytes -= _ENTRY_BYTES + 4 * len(piece.ids)
            while self._free_bytes < 0:
                _, oldest = self._pieces.popitem(last=False)
                self._free_bytes += _ENTRY_BYTES + 4 * len(oldest.ids)


class Tokenizer:
    """`config` is tokenizer_config.json. With no `backend`, ids go in and no text comes out."""

    def __init__(self, backend: tokenizers.Tokenizer | None, config: dict[str, Any]) -> None:
        self.config = config
        self.absent = backend is None
        self.backend = backend or tokenizers.Tokenizer(tokenizers.models.BPE())
        self.backend.no_truncation()
        self.backend.no_padding()
        if isinstance(self.backend.model, tokenizers.models.BPE):
            # Its cache of words could be made to hold 80 MiB, and saves under 0.1 us a character.
            self.backend.model._resize_cache(0)
        named = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token")
        }
        self.special_tokens = {name: text for name, text in named.items() if isinstance(text, str)}
        self.eos_id: int | None = self.backend.token_to_id(self.special_tokens.get("eos_token", ""))
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(number for number, token in added.items() if token.special)
        # If so, a token of whole characters reads the same wherever it stands.
        self.byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)
        self._frames = {count: self._find_frame(count) for count in (1, 2)}
        self.cache = PieceCache()
        self.token_text = lru_cache(2048)(self._token_text)

    def _find_frame(self, texts: int) -> Frame:
        sample = self.backend.encode("a", "a" if texts == 2 else None)
        around: list[list[int]] = [[] for _ in range(texts + 1)]
        after = 0
        for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                around[after].append(token)
            else:
                after = text + 1
        return Frame(around, typed=any(sample.type_ids) and any(around))

    def frame(self, texts: int, add_special_tokens: bool) -> Frame:
        return self._frames[texts] if add_special_tokens else Frame([[]] * (texts + 1), False)

    @classmethod
    def load(cls, files: ModelFiles) -> "Tokenizer":
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
        if (backend := files.read("tokenizer.json", _parse)) is None:
            raise SetupError(
                "There is no tokenizer.json with the model. Name a folder or model that has one "
                "with --tokenizer, or serve token ids alone with --skip-tokenizer-init."
            )
        config = files.json("tokenizer_config.json") or {}
        if "added_tokens_decoder" not in config:
            config = config | (files.json("special_tokens_map.json") or {})
        listed = config.get("added_tokens_decoder", {})
        added = [listed[key] for key in sorted(listed, key=int)]
        missing = [token for token in added if backend.token_to_id(token["content"]) is None]
        backend.add_tokens([tokenizers.AddedToken(**token) for token in missing])
        return cls(backend, config)

    def require(self) -> None:
        if self.absent:
            raise RequestError("Text needs a tokenizer, and --skip-tokenizer-init is on.")

    def encode(
        self, text: str, add_special_tokens: bool, salt: str | None = None
    ) -> Iterator[Sequence[int]]:
        """The ids, a run at a time, so that a caller can stop when it has seen too many.

        The library needs over 100 bytes for each byte of text, so long texts are cut where the
        cut changes no token, and each piece is encoded after a little of what came before it.
        With a `salt`, pieces are kept for later texts that begin alike and have the same one.
        """
        self.require()
        opening, closing = self.frame(1, add_special_tokens).around
        yield opening
        start = skipped = 0
        while start < len(text):
            piece = self._piece(text, start, skipped, salt)
            yield piece.ids
            start, skipped = start + piece.chars, piece.next_skipped
        yield closing

    def _piece(self, text: str, start: int, skipped: int, salt: str | None) -> _Piece:
        """The first `skipped` tokens are those of the context before `start`."""
        first, horizon = start - _CONTEXT_CHARS if skipped else start, start + _KEYED_CHARS
        key = b""
        if salt is not None and horizon <= len(text):
            named = f"{len(salt)} {skipped} {salt}{text[first:horizon]}"
            key = hashlib.sha256(named.encode(errors="surrogatepass")).digest()
            if known := self.cache.get(key):
                return known
        end, next_skipped = self._cut(text, start)
        piece = _Piece(array("i", self._ids(text[first:end])[skipped:]), end - start, next_skipped)
        if key and end + _CONTEXT_CHARS <= horizon:  # so nothing past the key has played a part
            self.cache.put(key, piece)
        return piece

    def encode_all(self, text: str, add_special_tokens: bool = False) -> "array[int]":
        return array("i", chain.from_iterable(self.encode(text, add_special_tokens)))

    def _cut(self, text: str, start: int) -> tuple[int, int]:
        """Where the piece from `start` ends, and how many tokens the next one's context has."""
        if len(text) <= start + _PIECE_CHARS:
            return len(text), 0
        plain = text[start : start + _LONGEST_PIECE_BYTES].isascii()
        last = start + _LONGEST_PIECE_BYTES // (1 if plain else 4)
        found = _WORD_END.finditer(text, start + _PIECE_CHARS, last)
        words = (it.start() for it in found if unicodedata.category(it[0]) not in _INSIDE_WORDS)
        anywhere = range(last, last - _CONTEXT_CHARS, -1) if last < len(text) else ()
        for end in chain(islice(words, 32), anywhere):
            before = self._ids(text[end - _CONTEXT_CHARS : end])
            across = self._ids(text[end - _CONTEXT_CHARS : end + _CONTEXT_CHARS])
            if across[: len(before)] == before:
                return end, len(before)
        return min(last, len(text)), 0

    def _ids(self, text: str) -> list[int]:
        try:  # Unlike `encode`, this lets other threads run.
            [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=False)
        except TypeError:
            raise RequestError("The text is not valid Unicode: it has a lone surrogate.") from None
        return encoding.ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(list(ids), skip_special_tokens)

    def _token_text(self, token: int) -> str:
        """One token as it reads in mid-text: some decoders drop the first one's leading space."""
        alone = self.decode([token])
        if self.byte_level or BROKEN in alone:
            return alone
        return self.decode([token, token])[len(alone) :]

    def token_bytes(self, token: int) -> bytes:
        """The token's UTF-8, which may be only part of a character."""
        text = self.token_text(token)
        if BROKEN in text:
            spelling = self.backend.id_to_token(token) or ""
            if byte := re.fullmatch(r"<0x(\w\w)>", spelling):
                return bytes.fromhex(byte[1])
            if BROKEN not in spelling:
                return spelling.translate(_UNSPELL).encode("latin-1", "replace")
        return text.encode()


def _parse(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{path} is not a tokenizer: {error}.") from None
