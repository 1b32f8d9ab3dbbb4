"""Log-probabilities, kept as the engine packed them until someone reads a row."""

from array import array
from typing import NamedTuple

from brim.engine.messages import Logprobs

FLOOR = -9999.0  # JSON has no infinity


class Score(NamedTuple):
    token: int
    logprob: float
    rank: int


class ScoreTable:
    """A row for each token: its own score, and those of the `top` likeliest."""

    __slots__ = ("_logprobs", "_ranks", "_tokens", "_width")

    def __init__(self, top: int) -> None:
        self._width = 1 + top
        self._tokens = array("i")
        self._logprobs = array("f")
        self._ranks = array("i")

    def __len__(self) -> int:
        return len(self._ranks)

    def extend(self, rows: Logprobs) -> None:
        self._tokens.frombytes(rows.tokens)
        self._logprobs.frombytes(rows.logprobs)
        self._ranks.frombytes(rows.ranks)

    def actual(self, row: int) -> Score:
        return self._score(row * self._width, self._ranks[row])

    def likeliest(self, row: int, count: int) -> list[Score]:
        return [self._score(row * self._width + rank, rank) for rank in range(1, count + 1)]

    def row(self, row: int, count: int) -> list[Score]:
        """The actual token, then the others among the `count` likeliest."""
        actual = self.actual(row)
        return [actual, *(s for s in self.likeliest(row, count) if s.token != actual.token)]

    def _score(self, at: int, rank: int) -> Score:
        return Score(self._tokens[at], max(FLOOR, self._logprobs[at]), rank)
