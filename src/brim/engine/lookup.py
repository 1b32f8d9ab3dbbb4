"""Drafts by n-gram: what followed a sequence's last tokens where they came earlier in it."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, cycle, islice

import numpy as np

from brim.engine.runner import Launched
from brim.engine.sequence import Sequence

# That a match of 1, 2-3, 4-7, 8-15, 16-31 or more tokens goes on, until a sequence shows its own.
_USUAL_CHANCES = 0.15, 0.6, 0.8, 0.9, 0.93, 0.96
_LEARNING = 0.1
_LEAST_COPY = 3  # tokens. A shorter match is taken for chance
_LEAST_CHANCE = 0.2  # a draft's first row was measured at 0.15 of a step, and later ones at 0.02
_RAREST_SEARCH = 12  # tokens between searches, when rows are so dear that only long matches pay


def _grade(length: int) -> int:
    return min(length.bit_length(), len(_USUAL_CHANCES)) - 1


def find_match(tokens: "array[int]", longest: int, resume: int) -> tuple[int, int]:
    """Where the longest earlier copy of the last tokens stops, and its length.

    Answers go through their source in order. So of equals, the first from `resume` on wins, or else
    the first of all.
    """
    values = np.frombuffer(tokens, np.int32)
    places = (values[:-1] == tokens[-1]).nonzero()[0]
    if not len(places):
        return 0, 0
    length = 1
    while length < longest and len(places) > 1:
        longer = places[values[places - length] == tokens[~length]]
        if not len(longer) or longer[-1] < length:
            break
        places, length = longer[longer >= length], length + 1
    last = int(places[places.searchsorted(resume - 1) % len(places)])
    while length < longest and length <= last and tokens[last - length] == tokens[~length]:
        length += 1
    return last + 1, length


@dataclass(slots=True)
class _Match:
    """The `length` tokens before `source` are also those before `seen`."""

    seen: int = 0
    source: int = 0
    length: int = 0
    resume: int = 0  # where the last copy left its source
    chances: list[float] = field(default_factory=lambda: list(_USUAL_CHANCES))

    def follow(self, tokens: "array[int]") -> None:
        """Each new token shows whether a draft would have been right, even if none was made."""
        while self.length and self.seen < len(tokens):
            right, grade = tokens[self.seen] == tokens[self.source], _grade(self.length)
            self.chances[grade] += _LEARNING * (right - self.chances[grade])
            if self.length >= _LEAST_COPY:
                self.resume = self.source
            self.seen, self.source = self.seen + 1, self.source + 1
            self.length = self.length + 1 if right else 0


class Lookup:
    lockstep = False

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._matches: defaultdict[Sequence, _Match] = defaultdict(_Match)

    def learn(self, step: Launched) -> None:
        """A match catches up when it is asked for its chances."""

    def chances(self, sequence: Sequence, price: float) -> Iterable[float]:
        match, tokens = self._matches[sequence], sequence.tokens
        match.follow(tokens)
        pause = _RAREST_SEARCH * min(price, 1) if price > _LEAST_CHANCE else 0
        if not match.length and len(tokens) - match.seen >= pause:
            match.source, match.length = find_match(tokens, self._longest, match.resume)
            match.seen = len(tokens)
        least = max(price, _LEAST_CHANCE)
        if match.length < self._shortest or match.chances[_grade(match.length)] <= least:
            return ()
        return (match.chances[_grade(length)] for length in count(match.length))

    def drafts(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._copy(sequence, size) for sequence, size in counts.items()}

    def _copy(self, sequence: Sequence, size: int) -> list[int]:
        """A match that runs into its own copy repeats."""
        source = self._matches[sequence].source
        return list(islice(cycle(sequence.tokens[source : source + size]), size))

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)
