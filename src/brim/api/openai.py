"""What OpenAI's completions and chat protocols have in common, with vLLM's additions."""

import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from brim.api import lazy
from brim.api.items import full_name
from brim.api.routes import Headers, Json, Reply, Site
from brim.errors import RequestError
from brim.frontend.dialect import ToolChoice
from brim.frontend.generation import Choice, Generation, Group, Reader
from brim.frontend.params import UNSUPPORTED, Params, refuse_unsupported
from brim.outputs.scores import Score

_MAX_ID_CHARS = 512
# Fields of OpenAI's and Anthropic's that ask for their own services.
_HOSTED = "moderation", "web_search_options", "mcp_servers", "container"

ThinkingTokens = Annotated[int, Meta(ge=-1)] | None  # -1 is no limit


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Named(Params, kw_only=True):
    """The fields of every protocol that generates."""

    model: str | None = None
    stream: bool | None = None
    request_id: str | None = None


class Body(Named, kw_only=True):
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


def with_refused_fields(body: type[Struct]) -> type:
    """`body`, extended to catch the fields that must be refused. Other unknown ones are skipped."""
    lacking = (it for it in (*UNSUPPORTED, *_HOSTED) if it not in body.__struct_encode_fields__)
    fields = [(name, Any, None) for name in lacking]
    return msgspec.defstruct(body.__name__, fields, bases=(body,), kw_only=True)


def admit(site: Site, body: Named, headers: Headers) -> str:
    """Check the common fields, apply the headers to `body`, and return the request's name."""
    site.check_model(body.model)
    refuse_unsupported((name, getattr(body, name, None)) for name in UNSUPPORTED)
    for name in _HOSTED:
        if getattr(body, name) not in (None, []):
            raise RequestError(f"`{name}` asks for a service that brim does not have.", name)
    if (priority := headers.get("X-Vllm-Priority")) is not None:
        try:
            body.priority = int(priority)
        except ValueError:
            raise RequestError("X-Vllm-Priority must be an integer.", "priority") from None
    return request_name(headers, body.request_id)


def request_name(headers: Headers, given: str | None = None) -> str:
    name = headers.get("X-Request-Id") or given or os.urandom(16).hex()
    if len(name) > _MAX_ID_CHARS or not name.isprintable():
        raise RequestError(
            f"A request id must be at most {_MAX_ID_CHARS} printable characters.", "request_id"
        )
    return name


def template_variables(effort: object, given: Json | None) -> Json:
    asked = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return asked | (given or {})


def tool_choice(given: str | Json | None, parallel: bool | None) -> ToolChoice:
    """Chat has a function's name inside `function`, and /v1/responses has it beside `type`."""
    several = parallel is not False
    match given or "auto":
        case "auto" | "none" | "required" as mode:
            return ToolChoice(mode, None, several)
        case {"function": {"name": str(name)}}:
            return ToolChoice("required", (name,), parallel=False)
        case {"type": "function" | "custom", "name": str(name), **more}:
            return ToolChoice("required", (full_name(name, more.get("namespace")),), parallel=False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}} | {
            "mode": "auto" | "required" as mode,
            "tools": list(tools),
        }:
            kinds = "function", "custom"
            functions = [it for it in tools if isinstance(it, dict) and it.get("type") in kinds]
            names = [name for it in functions for name in tool_choice(it, None).names or ()]
            return ToolChoice(mode, tuple(names), several)
    raise RequestError(
        "`tool_choice` must be auto, none, required, one function, or a list of allowed tools.",
        "tool_choice",
    )


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, site: Site, body: Body, headers: Headers, logprobs: int | None) -> None:
        """Subclasses set `request`."""
        options, name = site.options, admit(site, body, headers)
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

    def token_scores(self, choice: Choice, places: range) -> Json | None:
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
