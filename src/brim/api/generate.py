"""POST /inference/v1/generate: token ids in, token ids out."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from brim.api.fields import with_refused_fields
from brim.api.openai import OpenAIBody, OpenAIReply, StreamOptions, whole_text
from brim.api.routes import Headers, Json, Post, Site
from brim.errors import RequestError
from brim.frontend.generation import Choice, Generation, Reader


class SamplingParams(OpenAIBody, kw_only=True):
    logprobs: int | None = None


_SamplingParams: Any = with_refused_fields(SamplingParams)


class GenerateRequest(Struct):
    token_ids: list[int]
    sampling_params: _SamplingParams = msgspec.field(default_factory=_SamplingParams)
    model: str | None = None
    request_id: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: int | None = None
    cache_salt: str | None = None
    output_mode: Literal["tokens", "text"] = "tokens"
    features: Any = None  # here to be refused


class GenerateReply(OpenAIReply):
    id_prefix = "generate-tokens"
    whole_object = chunk_object = "generation"

    def __init__(self, site: Site, body: GenerateRequest, headers: Headers) -> None:
        if not site.options.enable_scale_out:
            raise RequestError("This route needs --enable-scale-out.", None, 403)
        if body.features:
            raise RequestError("`features`: send pictures to /v1/chat/completions.", "features")
        params = body.sampling_params
        for name in ("model", "request_id", "stream", "stream_options", "priority", "cache_salt"):
            if (value := getattr(body, name)) is not None:
                setattr(params, name, value)
        params.return_token_ids = params.return_tokens_as_token_ids = True
        super().__init__(
            site, params, headers, site.door.check_logprobs("logprobs", params.logprobs)
        )
        self.head["request_id"] = self.head["id"]
        self._text = body.output_mode == "text"
        if self._text:
            self.tokenizer.require()
        self.request = site.door.prepare(
            [body.token_ids],
            params,
            add_special_tokens=False,
            logprobs=self.logprobs,
            field="token_ids",
        )

    def whole(self, generation: Generation) -> Json:
        return super().whole(generation) | self.prompt_fields(generation.groups[0])

    def whole_choice(self, choice: Choice) -> Json:
        content = self.scored_fields(choice, 0, len(choice.tokens), done=True)
        return content | ({"text": whole_text(choice, None)} if self._text else {})

    def opening_chunks(self, choice: Choice) -> Iterator[Json]:
        return iter(())

    def delta(self, reader: Reader, start: int, text: str) -> Json:
        content = self.scored_fields(reader.choice, start, reader.position, reader.done)
        return content | ({"text": text} if self._text else {})


ROUTES = [
    Post(
        "/inference/v1/generate",
        "Continue token ids.",
        GenerateRequest,
        GenerateReply,
        generates=True,
    )
]
