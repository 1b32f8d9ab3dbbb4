"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's protocol."""

import os
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from brim.api import lazy
from brim.api.blocks import Block, BlockReply, blocks, one_answer, parsed
from brim.api.fields import (
    GenerationBody,
    ThinkingTokens,
    read_common_fields,
    template_variables,
    with_refused_fields,
)
from brim.api.routes import Headers, Json, Post, Site
from brim.api.tokens import count_tokens
from brim.errors import RequestError
from brim.frontend.dialect import Budget, ToolChoice
from brim.frontend.generation import Choice, Generation
from brim.inputs.chat import Conversation

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop thinking that has none


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: ThinkingTokens = None


class OutputConfig(Struct):
    effort: str | None = None
    format: Json | None = None


class MessagesRequest(GenerationBody, kw_only=True):
    messages: list[Message]
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json | None = None


def _parts(content: Any) -> list[Json]:
    """Blocks as OpenAI's parts. What only Anthropic's own tools make is left out."""
    parts: list[Json] = []
    for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        match block:
            case {"type": "text", "text": str(text)}:
                # Claude Code starts with a line that is new each time, and would defeat the cache.
                if not text.startswith("x-anthropic-billing-header:"):
                    parts.append({"type": "text", "text": text})
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                parts.append({"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}})
            case {"type": "image", "source": {"type": "url", "url": url}}:
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case (
                {"type": "search_result", "content": inner}
                | {"type": "document", "source": {"type": "text", "data": inner}}
                | {"type": "document", "source": {"content": inner}}
            ):
                about = (block.get(key) for key in ("title", "source", "context"))
                parts += [{"type": "text", "text": it} for it in about if isinstance(it, str)]
                parts += _parts(inner)
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts.append({"type": "text", "text": name})
            case {"type": str(kind)} if kind not in ("text", "image", "document"):
                pass
            case _:
                raise RequestError(
                    "Each content block needs a `type`. Text needs `text`, an image base64 or a "
                    "URL as its `source`, and a document plain text.",
                    "messages",
                )
    return parts


def _translate(message: Message) -> Iterator[Json]:
    """The results in a message come out first, each as a message of its own."""
    whole: Json = {"role": message.role, "content": _parts(message.content)}
    results = 0
    for block in message.content if isinstance(message.content, list) else ():
        if block["type"] == "tool_result":
            results += 1
            content = _parts(block.get("content") or "")
            content = _parts("Error:") + content if block.get("is_error") else content
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
        elif block["type"] == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input")}
            call = {"id": block.get("id"), "type": "function", "function": function}
            whole.setdefault("tool_calls", []).append(call)
        elif block["type"] == "thinking":
            whole["reasoning"] = f"{whole.get('reasoning', '')}{block.get('thinking') or ''}"
    if whole["content"] or not results:
        yield whole


def _function(tool: Json) -> Json:
    function = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    if examples := tool.get("input_examples"):
        listed = lazy.encode(examples).decode()
        function["description"] = f"{tool.get('description') or ''}\nExample inputs: {listed}"
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def conversation_of(body: MessagesRequest) -> Conversation:
    system = [Message("system", body.system)] if body.system else []
    messages = [new for old in system + body.messages for new in _translate(old)]
    # Tools with no schema are Anthropic's, and no other model knows them.
    tools = [_function(tool) for tool in body.tools or () if "input_schema" in tool]
    effort, given = body.output_config and body.output_config.effort, body.chat_template_kwargs
    if body.thinking and body.thinking.type in ("disabled", "between_tools"):
        effort = "none"
    elif body.thinking:
        given = {"enable_thinking": True} | (given or {})
    begun = bool(messages) and messages[-1]["role"] == "assistant"
    variables = template_variables(effort, given)
    return Conversation(messages, not begun, begun, tools or None, None, variables)


def _event(kind: str, fields: Json) -> Iterable[bytes]:
    return lazy.event({"type": kind, **fields}, kind)


class MessagesReply(BlockReply):
    def __init__(self, site: Site, body: MessagesRequest, headers: Headers) -> None:
        self._head = {
            "id": f"msg_{read_common_fields(site, body, headers)}",
            "type": "message",
            "role": "assistant",
            "model": site.model_name(body.model),
        }
        one_answer(body)
        self.stream = bool(body.stream)
        self._call_id = f"toolu_{os.urandom(10).hex()}"
        self._cache_details = site.options.enable_prompt_tokens_details
        body.stop = body.stop_sequences or body.stop
        self._max_tokens, self._context = body.max_tokens, site.door.context
        if body.max_tokens:  # Agents ask for what Anthropic's models allow, whoever is serving.
            body.max_tokens = min(body.max_tokens, self._context)
        if form := (body.output_config and body.output_config.format) or body.output_format:
            body.response_format = {"type": form.get("type"), "json_schema": form}
        given = body.tool_choice or MessagesToolChoice()
        choice = ToolChoice(
            "required" if given.type in ("any", "tool") else given.type,
            (given.name or "",) if given.type == "tool" else None,
            given.type != "tool" and not given.disable_parallel_tool_use,
        )
        # Agents send a budget unasked, so one that cannot be enforced must not stop them.
        thinking_tokens = body.thinking.budget_tokens if body.thinking else None
        self.request, self.syntax = site.dialect.prepare(
            conversation_of(body),
            body,
            choice,
            add_special_tokens=False,
            budget=None if thinking_tokens is None else Budget(thinking_tokens, strict=False),
            echo=body.max_tokens == 0,  # which only fills the cache
        )

    def whole(self, generation: Generation) -> Json:
        [choice] = generation.choices
        whole = [_is_whole(block) for block in blocks(choice, self.syntax)]
        content = (
            self._block(index, block.kind, block.name, block.texts if whole[index] else None)
            for index, block in enumerate(blocks(choice, self.syntax))
        )
        ending = self._ending(choice)
        return (
            self._head | {"content": lazy.LongList(content), "usage": self._usage(choice)} | ending
        )

    def first_events(self, choice: Choice) -> Iterable[bytes]:
        usage = self._usage(choice) | {"output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", {"message": self._head | empty})

    def open_block(self, name: str) -> Iterable[bytes]:
        kind, key = _DELTAS[self.kind or "text"]
        more = {"index": self.index, "delta": {"type": kind, key: lazy.BLANK}}
        self._pattern = lazy.pattern({"type": "content_block_delta"} | more, "content_block_delta")
        block = self._block(self.index, self.kind, name, None)
        return _event("content_block_start", {"index": self.index, "content_block": block})

    def add_to_block(self, text: str) -> bytes:
        return self._pattern % lazy.encode(text)

    def close_block(self, last: bool) -> Iterator[bytes]:
        if self.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield from _event("content_block_delta", {"index": self.index, "delta": delta})
        yield from _event("content_block_stop", {"index": self.index})

    def last_events(self, generation: Generation) -> Iterator[bytes]:
        [choice] = generation.choices
        ending = {"delta": self._ending(choice), "usage": self._usage(choice)}
        yield from _event("message_delta", ending)
        yield from _event("message_stop", {})

    def error_events(self, error: Json) -> Iterable[bytes]:
        return _event("error", error_body(error))

    def _block(self, index: int, kind: Any, name: str, texts: Iterator[str] | None) -> Json:
        if kind == "call":
            arguments: object = {} if texts is None else lazy.LongJson(texts)
            call = {"id": f"{self._call_id}{index:04}", "name": name, "input": arguments}
            return {"type": "tool_use", **call}
        text = "" if texts is None else lazy.LongText(texts)
        if kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if texts else ""}
        return {"type": "text", "text": text}

    def _ending(self, choice: Choice) -> Json:
        sequence = choice.stop_reason if isinstance(choice.stop_reason, str) else None
        reason = "stop_sequence" if sequence else "end_turn"
        if choice.finish_reason == "length":
            room = self._context - len(choice.group.prompt.ids)
            full = len(choice.tokens) == room and room != self._max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif choice.finish_reason != "stop":
            reason = "pause_turn"
        elif self.syntax and parsed(choice, self.syntax).called:
            reason, sequence = "tool_use", None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, choice: Choice) -> Json:
        """Here the cached tokens are not among the `input_tokens`."""
        cached = choice.group.cached_tokens if self._cache_details else 0
        usage = {
            "input_tokens": len(choice.group.prompt.ids) - cached,
            "output_tokens": len(choice.tokens),
        }
        if self._cache_details:
            usage |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return usage


def _is_whole(block: Block) -> bool:
    """A call's `input` is an object in the answer, so one that is not JSON has to be left empty."""
    try:
        return block.kind != "call" or bool(
            msgspec.json.decode("".join(block.texts), type=msgspec.Raw)
        )
    except (msgspec.DecodeError, RecursionError):
        return False


def _count(site: Site, body: MessagesRequest, headers: Headers) -> Awaitable[Json]:
    read_common_fields(site, body, headers)
    return count_tokens(site, conversation_of(body), {})


def error_body(error: Json) -> Json:
    kind = _ERROR_TYPES.get(error["error"]["code"], "invalid_request_error")
    return {"type": "error", "error": error["error"] | {"type": kind}}


_BODY = with_refused_fields(MessagesRequest)
ROUTES = [
    Post(
        "/v1/messages",
        "Answer a conversation, as Anthropic does.",
        _BODY,
        MessagesReply,
        generates=True,
        errors=error_body,
    ),
    Post(
        "/v1/messages/count_tokens",
        "The length of its prompt.",
        _BODY,
        _count,
        errors=error_body,
    ),
]
