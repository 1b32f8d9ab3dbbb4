"""A request in flight. The engine's side appends ids and scores; the reader's side makes text.

The two never wait for each other, so a slow reader holds a few bytes a token and stalls nobody.
"""

import asyncio
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from brim.engine.messages import Output
from brim.errors import RequestError
from brim.frontend.params import Prompt, Request
from brim.inputs.tokenizer import Tokenizer
from brim.outputs.scores import ScoreTable
from brim.outputs.text import StopSearch, TextStream, pieces


class Choice:
    """One of a prompt's `n` continuations."""

    __slots__ = (
        "_search",
        "ends_with_stop_token",
        "finish_reason",
        "first_token_s",
        "group",
        "index",
        "last_token_s",
        "pooled",
        "scores",
        "stop_reason",
        "text_length",
        "tokens",
    )

    def __init__(self, group: "Group", index: int) -> None:
        self.group = group
        self.index = index  # among all the choices of the request
        self.tokens = array("i")
        top = group.prompt.sampling.logprobs
        self.scores = None if top is None else ScoreTable(top)
        self.pooled = b""  # a pooling model's rows
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.ends_with_stop_token = False
        self.text_length: int | None = None  # where a stop string cuts the text
        self.first_token_s = self.last_token_s = 0.0
        stops = group.request.stop
        self._search = StopSearch(group.text_stream(), list(stops)) if stops else None

    def add(self, output: Output) -> None:
        self.tokens.fromlist(output.tokens)
        if output.logprobs is not None and self.scores is not None:
            self.scores.extend(output.logprobs)
        self.finish_reason = output.finish
        if output.finish == "stop":
            self.ends_with_stop_token = True
            if self.tokens[-1] != self.group.request.silent_stop_id:
                self.stop_reason = self.tokens[-1]
        if self._search is not None:
            self._look_for_stop(self._search, len(self.tokens) - len(output.tokens))

    def _look_for_stop(self, search: StopSearch, start: int) -> None:
        for at in range(start, self.text_tokens):
            found = search.step(self.tokens[at])
            if found and at >= self.group.prompt.sampling.min_tokens:
                stop, position = found
                del self.tokens[at + 1 :]
                self.finish_reason, self.stop_reason = "stop", stop
                self.ends_with_stop_token = False
                self.text_length = position + (len(stop) if self.group.request.include_stop else 0)
                return

    def refuse_if_aborted(self) -> None:
        """For an answer that has no way to say that a part is missing."""
        if self.finish_reason == "abort":
            raise RequestError("The request was aborted.", status=503)

    @property
    def text_tokens(self) -> int:
        """How many of the tokens are shown as text."""
        hidden = self.ends_with_stop_token and not self.group.request.include_stop
        return len(self.tokens) - hidden


class Group:
    """One prompt of a request, which is one request to the engine."""

    __slots__ = ("cached_tokens", "prompt", "queued_s", "request", "scores", "started", "tokenizer")

    def __init__(self, request: Request, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self.request = request
        self.prompt = prompt
        self.tokenizer = tokenizer
        top = prompt.sampling.prompt_logprobs
        self.scores = None if top is None else ScoreTable(top)  # row 0 is for token 1
        self.started = False  # whether a token has come
        self.cached_tokens = 0
        self.queued_s = 0.0

    @property
    def scored(self) -> bool:
        return self.scores is None or len(self.scores) >= len(self.prompt.ids) - 1

    def text_stream(self) -> TextStream:
        return TextStream(self.tokenizer, self.prompt.ids, self.request.skip_special_tokens)

    def prompt_text(self) -> Iterator[str]:
        if self.prompt.text is not None:
            return iter([self.prompt.text])
        return pieces(self.tokenizer, self.prompt.ids)


class Reader:
    """Goes through a choice once, from its first token, as far as there is to go."""

    __slots__ = ("_held", "_hold", "_sent", "_stream", "choice", "done", "position")

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.position = 0  # tokens read
        self.done = False
        self._stream = choice.group.text_stream()
        request = choice.group.request
        # This much of an unfinished text could yet turn out to begin a stop string.
        self._hold = 0 if request.include_stop else max(map(len, request.stop), default=1) - 1
        self._held = ""
        self._sent = 0

    @property
    def behind(self) -> bool:
        """Whether there are tokens, or an ending, that have not been read."""
        choice = self.choice
        return not self.done and (self.position < len(choice.tokens) or bool(choice.finish_reason))

    def read(self, most_tokens: int) -> str:
        choice, start = self.choice, self.position
        if len(choice.tokens) == start + 1 and not (choice.finish_reason or self._hold):
            self.position = start + 1  # a stream that keeps up: the same as below, but quicker
            text = self._stream.step(choice.tokens[start])
            self._sent += len(text)
            return text
        self.position = end = min(len(choice.tokens), start + most_tokens)
        if choice.finish_reason is not None and end == len(choice.tokens):
            self.done, end = True, choice.text_tokens
        text = self._held + "".join(map(self._stream.step, choice.tokens[start:end]))
        if self.done:
            text += self._stream.flush()
        if choice.text_length is not None:
            text, self._held = text[: choice.text_length - self._sent], ""
        elif self._hold and not self.done:
            text, self._held = text[: -self._hold], text[-self._hold :]
        self._sent += len(text)
        return text

    def rest(self) -> Iterator[str]:
        """The text of a finished choice, in pieces."""
        while not self.done:
            yield self.read(256)


Relay = Callable[[Iterable[Choice]], bool]


class Generation:
    """All the choices of one request. Index = prompt number * n + sample."""

    def __init__(self, request: Request, tokenizer: Tokenizer, arrival_s: float) -> None:
        self.request = request
        self.arrival_s = arrival_s
        self._tokenizer = tokenizer
        self.groups: list[Group] = []
        self.choices: list[Choice] = []
        self.unfinished = 0
        self.engine_ids: list[int] = []
        self.held = ExitStack()  # aborts what is unfinished, and gives back what it was charged
        self._changed: dict[Choice, None] = {}  # an ordered set
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._relay: Relay | None = None

    def add(self, prompt: Prompt) -> list[Choice]:
        self.groups.append(group := Group(self.request, prompt, self._tokenizer))
        choices = [Choice(group, len(self.choices) + at) for at in range(self.request.n)]
        self.choices += choices
        self.unfinished += len(choices)
        return choices

    def open(self) -> None:
        """It stays unfinished until `close`, since more prompts may be added."""
        self.unfinished += 1

    def close(self) -> None:
        self.unfinished -= 1
        self._wake()

    def notify(self, choice: Choice) -> None:
        if self._relay and self._waiter and not self._changed:
            self._waiter.get_loop().call_soon(self._pass_on)  # after all the reports that have come
        self._changed[choice] = None
        if not self.unfinished:
            self._wake()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def take_changes(self) -> Iterable[Choice]:
        """The choices that have grown since the last call."""
        changed, self._changed = self._changed, {}
        return changed

    async def follow(self, relay: Relay) -> None:
        """Give `relay` the choices as they grow, until it says False or they have all finished.

        The loop calls it directly, which is cheaper than waking this task for every token.
        """
        self._relay = relay
        try:
            self._pass_on()
            await self._wait(lambda: self._relay is None)
        finally:
            self._relay = None

    def _pass_on(self) -> None:
        if not (self._relay and self._changed and self.unfinished) or self._error:
            return
        try:
            if not self._relay(self.take_changes()):
                self._relay = None
                self._wake()
        except Exception as error:
            self.fail(error)

    async def finished(self) -> None:
        await self._wait(lambda: False)

    async def _wait(self, enough: Callable[[], bool]) -> None:
        while self.unfinished and self._error is None and not enough():
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error is not None:
            raise self._error
