"""Which tokens a grammar allows next, from llguidance, within a fixed amount of memory.

The library cannot say how much a matcher holds, but each of its limits caps a part of that. So a
running sequence reserves some units, and its matcher's limits are in proportion. One that outgrows
them is built again with more. Building happens on a thread, while other sequences go on.
"""

import codecs
import time
from array import array
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from brim.engine.messages import Grammar
from brim.ops.buffers import ceil_div

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

UNIT_BYTES = 512 << 10
COMPILE_UNITS = 16  # no grammar may need more than these just to be compiled
_MOST_UNITS = 256
_UNIT_TOKENS = 512  # the parser keeps about 330 bytes for each token of dense JSON
_PATIENCE_S = 0.002  # most grammars are built sooner, which saves their sequence a step
# Every other sequence waits for a mask. Most take 0.03 ms, but an ambiguous grammar's keep growing.
_MASK_S = 0.005  # of processor time for each token, on average
_BURST_S = 0.25


def limits(units: int) -> dict[str, Any]:
    """A lexer's state takes about 1 KiB, a symbol 260 bytes, and a unit of fuel 16."""
    compiling = min(units, COMPILE_UNITS)
    return {
        "max_lexer_states": 256 * units,
        "max_grammar_size": 1000 * compiling,
        "initial_lexer_fuel": 20_000 * compiling,
        "max_items_in_row": 125 * compiling,
        "verbose_errors": False,
    }


def _without_merges(path: str) -> str:
    """They are most of a tokenizer.json, and serve only to encode."""
    parts = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    whole: dict[str, Any] = parts(Path(path).read_bytes().removeprefix(codecs.BOM_UTF8))
    if "merges" in (model := parts(whole["model"])):
        whole["model"] = model | {"merges": []}
    return msgspec.json.encode(whole).decode()


@lru_cache(1)
def _vocabulary(path: str, size: int, eos_ids: tuple[int, ...]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    # Tokens that a JSON string may hold are judged in two groups, and not one by one.
    slices = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']
    return LLTokenizer(_without_merges(path), size, list(eos_ids), slices)


def _build(grammar: Grammar, vocab_size: int, units: int, output: list[int]) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    vocabulary = _vocabulary(grammar.tokenizer, vocab_size, grammar.eos_ids)
    matcher = LLMatcher(
        vocabulary, grammar.text, log_level=0, limits=LLParserLimits(**limits(units))
    )
    matcher.consume_tokens(output)
    return matcher


class Guides:
    """What one engine's guides share: the thread, and the line for memory."""

    def __init__(self, vocab_size: int, wake: Callable[[], None]) -> None:
        self.vocab_size = vocab_size
        self.wake = wake  # from any thread: a guide that was not ready may be now
        self.used_units = 0
        self.line: deque[Guide] = deque()
        self.thread = ThreadPoolExecutor(1, "brim-grammar")


class Guide:
    """One sequence's place in its grammar. It holds memory only while the sequence runs."""

    def __init__(self, guides: Guides, grammar: Grammar, tokens: "array[int]") -> None:
        """`tokens` is the sequence's own array, which has only the prompt so far."""
        # For the next token, then for the one after each draft: a bit for each token of the
        # vocabulary. None is set if the grammar has failed.
        self.masks: list[bytes] = []
        self._guides, self._grammar, self._tokens = guides, grammar, tokens
        self._prompt_length = len(tokens)
        self._pool_units = grammar.pool_bytes // UNIT_BYTES
        self._units = 1
        self._foresees = True
        self._left_s = _BURST_S
        self._building: Future[LLMatcher] | None = None  # set while the units are held
        self._built_at = self._matched = 0  # lengths of `tokens`

    def ready(self) -> bool:
        """Whether `masks` are for the next token."""
        if self.masks and self._matched == len(self._tokens):
            return True
        if self._building is None and not self._begin():
            return False
        assert self._building is not None
        if not self._building.done():
            return False
        if self._building.exception():  # a tokenizer that the library cannot read
            return self._set(b"")
        matcher, started_s = self._building.result(), time.thread_time()
        matcher.consume_tokens(self._tokens[self._matched :].tolist())
        mask = matcher.compute_bitmask()
        self._left_s = min(self._left_s + _MASK_S, _BURST_S) - (time.thread_time() - started_s)
        if self._left_s < 0:
            return self._set(b"")
        most = min(self._pool_units, _MOST_UNITS)
        long = len(self._tokens) - self._prompt_length > _UNIT_TOKENS * self._units
        if not matcher.is_error() and not long:
            return self._set(mask)
        # Even with no more units, a new matcher has only the states that the output went through.
        if self._units == most and (long or self._built_at == len(self._tokens)):
            return self._set(b"")
        del matcher
        self.release()
        self._units = min(2 * self._units, most)
        return self.ready()

    def foresee(self, draft: list[int]) -> int:
        """Add the masks that follow as many of a draft's tokens as are allowed, and count those."""
        if not (self._foresees and self.ready() and draft and self._allows(draft[0])):
            return 0
        assert self._building is not None
        matcher, deadline_s = self._building.result(), time.thread_time() + _MASK_S
        for token in draft:
            if not self._allows(token) or time.thread_time() > deadline_s:
                break
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            self.masks.append(self._sized(mask))
        # Some grammars cannot roll back. `ready` builds a matcher again that has failed.
        self._foresees = not matcher.is_error() and matcher.rollback(len(self.masks) - 1)
        return len(self.masks) - 1

    def _allows(self, token: int) -> bool:
        allowed = self.masks[-1][token // 8] >> token % 8 & 1
        return bool(allowed) and token not in self._grammar.eos_ids

    def release(self) -> None:
        if self._building is not None:
            self._building.cancel()
            self._guides.used_units -= self._units
        elif self in self._guides.line:
            self._guides.line.remove(self)
        self._building, self.masks = None, []
        if self._guides.line:
            self._guides.wake()

    def _begin(self) -> bool:
        """First come, first served. Whoever waits holds nothing, so the others can finish."""
        guides = self._guides
        if self not in guides.line:
            guides.line.append(self)
        if guides.line[0] is not self or guides.used_units + self._units > self._pool_units:
            return False
        guides.line.popleft()
        guides.used_units += self._units
        self._built_at = self._matched = len(self._tokens)
        job = self._grammar, guides.vocab_size, self._units
        output = self._tokens[self._prompt_length :].tolist()
        self._building = guides.thread.submit(_build, *job, output)
        self._building.add_done_callback(lambda _: guides.wake())
        wait([self._building], timeout=_PATIENCE_S)
        return True

    def _set(self, mask: bytes) -> bool:
        self.masks, self._matched = [self._sized(mask)], len(self._tokens)
        return True

    def _sized(self, mask: bytes) -> bytes:
        size = 4 * ceil_div(self._guides.vocab_size, 32)
        return mask[:size].ljust(size, b"\0")
