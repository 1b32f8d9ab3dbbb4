"""POST /v1/chat/completions"""

import os
from collections.abc import Iterator
from typing import Literal

from msgspec import field

from brim.api import lazy
from brim.api.blocks import blocks, parsed, pieces
from brim.api.fields import ThinkingTokens, template_variables, tool_choice, with_refused_fields
from brim.api.openai import OpenAIBody, OpenAIReply, whole_text
from brim.api.routes import Headers, Json, Post, Site
from brim.errors import RequestError
from brim.frontend.dialect import Budget
from brim.frontend.generation import Choice, Generation, Reader
from brim.inputs.chat import Conversation, content_texts
from brim.outputs.parser import Kind, Parser


class ChatCompletionRequest(OpenAIBody, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json | None = None
    documents: list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking_tokens: ThinkingTokens = field(default=None, name="thinking_token_budget")
    include_reasoning: bool = True
    modalities: list[Literal["text"]] | None = None


def _conversation(body: ChatCompletionRequest) -> Conversation:
    if body.tools == []:
        raise RequestError("`tools` must not be empty: leave it out.", "tools")
    return Conversation(
        body.messages,
        body.add_generation_prompt,
        body.continue_final_message,
        body.tools,
        body.documents,
        template_variables(body.reasoning_effort, body.chat_template_kwargs),
    )


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, site: Site, body: ChatCompletionRequest, headers: Headers) -> None:
        top = site.door.check_logprobs("top_logprobs", body.top_logprobs or 0)
        if top and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        super().__init__(site, body, headers, top if body.logprobs else None)
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        self._role = site.options.response_role
        last = body.messages[-1] if body.messages else {}
        echoed = body.echo and last.get("role") == self._role
        self._echo = ["\n".join(content_texts(last))] if echoed else None
        choice = tool_choice(body.tool_choice, body.parallel_tool_calls)
        self.request, self._syntax = site.dialect.prepare(
            _conversation(body),
            body,
            choice,
            add_special_tokens=body.add_special_tokens,
            logprobs=self.logprobs,
            budget=None if body.thinking_tokens is None else Budget(body.thinking_tokens),
            kept_chars=len(self._echo[0]) if self._echo else 0,
        )
        # As OpenAI does, a call that the client has named ends with "stop".
        named = isinstance(body.tool_choice, dict) and "function" in body.tool_choice
        self._after_calls = "stop" if named else "tool_calls"
        self._include_reasoning = body.include_reasoning
        self._call_id = f"chatcmpl-tool-{os.urandom(8).hex()}"
        self._parsers: dict[int, Parser] = {}
        self._opened = False

    def whole(self, generation: Generation) -> Json:
        return super().whole(generation) | self.prompt_fields(generation.groups[0])

    def whole_choice(self, choice: Choice) -> Json:
        content = self.scored_fields(choice, 0, len(choice.tokens), done=True)
        message = content["message"] = {"role": self._role, "refusal": None, "reasoning": None}
        if self._syntax is None:
            message["content"] = whole_text(choice, self._echo)
            return content

        def texts(kind: Kind) -> Iterator[str]:
            return (piece.text for piece in pieces(choice, self._syntax) if piece.kind == kind)

        kinds = {piece.kind for piece in pieces(choice, self._syntax)}
        spoken = "text" in kinds or self._echo or not kinds
        message["content"] = lazy.LongText(self._echo or (), texts("text")) if spoken else None
        if "reasoning" in kinds and self._include_reasoning:
            message["reasoning"] = lazy.LongText(texts("reasoning"))
        if "call" in kinds:
            calls = (block for block in blocks(choice, self._syntax) if block.kind == "call")
            message["tool_calls"] = lazy.LongList(
                self._call(choice, index, call.name, lazy.LongText(call.texts))
                for index, call in enumerate(calls)
            )
            if choice.finish_reason == "stop" and parsed(choice, self._syntax).called:
                content["finish_reason"] = self._after_calls
        return content

    def _call(self, choice: Choice, index: int, name: str, arguments: object) -> Json:
        function = {"name": name, "arguments": arguments}
        name = f"{self._call_id}{choice.index:04x}{index:04x}"
        return {"id": name, "type": "function", "function": function}

    def opening_chunks(self, choice: Choice) -> Iterator[Json]:
        fields = {"index": choice.index, "logprobs": None, "finish_reason": None}
        chunk = self.chunk(choice, {"delta": {"role": self._role, "content": ""}} | fields)
        if not self._opened:
            self._opened = True
            chunk |= self.prompt_fields(choice.group)
        if self._syntax is not None:
            self._parsers[choice.index] = self._syntax.parser()
        yield chunk
        if self._echo:
            yield self.chunk(choice, {"delta": {"content": lazy.LongText(self._echo)}} | fields)

    def delta(self, reader: Reader, start: int, text: str) -> Json | None:
        choice = reader.choice
        content = self.scored_fields(choice, start, reader.position, reader.done)
        content["delta"] = {"content": text}
        if self._syntax is None:
            return content
        parser = self._parsers[choice.index]
        delta = content["delta"] = self._parsed(choice, parser, text, reader.done)
        if parser.called and content["finish_reason"] == "stop":
            content["finish_reason"] = self._after_calls
        wanted = delta or reader.done or self.token_ids or self.logprobs is not None
        return content if wanted else None

    def plain_delta(self) -> Json | None:
        return None if self._syntax else {"delta": {"content": lazy.BLANK}}

    def _parsed(self, choice: Choice, parser: Parser, text: str, last: bool) -> Json:
        delta: Json = {}
        index = parser.calls - 1
        for kind, piece in parser.feed(text, last):
            if kind == "text":
                delta["content"] = delta.get("content", "") + piece
            elif kind == "call":
                index += 1
                call = {"index": index} | self._call(choice, index, piece, "")
                delta.setdefault("tool_calls", []).append(call)
            elif kind == "arguments":
                calls = delta.setdefault("tool_calls", [{"index": index, "function": {}}])
                calls[-1]["function"]["arguments"] = piece
            elif self._include_reasoning:
                delta["reasoning"] = delta.get("reasoning", "") + piece
        return delta


ROUTES = [
    Post(
        "/v1/chat/completions",
        "Answer a conversation.",
        with_refused_fields(ChatCompletionRequest),
        ChatReply,
        generates=True,
    )
]
