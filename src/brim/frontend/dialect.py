"""Tools and reasoning in one model's own terms: what it is told, and what it may answer."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from brim.config.options import Options
from brim.errors import RequestError
from brim.frontend.calls import ToolChoice, functions_of, not_strings, reply_grammar, spell
from brim.frontend.door import Door
from brim.frontend.params import Params, Request
from brim.frontend.structured import Rules
from brim.inputs.attachments import Rendered
from brim.inputs.chat import Conversation, content_texts
from brim.outputs.formats import MARKER, reasoning_format, tool_format
from brim.outputs.parser import MOST_HELD_CHARS, Syntax

Json = dict[str, Any]

_SYSTEM = "system", "developer"
_LESSON = """You can call these functions, whose parameters are given as JSON schemas:
{tools}

To call one, write:
{example}"""


class Dialect:
    def __init__(self, door: Door, options: Options) -> None:
        self._door, self._options = door, options
        self._source = source = "".join(template.source for template in door.templates.values())
        self.tools = tool_format(source, options.tool_call_parser)
        named = options.reasoning_parser or options.structured_outputs_config.reasoning_parser
        self.reasoning = reasoning_format(source, named)
        self._lists_tools = bool(re.search(r"\btools\b", source))
        self._writes_calls = self._lists_tools and "tool_calls" in source

    def render(self, chat: Conversation) -> Rendered:
        """The prompt. What the template has no way to say is first put into plain messages."""
        messages, tools = chat.messages, chat.tools
        if not all(isinstance(each.get("role"), str) for each in messages):
            raise RequestError("Each of `messages` must be an object with a `role`.", "messages")
        if tools:
            functions_of(tools)
        try:
            if tools or any(each.get("tool_calls") for each in messages):
                messages = [new for old in messages for new in self._with_calls(old)]
        except (TypeError, KeyError, AttributeError, ValueError, RecursionError):
            raise RequestError(
                "Each of `tool_calls` needs a `function` with a `name`.",
                "messages",
            ) from None
        if messages and tools and not self._lists_tools:
            messages = self._with_lesson(messages, tools)
        if any(each["role"] in _SYSTEM for each in messages):
            messages = self._with_system_in_place(messages)
        return self._door.render(replace(chat, messages=messages))

    def prepare(
        self,
        chat: Conversation,
        params: Params,
        choice: ToolChoice,
        field: str = "messages",
        **how: Any,
    ) -> tuple[Request, Syntax | None]:
        """The request, and how to parse its replies if they may be more than text."""
        prompt, form = self.render(chat), (params.response_format or {}).get("type", "text")
        if chat.continue_final_message and form != "text":
            raise RequestError(
                "A format holds for a whole message, so it cannot continue one.", "response_format"
            )
        functions = self._callable(chat, choice)
        reasoning, thinking = self.reasoning, False
        if reasoning:  # The template may have opened it, or closed it to keep the model from it.
            begun = "".join(content_texts(chat.messages[-1])) if chat.continue_final_message else ""
            end = prompt.text[-len(begun) - 32 :].rstrip()
            thinking = end.rfind(reasoning.opening) > end.rfind(reasoning.closing)
            thinking &= bool(begun) or end.endswith(reasoning.opening)
            if not thinking and (
                begun or (end.endswith(reasoning.closing) and not reasoning.answer)
            ):
                reasoning = None
        syntax = None
        if reasoning or functions:
            typed = {name: not_strings(function) for name, function in functions.items()}
            tools = self.tools if functions else None
            syntax = Syntax(reasoning, thinking, tools, typed, choice.parallel)
            names = sum(16 + len(name) for each in typed.items() for name in (each[0], *each[1]))
            held = 1024 + (MOST_HELD_CHARS if functions else 0)
            how["kept_chars"] = how.get("kept_chars", 0) + 2 * names + held * max(params.n or 1, 1)
            marks = f"{reasoning and reasoning.closing} {tools and (tools.call, tools.triggers)}"
            if self._special.intersection(MARKER.findall(marks)):
                params.skip_special_tokens = False
        grammar = reply_grammar(Rules(self._door.grammars), params, choice, functions, syntax)
        request = self._door.prepare([prompt], params, grammar=grammar, field=field, **how)
        return request, syntax

    def _callable(self, chat: Conversation, choice: ToolChoice) -> dict[str, Json]:
        functions = functions_of(chat.tools or []) if choice.mode != "none" else {}
        if unknown := set(choice.names or ()) - functions.keys():
            name = min(unknown)[:200]
            raise RequestError(
                f"`tool_choice` names `{name}`, which is not in `tools`.", "tool_choice"
            )
        if choice.names is not None:
            functions = {name: functions[name] for name in choice.names}
        if choice.mode == "required" and not functions:
            raise RequestError("`tool_choice` needs a function in `tools`.", "tool_choice")
        if choice.mode == "auto" and functions and not self._options.enable_auto_tool_choice:
            raise RequestError(
                '`tool_choice` "auto" needs --enable-auto-tool-choice.', "tool_choice"
            )
        return functions

    @cached_property
    def _special(self) -> set[str]:
        added = self._door.tokenizer.backend.get_added_tokens_decoder().values()
        return {token.content for token in added if token.special}

    def _with_calls(self, message: Json) -> Iterator[Json]:
        calls, form = list(map(_parsed, message.get("tool_calls") or ())), self.tools
        if form.short_ids and self._writes_calls:
            calls = [call | {"id": _short(call.get("id"))} for call in calls]
            if message["role"] == "tool":
                message = message | {"tool_call_id": _short(message.get("tool_call_id"))}
        message = message | {"tool_calls": calls}
        if message["role"] == "tool":  # Some templates would print a list of parts as it is.
            with suppress(RequestError):  # It has a picture.
                message = message | {"content": "\n".join(content_texts(message))}
        if calls and not self._writes_calls:
            written = [spell(form, **each["function"]) for each in calls]
            text = form.opening + form.separator.join(written) + form.closing
            yield _joined(message, text) | {"tool_calls": None}
        elif calls and form.alone:
            thought = message.get("reasoning") or message.get("reasoning_content")
            yield message | {"tool_calls": calls[:1]} | ({"content": None} if thought else {})
            yield from ({"role": message["role"], "tool_calls": [call]} for call in calls[1:])
        elif message["role"] == "tool" and not re.search(r"\btools?\b", self._source):
            yield _joined(
                {"role": "user", "content": "The function returned:"}, message.get("content")
            )
        else:
            yield message

    def _with_lesson(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        form = self.tools
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = spell(form, "function_name", {"parameter_name": "value"})
        lesson = _LESSON.format(tools=listed, example=form.opening + example + form.closing)
        if messages[0]["role"] in _SYSTEM:
            return [_joined(messages[0], lesson), *messages[1:]]
        return [{"role": "system", "content": lesson}, *messages]

    def _with_system_in_place(self, messages: list[Json]) -> list[Json]:
        """Where a template would refuse, drop or move a system message, the user says it.

        Moving one to the front would change the start of the prompt, and so lose its cache.
        """
        late = any(each["role"] in _SYSTEM for each in messages[1:])
        if self._takes_late_system if late else self._takes_system:
            return messages
        result: list[Json] = []
        for at, message in enumerate(messages):
            converted = message["role"] in _SYSTEM or (at and messages[at - 1]["role"] in _SYSTEM)
            if message["role"] in _SYSTEM:
                leads = self._takes_system and all(each["role"] == "system" for each in result)
                message = message | {"role": "system" if leads else "user"}
            if converted and result and result[-1]["role"] == message["role"]:
                result[-1] = _joined(result[-1], message.get("content"))
            else:
                result.append(message)
        return result

    @cached_property
    def _takes_system(self) -> bool:
        return self._keeps_order("system", "user")

    @cached_property
    def _takes_late_system(self) -> bool:
        return self._keeps_order("system", "system", "user", "assistant", "system", "user")

    def _keeps_order(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"({at})"} for at, role in enumerate(roles)]
        try:
            text = self._door.render(Conversation(messages)).text
        except RequestError:
            return False
        return re.findall(r"\((\d)\)", text) == list(map(str, range(len(roles))))


def _parsed(call: Json) -> Json:
    """A call that was cut short has no arguments, so that the conversation can go on from it."""
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    whole = arguments if isinstance(arguments, dict) else {}
    return call | {"function": {"name": call["function"]["name"], "arguments": whole}}


def _joined(message: Json, more: Any) -> Json:
    """`message`, with more content after its own."""
    contents = [each for each in (message.get("content"), more) if each]
    if all(isinstance(each, str) for each in contents):
        return message | {"content": "\n\n".join(contents)}
    parts = [part for each in contents for part in (each if isinstance(each, list) else [each])]
    return message | {"content": parts}


def _short(name: object) -> str:
    return hashlib.sha256(str(name).encode()).hexdigest()[:9]
