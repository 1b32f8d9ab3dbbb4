"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Any

from brim.api import lazy
from brim.api.openai import Body, OpenAIReply, whole_text, with_refused_fields
from brim.api.routes import Headers, Json, Post, Site
from brim.errors import RequestError
from brim.frontend.generation import Choice, Generation, Reader
from brim.inputs.chat import Conversation, content_texts
from brim.outputs.scores import Score


class ChatCompletionRequest(Body, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True


def _conversation(body: ChatCompletionRequest) -> Conversation:
    if body.tools == []:
        raise RequestError("`tools` must not be empty: leave it out.", "tools")
    if body.tool_choice != "none" and (body.tools or body.tool_choice is not None):
        raise RequestError(
            'brim does not parse tool calls, so `tool_choice` must be "none". With that, `tools` '
            "reach the chat template, and any call comes back as text.",
            "tool_choice",
        )
    if not body.include_reasoning:
        raise RequestError(
            "brim does not separate reasoning from the answer, so it cannot leave it out.",
            "include_reasoning",
        )
    variables: Json = {}
    if effort := body.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return Conversation(
        body.messages,
        body.add_generation_prompt,
        body.continue_final_message,
        body.tools,
        body.documents,
        variables | (body.chat_template_kwargs or {}),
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
        prompt = site.door.render(_conversation(body))
        self._role = site.options.response_role
        last = body.messages[-1]
        echoed = body.echo and last["role"] == self._role
        self._echo = ["\n".join(content_texts(last))] if echoed else None
        self.request = site.door.prepare(
            [prompt],
            body,
            add_special_tokens=body.add_special_tokens,
            logprobs=self.logprobs,
            kept_chars=len(self._echo[0]) if self._echo else 0,
            field="messages",
        )
        self._opened = False

    def whole(self, generation: Generation) -> Json:
        return super().whole(generation) | self.prompt_fields(generation.groups[0])

    def whole_choice(self, choice: Choice) -> Json:
        end = len(choice.tokens)
        content = whole_text(choice, self._echo)
        return {
            "message": {"role": self._role, "content": content, "refusal": None, "reasoning": None},
            "logprobs": self._scores(choice, range(end)),
            **self.choice_fields(choice, 0, end, done=True),
        }

    def opening_chunks(self, choice: Choice) -> Iterator[Json]:
        fields = {"index": choice.index, "logprobs": None, "finish_reason": None}
        chunk = self.chunk(choice, {"delta": {"role": self._role, "content": ""}} | fields)
        if not self._opened:
            self._opened = True
            chunk |= self.prompt_fields(choice.group)
        yield chunk
        if self._echo:
            yield self.chunk(choice, {"delta": {"content": lazy.LongText(self._echo)}} | fields)

    def delta(self, reader: Reader, start: int, text: str) -> Json:
        choice, end = reader.choice, reader.position
        content = self.choice_fields(choice, start, end, reader.done)
        content["delta"] = {"content": text}
        content["logprobs"] = (
            None if self.logprobs is None else self._scores(choice, range(start, end))
        )
        return content

    def _scores(self, choice: Choice, places: range) -> Json | None:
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


ROUTES = [
    Post(
        "/v1/chat/completions",
        "Answer a conversation.",
        with_refused_fields(ChatCompletionRequest),
        ChatReply,
        generates=True,
    )
]
