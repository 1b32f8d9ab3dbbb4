"""What the answers of OpenAI's completions and chat have in common, with vLLM's additions."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from msgspec import Struct

from brim.api import lazy
from brim.api.fields import GenerationBody, read_common_fields
from brim.api.routes import Headers, Json, Reply, Site
from brim.errors import RequestError
from brim.frontend.generation import Choice, Generation, Group, Reader
from brim.outputs.scores import Score


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(GenerationBody, kw_only=True):
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, site: Site, body: OpenAIBody, headers: Headers, logprobs: int | None
    ) -> None:
        """Subclasses set `request`."""
        options, name = site.options, read_common_fields(site, body, headers)
        self.stream = bool(body.stream)
        if body.stream_options is not None and not self.stream:
            raise RequestError("`stream_options` needs `stream` to be true.", "stream_options")
        if body.prompt_logprobs and self.stream:
            raise RequestError("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")

        self.tokenizer = site.door.tokenizer
        self.logprobs = logprobs
        self.prompt_logprobs = site.door.check_logprobs("prompt_logprobs", body.prompt_logprobs)
        self.token_ids = bool(body.return_token_ids)
        as_ids = body.return_tokens_as_token_ids
        self._name_by_id = options.return_tokens_as_token_ids if as_ids is None else as_ids
        asked, forced = body.stream_options or StreamOptions(), options.enable_force_include_usage
        self._last_usage = forced or asked.include_usage
        self._every_usage = forced or (asked.include_usage and asked.continuous_usage_stats)
        self._cache_details = options.enable_prompt_tokens_details
        self.head = {
            "id": f"{self.id_prefix}-{name}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": site.model_name(body.model),
        }
        self._readers: dict[int, Reader] = {}
        self._pattern = b""  # of the first choice's chunks, if they differ only in their text

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def opening_chunks(self, choice: Choice) -> Iterator[Json]:
        """What a stream says of a choice before its first token's text."""

    @abstractmethod
    def delta(self, reader: Reader, start: int, text: str) -> Json | None:
        """A chunk's choice, if any, for the tokens from `start` up to the reader's position."""

    def plain_delta(self) -> Json | None:
        """What `delta` adds to `choice_fields` in mid-answer, if it has a `BLANK` for the text."""
        return None

    def whole(self, generation: Generation) -> Json:
        choices = lazy.rows(self.whole_choice, generation.choices)
        usage = self._total_usage(generation)
        return self.head | {"choices": choices, "usage": usage, "kv_transfer_params": None}

    def events(self, changed: Iterable[Choice]) -> Iterator[bytes]:
        most_tokens = 64 if self.logprobs is None else lazy.SHORT
        for choice in changed:
            reader = self._readers.get(choice.index)
            if reader is None:
                if not choice.group.scored:
                    continue
                reader = self._readers[choice.index] = Reader(choice)
                for chunk in self.opening_chunks(choice):
                    yield from lazy.event(chunk)
            while reader.behind:
                start = reader.position
                if self._pattern and not (choice.index or choice.finish_reason):
                    yield self._pattern % lazy.encode(reader.read(most_tokens))
                    continue
                text = reader.read(most_tokens)
                if delta := self.delta(reader, start, text):
                    yield from lazy.event(self.chunk(choice, delta, reader.position))
                if not (start or choice.index or reader.done):
                    self._pattern = self._pattern_of(choice)

    def _pattern_of(self, choice: Choice) -> bytes:
        """A chunk with a blank for its text, or nothing if other fields change too."""
        delta = self.plain_delta()
        if not delta or self.logprobs is not None or self.token_ids or self._every_usage:
            return b""
        fields = self.choice_fields(choice, 0, 0, done=False)
        return lazy.pattern(self.chunk(choice, fields | delta | {"logprobs": None}))

    def chunk(self, choice: Choice, content: Json, tokens: int = 0) -> Json:
        chunk = self.head | {"choices": [content]}
        if self._every_usage:
            chunk["usage"] = token_usage(len(choice.group.prompt.ids), tokens)
        return chunk

    def last_events(self, generation: Generation) -> Iterator[bytes]:
        if self._last_usage:
            yield from lazy.event(
                self.head | {"choices": [], "usage": self._total_usage(generation)}
            )
        yield lazy.DONE

    def _total_usage(self, generation: Generation) -> Json:
        made = sum(len(choice.tokens) for choice in generation.choices)
        details = None
        if self._cache_details:
            details = {"cached_tokens": sum(group.cached_tokens for group in generation.groups)}
        return token_usage(self.request.prompt_tokens, made) | {"prompt_tokens_details": details}

    def token_name(self, token: int) -> str:
        by_id = self._name_by_id or self.tokenizer.absent
        return f"token_id:{token}" if by_id else self.tokenizer.token_text(token)

    def choice_fields(self, choice: Choice, start: int, end: int, done: bool) -> Json:
        return {
            "index": choice.index,
            "finish_reason": choice.finish_reason if done else None,
            "stop_reason": choice.stop_reason if done else None,
            "token_ids": lazy.numbers(choice.tokens[start:end]) if self.token_ids else None,
        }

    def scored_fields(self, choice: Choice, start: int, end: int, done: bool) -> Json:
        """With log-probabilities as chat has them."""
        fields = self.choice_fields(choice, start, end, done)
        fields["logprobs"] = self._token_scores(choice, range(start, end))
        return fields

    def _token_scores(self, choice: Choice, places: range) -> Json | None:
        table, top = choice.scores, self.logprobs
        if table is None or top is None:
            return None

        def entry(score: Score) -> Json:
            return {
                "token": self.token_name(score.token),
                "logprob": score.logprob,
                "bytes": list(self.tokenizer.token_bytes(score.token)),
            }

        def row(at: int) -> Json:
            scores = table.row(at, top)
            return entry(scores[0]) | {"top_logprobs": list(map(entry, scores[:top]))}

        return {"content": lazy.rows(row, places)}

    def prompt_fields(self, group: Group) -> Json:
        ids, table, top = group.prompt.ids, group.scores, self.prompt_logprobs
        scores = None
        if top is not None and table is not None:

            def row(at: int) -> dict[int, Json] | None:
                if at == 0:
                    return None
                text = self.tokenizer.token_text
                return {
                    token: {"logprob": logprob, "rank": rank, "decoded_token": text(token)}
                    for token, logprob, rank in table.row(at - 1, top)
                }

            scores = lazy.rows(row, range(len(ids)))
        shown = lazy.numbers(ids) if self.token_ids else None
        return {"prompt_logprobs": scores, "prompt_token_ids": shown}


def whole_text(choice: Choice, before: Iterable[str] | None) -> str | lazy.Long:
    if before is None and len(choice.tokens) <= 256:
        return Reader(choice).read(256)
    return lazy.LongText(before or (), Reader(choice).rest())


def token_usage(prompt: int, made: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
