"""One choice of one request, from its arrival until its last token."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import Literal

from brim.engine.blocks import chain_key
from brim.engine.grammar import Guide
from brim.engine.media import Picture
from brim.engine.messages import Pooling, Sampling
from brim.ops.parameters import Array

Finish = Literal["stop", "length", "error"]


@dataclass(eq=False, slots=True)
class Sequence:
    request: int
    index: int
    tokens: "array[int]"  # the prompt, then the output
    sampling: Sampling
    rank: tuple[int, ...]  # lower ranks run first and are preempted last
    seed: int = 0
    salt: bytes = b""
    arrived_s: float = 0.0
    pictures: list[Picture] = field(default_factory=list)
    positions: bytes = b""  # as in `Submit`
    position_shift: int = 0  # from an output token's place to its position
    guide: Guide | None = None
    adapter: int = 0  # these four as in `Submit`
    second: int = 0
    pooling: Pooling | None = None
    mel: bytes = b""
    heard: int = 0  # positions before the prompt that hold `mel`, encoded. They count as its tokens
    hands_over: bool = False  # whether its prompt goes to another server, or comes from one
    prompt_length: int = field(init=False)
    scored_stop: int = field(init=False)

    scheduled: int = 0  # positions whose keys and values the steps launched so far will store
    pending: int = 0  # launched steps that will each add to `tokens`
    scored: int = 0  # from here to `scored_stop`, scores or vectors are wanted of later steps
    drafts: list[int] = field(default_factory=list)  # guesses at the next tokens, to be checked
    stalled: bool = False  # it may have a seat and blocks, but another thread is filling those
    ended: bool = False

    # What it has only while it runs.
    seat: int = -1
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)
    published: int = 0
    mask: bytes = b""  # of `allowed_token_ids`
    draw: bytes = b""  # the fields of its `Draw` that never change
    listens: bool = False  # whether its next step must first encode `mel`

    cached_tokens: int | None = None  # set when it first runs
    queued_s: float = 0.0
    total: "Array | None" = None  # of its vectors so far, if their mean is wanted

    def __post_init__(self) -> None:
        length = self.prompt_length = len(self.tokens)
        self.scored, self.scored_stop = self.heard, length - 1
        if self.pooling:
            self.scored = length - 1 if self.pooling == "LAST" else 0
            self.scored_stop = 1 if self.pooling == "CLS" else length
        elif self.index or self.sampling.prompt_logprobs is None:
            self.scored = length - 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def reusable(self) -> int:
        """How many positions may come from the cache: those whose logits are not needed."""
        return self.scored if self.scored < self.scored_stop else len(self.tokens) - 1

    @property
    def due(self) -> int:
        """How many positions could be computed now.

        The next token's position may be launched before that token is known, since the device
        has it, unless the host must see it first or it will be the last.
        """
        if self.stalled:
            return 0
        unscheduled = len(self.tokens) + self.pending + len(self.drafts) - self.scheduled
        if self.guide:  # The prompt is computed while its grammar compiles, but for the last token.
            return 0 if self.pending else unscheduled - (not self.guide.ready())
        if self.pending:
            sampling, made = self.sampling, self.generated + self.pending
            closes = sampling.thinking and sampling.thinking.at == made
            if self.drafts or sampling.bad_words or closes or made >= sampling.max_tokens:
                return 0
        return unscheduled

    def output(self, start: int, stop: int) -> list[int]:
        """Some of the tokens that it has generated, as if its drafts were right."""
        start, stop = self.prompt_length + max(start, 0), self.prompt_length + stop
        known = len(self.tokens)
        drafted = self.drafts[max(start - known, 0) : max(stop - known, 0)]
        return self.tokens[start:stop].tolist() + drafted

    def key(self, block: int, block_size: int) -> bytes:
        for i in range(len(self.keys), block + 1):
            tokens = self.tokens[i * block_size : (i + 1) * block_size].tobytes()
            extras = map(self._describe, self.pictures_in(i * block_size, (i + 1) * block_size))
            previous = self.keys[-1] if i else chain_key(b"", b"", self.salt)
            self.keys.append(chain_key(previous, tokens, b"".join(extras)))
        return self.keys[block]

    def _describe(self, picture: Picture) -> bytes:
        """Its pixels, its place and, since a video's timing moves it, its first position."""
        start, size = picture.media.start, len(self.positions) // self.prompt_length
        position = self.positions[start * size : (start + 1) * size]
        return picture.media.key + start.to_bytes(4, "little") + position

    def pictures_in(self, start: int, stop: int) -> list[Picture]:
        later = self.pictures[bisect_right(self.pictures, start, key=attrgetter("stop")) :]
        return list(takewhile(lambda picture: picture.media.start < stop, later))

    def append(self, token: int) -> Finish | None:
        if token < 0:
            return "error"
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            return "stop"
        full = len(self.tokens) - self.prompt_length >= self.sampling.max_tokens
        return "length" if full else None
