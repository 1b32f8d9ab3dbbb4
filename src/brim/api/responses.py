"""POST /v1/responses: OpenAI's protocol for agents."""

import os
import time
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import msgspec

from brim.api import lazy
from brim.api.blocks import BlockReply, blocks, one_answer, parsed, reasoning_tokens
from brim.api.exchange import describe
from brim.api.fields import (
    GenerationBody,
    ThinkingTokens,
    read_common_fields,
    template_variables,
    tool_choice,
    with_refused_fields,
)
from brim.api.items import Callee, as_functions, effort_of, free_text, messages_of, usable_tools
from brim.api.routes import Headers, Json, Post, Site
from brim.api.store import Store
from brim.api.tokens import count_tokens
from brim.errors import EngineError, RequestError
from brim.frontend.dialect import Budget
from brim.frontend.generation import Choice, Generation
from brim.inputs.chat import Conversation

# For each kind of item: its id's prefix, the stem of its events' names, and the key of its text.
_ITEMS = {
    "text": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "call": ("fc", "response.function_call_arguments", "arguments"),
    "custom": ("ctc", "response.custom_tool_call_input", "input"),
}
_STATUS = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}


class ResponsesRequest(GenerationBody, kw_only=True):
    input: str | list[Json] = msgspec.field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    reasoning: Json | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    store: bool | None = None
    background: bool | None = None
    previous_response_id: str | None = None
    chat_template_kwargs: Json | None = None
    thinking_tokens: ThinkingTokens = msgspec.field(default=None, name="thinking_token_budget")
    # These are here to be refused.
    include: list[str] | None = None
    top_logprobs: int | None = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None


def _items(body: ResponsesRequest, store: Store) -> list[Json]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if body.previous_response_id:
        items = store.items(body.previous_response_id) + items
    if not (items or body.instructions):
        raise RequestError("`input` must not be empty.", "input")
    return items


def _conversation(body: ResponsesRequest, items: list[Json], tools: list[Json]) -> Conversation:
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    functions = [{"type": "function", "function": it} for it, _ in as_functions(tools)]
    variables = template_variables(effort_of(body.reasoning, items), body.chat_template_kwargs)
    return Conversation(system + messages_of(items), tools=functions or None, variables=variables)


def _refuse(body: ResponsesRequest, store: Store) -> None:
    one_answer(body)
    scores = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    for field, asked, why in (
        ("top_logprobs", scores, "is for /v1/chat/completions"),
        ("conversation", body.conversation, "is not supported: use `previous_response_id`"),
        ("prompt", body.prompt, "names a template of OpenAI's: use `instructions`"),
        ("context_management", body.context_management, "is not supported: use `truncation`"),
        ("background", body.background and body.stream, "cannot be streamed"),
        ("background", body.background and body.store is False, "needs `store`"),
    ):
        if asked:
            raise RequestError(f"`{field}` {why}.", field)
    for field in ("background", "previous_response_id"):
        if getattr(body, field) and not store.size_bytes:
            raise RequestError(f"`{field}` needs --enable-responses-api-store.", field)


class ResponsesReply(BlockReply):
    def __init__(self, store: Store, site: Site, body: ResponsesRequest, headers: Headers) -> None:
        read_common_fields(site, body, headers)
        _refuse(body, store)
        self._name = os.urandom(16).hex()  # never the client's, since it is the key to the store
        self.id = f"resp_{self._name}"
        self.stream = bool(body.stream)
        self.detach = self._detach if body.background else None
        self._store, self._sent = store, 0

        items = _items(body, store)
        self._history = None if body.store is False else store.history(items)
        if body.background and self._history is None:
            raise RequestError("`input` is too large to be kept in the `background`.", "background")
        tools = usable_tools(body.tools or [], items)
        chat = _conversation(body, items, tools)
        self._callees = {
            str(function["name"]): callee
            for function, callee in as_functions(tools)
            if callee.custom or callee.namespace
        }

        if body.max_output_tokens is not None:
            body.max_tokens = min(body.max_output_tokens, site.door.context)
        if body.truncation == "auto" and body.truncate_prompt_tokens is None:
            body.truncate_prompt_tokens = -1
        if isinstance(form := (body.text or {}).get("format"), dict):
            body.response_format = {"type": form.get("type"), "json_schema": form}
        choice = tool_choice(body.tool_choice, body.parallel_tool_calls)
        echoed = {
            "instructions": body.instructions,
            "tools": tools,
            "tool_choice": body.tool_choice or "auto",
            "text": {"format": form or {"type": "text"}},
            "reasoning": body.reasoning,
            "metadata": body.metadata or {},
        }
        encoded = {key: msgspec.Raw(lazy.encode(value)) for key, value in echoed.items()}
        kept_bytes = 2 * sum(map(len, encoded.values())) + len(self._history or b"")
        self.request, self.syntax = site.dialect.prepare(
            chat,
            body,
            choice,
            add_special_tokens=False,
            kept_chars=kept_bytes // 4 + 64 * len(self._callees),
            field="input",
            budget=None if body.thinking_tokens is None else Budget(body.thinking_tokens),
        )
        sampling = self.request.prompts[0].sampling
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": site.model_name(body.model),
            "background": bool(body.background),
            "store": self._history is not None,
            "previous_response_id": body.previous_response_id,
            "parallel_tool_calls": choice.parallel,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": body.truncation or "disabled",
            **encoded,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def unfinished(self, status: str, error: Json | None = None) -> Json:
        why = error and {"code": "server_error", "message": error["error"]["message"]}
        return self._head | {"status": status, "output": [], "error": why}

    def keep(self, response: Json) -> None:
        if self._history is not None:
            self._store.put(self.id, self._history, lazy.pieces(response))

    def _detach(self, generation: Generation, held: ExitStack) -> Json:
        async def finish() -> None:
            try:
                await generation.finished()
                self.keep(self._response(generation.choices[0]))
            except (EngineError, RequestError) as error:
                self.keep(self.unfinished("failed", describe(error)[1]))

        self.keep(self.unfinished("in_progress"))
        self._store.run(self.id, finish(), held)
        return self.unfinished("queued")

    def whole(self, generation: Generation) -> Json:
        self.keep(self._response(generation.choices[0]))
        return self._response(generation.choices[0])

    def _response(self, choice: Choice) -> Json:
        status = _STATUS[choice.finish_reason or "abort"]
        last = sum(1 for _ in blocks(choice, self.syntax)) - 1 if self._cut(choice) else -1
        output = (
            self._item(index, kind, name, texts, "incomplete" if index == last else "completed")
            for index, (kind, name, texts) in enumerate(blocks(choice, self.syntax))
        )
        prompt, made = len(choice.group.prompt.ids), len(choice.tokens)
        cache = {"cached_tokens": choice.group.cached_tokens, "cache_write_tokens": 0}
        why = {"reason": "max_output_tokens"} if status == "incomplete" else None
        thought = reasoning_tokens(choice, self.syntax)
        return self._head | {
            "status": status,
            "incomplete_details": why,
            "output": lazy.LongList(output),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": cache,
                "output_tokens": made,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": prompt + made,
            },
        }

    def _cut(self, choice: Choice) -> bool:
        """Whether its last item is unfinished."""
        syntax = self.syntax
        return choice.finish_reason != "stop" or bool(syntax and parsed(choice, syntax).in_call)

    def _callee(self, name: str) -> Callee:
        return self._callees.get(name) or Callee(name, None, custom=False)

    def _names(self, kind: Any, name: str) -> tuple[str, str, str]:
        return _ITEMS["custom" if self._callee(name).custom else kind]

    def _item(
        self, index: int, kind: Any, name: str, texts: Iterable[str] | None, status: str
    ) -> Json:
        number = f"{self._name[::2]}{index:04}"
        item = {"id": f"{self._names(kind, name)[0]}_{number}", "status": status}
        if kind == "call":
            name, namespace, custom = self._callee(name)
            item |= {"call_id": f"call_{number}", "name": name}
            item |= {"namespace": namespace} if namespace else {}
            if custom:
                return item | {"type": "custom_tool_call", "input": free_text(texts or ())}
            return item | {"type": "function_call", "arguments": lazy.LongText(texts or ())}
        content = {"content": [] if texts is None else [_part(kind, texts)]}
        if kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], **content}
        return item | {"type": "message", "role": "assistant", **content}

    def _event(self, kind: str, fields: Json) -> Iterable[bytes]:
        self._sent += 1
        return lazy.event({"type": kind, "sequence_number": self._sent - 1, **fields}, kind)

    def first_events(self, choice: Choice) -> Iterator[bytes]:
        self._choice = choice
        # Each block's text is repeated in three events. These follow the stream, a block behind.
        self._again = zip(*(blocks(choice, self.syntax) for _ in range(3)), strict=True)
        for kind in ("response.created", "response.in_progress"):
            yield from self._event(kind, {"response": self.unfinished("in_progress")})

    def open_block(self, name: str) -> Iterator[bytes]:
        item = self._item(self.index, self.kind, name, None, "in_progress")
        self._place = {"item_id": item["id"], "output_index": self.index}
        yield from self._event(
            "response.output_item.added", {"output_index": self.index, "item": item}
        )
        if self.kind != "call":
            self._place["content_index"] = 0
            part = _part(self.kind, ())
            yield from self._event("response.content_part.added", self._place | {"part": part})
        _, self._stem, self._key = self._names(self.kind, name)
        self._fields: Json = self._place | ({"logprobs": []} if self.kind == "text" else {})
        delta = {"type": f"{self._stem}.delta", "sequence_number": lazy.BLANK, "delta": lazy.BLANK}
        self._pattern = lazy.pattern(delta | self._fields, f"{self._stem}.delta")

    def add_to_block(self, text: str) -> bytes:
        if self._key == "input":  # Free text is taken out of its JSON when that is whole.
            return b""
        self._sent += 1
        return self._pattern % (b"%d" % (self._sent - 1), lazy.encode(text))

    def close_block(self, last: bool) -> Iterator[bytes]:
        first, second, (kind, name, texts) = next(self._again)
        done: Json = {self._key: lazy.LongText(first.texts)}
        if self._key == "input":
            done = {"input": free_text(first.texts)}
            yield from self._event(f"{self._stem}.delta", self._fields | {"delta": done["input"]})
        elif name:
            done["name"] = self._callee(name).name
        yield from self._event(f"{self._stem}.done", self._fields | done)
        if kind != "call":
            part = _part(kind, second.texts)
            yield from self._event("response.content_part.done", self._place | {"part": part})
        cut = last and self._cut(self._choice)
        item = self._item(self.index, kind, name, texts, "incomplete" if cut else "completed")
        yield from self._event(
            "response.output_item.done", {"output_index": self.index, "item": item}
        )

    def last_events(self, generation: Generation) -> Iterator[bytes]:
        response = self.whole(generation)
        ending = "completed" if response["status"] == "completed" else "incomplete"
        yield from self._event(f"response.{ending}", {"response": response})

    def error_events(self, error: Json) -> Iterator[bytes]:
        yield from self._event("response.failed", {"response": self.unfinished("failed", error)})
        yield from self._event(
            "error", error["error"] | {"type": "error", "code": "server_error"} | error
        )


def _part(kind: Any, texts: Iterable[str]) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": lazy.LongText(texts)}
    return {"type": "output_text", "text": lazy.LongText(texts), "annotations": [], "logprobs": []}


def _count(store: Store, site: Site, body: ResponsesRequest, headers: Headers) -> Awaitable[Json]:
    read_common_fields(site, body, headers)
    _refuse(body, store)
    items = _items(body, store)
    chat = _conversation(body, items, usable_tools(body.tools or [], items))
    return count_tokens(site, chat, {"object": "response.input_tokens"})


def routes(store: Store) -> list[Post]:
    body, summary = with_refused_fields(ResponsesRequest), "Answer a conversation of items."
    return [
        Post("/v1/responses", summary, body, partial(ResponsesReply, store), generates=True),
        Post("/v1/responses/input_tokens", "Its prompt's length.", body, partial(_count, store)),
    ]
