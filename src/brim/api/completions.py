"""POST /v1/completions"""

from collections.abc import Iterator
from itertools import chain
from typing import cast

from brim.api import lazy
from brim.api.fields import several_inputs, with_refused_fields
from brim.api.openai import OpenAIBody, OpenAIReply, whole_text
from brim.api.routes import Headers, Json, Post, Site
from brim.errors import RequestError
from brim.frontend.generation import Choice, Reader
from brim.outputs.scores import ScoreTable
from brim.outputs.text import TextStream


class CompletionRequest(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]] | None = None
    logprobs: int | None = None
    add_special_tokens: bool = True


class _Offsets:
    """Where each token in turn starts in the text. The parts of a character share its place."""

    def __init__(self, text: TextStream) -> None:
        self._text, self._length = text, 0

    def of(self, token: int) -> int:
        start = self._length
        self._length += len(self._text.step(token))
        return start


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, site: Site, body: CompletionRequest, headers: Headers) -> None:
        super().__init__(site, body, headers, site.door.check_logprobs("logprobs", body.logprobs))
        self._echo = bool(body.echo)
        self._offsets: dict[int, _Offsets] = {}  # of each streamed choice
        if body.max_tokens is None:
            body.max_tokens = min(16, site.door.context)
        if self._echo and self.logprobs is not None:
            body.prompt_logprobs = max(self.logprobs, self.prompt_logprobs or 0)
        if not body.prompt:
            raise RequestError("`prompt` must not be empty.", "prompt")
        self.request = site.door.prepare(
            several_inputs(body.prompt, "prompt"),
            body,
            add_special_tokens=body.add_special_tokens,
            logprobs=self.logprobs,
            echo=self._echo,
        )

    def whole_choice(self, choice: Choice) -> Json:
        group, end = choice.group, len(choice.tokens)
        start = -len(group.prompt.ids) if self._echo else 0
        return {
            "text": whole_text(choice, group.prompt_text() if self._echo else None),
            "logprobs": self._scores(choice, range(start, end)),
            **self.choice_fields(choice, 0, end, done=True),
            **self.prompt_fields(group),
        }

    def opening_chunks(self, choice: Choice) -> Iterator[Json]:
        group = choice.group
        if self._echo:
            content = {
                "text": lazy.LongText(group.prompt_text()),
                "logprobs": self._scores(choice, range(-len(group.prompt.ids), 0)),
                **self.choice_fields(choice, 0, 0, done=False),
                **self.prompt_fields(group),
            }
            yield self.chunk(choice, content)

    def delta(self, reader: Reader, start: int, text: str) -> Json:
        choice, end = reader.choice, reader.position
        content = self.choice_fields(choice, start, end, reader.done)
        content["text"] = text
        content["logprobs"] = self._scores(choice, range(start, end))
        if start == 0 and not self._echo:
            content |= self.prompt_fields(choice.group)
        return content

    def plain_delta(self) -> Json:
        return {"text": lazy.BLANK}

    def _scores(self, choice: Choice, places: range) -> Json | None:
        """`places` count from the first new token, so the prompt's are negative."""
        top, prompt = self.logprobs, choice.group.prompt.ids
        if top is None:
            return None

        def token(at: int) -> int:
            return prompt[at] if at < 0 else choice.tokens[at]

        def source(at: int) -> tuple[ScoreTable, int]:
            table = choice.group.scores if at < 0 else choice.scores
            return cast(ScoreTable, table), at + len(prompt) - 1 if at < 0 else at

        def logprob(at: int) -> float | None:
            table, row = source(at)
            return None if row < 0 else table.actual(row).logprob

        def alternatives(at: int) -> dict[str, float] | None:
            table, row = source(at)
            if row < 0:
                return None
            named: dict[str, float] = {}  # parts of characters share a name: the best one has it
            for score in chain(table.likeliest(row, top), [table.actual(row)]):
                named.setdefault(self.token_name(score.token), score.logprob)
            return named

        known = self._offsets.get(choice.index)
        counter = known or _Offsets(TextStream(self.tokenizer, () if self._echo else prompt, False))
        if self.stream:
            self._offsets[choice.index] = counter
        offsets, short = (counter.of(token(at)) for at in places), len(places) <= lazy.SHORT
        return {
            "text_offset": list(offsets) if short else lazy.LongNumbers(offsets),
            "token_logprobs": lazy.rows(logprob, places),
            "tokens": lazy.rows(lambda at: self.token_name(token(at)), places),
            "top_logprobs": lazy.rows(alternatives, places),
        }


ROUTES = [
    Post(
        "/v1/completions",
        "Continue a prompt.",
        with_refused_fields(CompletionRequest),
        CompletionReply,
        generates=True,
    )
]
