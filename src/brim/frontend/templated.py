"""The dialect of a model that follows its chat template, and what such templates lack."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, pairwise
from typing import Any

from brim.config.declare import Json
from brim.config.options import Options
from brim.errors import RequestError
from brim.frontend.calls import calls_or_answer, not_strings, spell
from brim.frontend.dialect import Dialect, Expected, Thought, Wanted
from brim.frontend.door import Door
from brim.frontend.structured import Rules
from brim.inputs.attachments import Rendered
from brim.inputs.chat import (
    EFFORTS,
    Conversation,
    content_texts,
    functions_of,
    with_parsed_arguments,
)
from brim.outputs.formats import MARKER, ReasoningFormat, reasoning_format, tool_format
from brim.outputs.markup import MOST_HELD_CHARS, MarkupSyntax

_SYSTEM = "system", "developer"
_LESSON = """You can call these functions, whose parameters are given as JSON schemas:
{tools}

To call one, write:
{example}"""


class TemplateDialect(Dialect):
    def __init__(self, door: Door, options: Options) -> None:
        super().__init__(door, options)
        self._source = source = "".join(template.source for template in door.templates.values())
        self.tools = tool_format(source, options.tool_call_parser)
        self.reasoning = reasoning_format(source, self._reasoning_parser)
        self._lists_tools = bool(re.search(r"\btools\b", source))
        self._writes_calls = self._lists_tools and "tool_calls" in source
        self._takes = cache(self._keeps_order)

    def render(self, chat: Conversation) -> Rendered:
        """What the template has no way to say is first put into plain messages."""
        chat.check()
        messages, tools, variables = chat.messages, chat.tools, chat.variables
        functions_of(tools or [])
        if tools or any(each.get("tool_calls") for each in messages):
            messages = [new for old in messages for new in self._with_calls(old)]
        if tools and not self._lists_tools:
            messages = self._with_lesson(messages, tools)
        if any(each["role"] in _SYSTEM for each in messages):
            messages = self._with_system_in_place(messages)
        repeats = any(old["role"] in (new["role"], "tool") for old, new in pairwise(messages))
        if repeats and not self._takes("user user assistant assistant user"):
            messages = _alternating(messages)
        if (effort := variables.get("reasoning_effort")) in EFFORTS:
            variables = variables | {"reasoning_effort": self._nearest_efforts[effort]}
        return self._door.render(replace(chat, messages=messages, variables=variables))

    def _expect(
        self, chat: Conversation, prompt: Rendered, wanted: Wanted, rules: Rules
    ) -> Expected:
        reasoning, thinking = self._reasoning_after(chat, prompt.text)
        functions, start = wanted.functions, wanted.answer
        if not (reasoning or functions):
            return Expected(None, start)
        tools = self.tools if functions else None
        if tools and wanted.constrains_calls:
            start = calls_or_answer(
                rules, tools, functions, wanted.parallel, wanted.instead_of_calls
            )
        thought = None
        if reasoning:
            call = tools.triggers[0] if tools and tools.ends_reasoning else ""
            thought = Thought("" if thinking else reasoning.opening, reasoning.closing, call)
        if start and thought:
            words = rf"{rules.through(thought.closing)} /\n{{1,2}}/?"
            if thought.opening:
                words = rf'("\n"? {rules.literal(thought.opening)} {words})?'
            start = f"{words} {start}"
        typed = {name: not_strings(function) for name, function in functions.items()}
        names = chain(typed, *typed.values())  # of functions and parameters, which the syntax keeps
        marks = [reasoning.closing] if reasoning else []
        marks += (tools.call, *tools.triggers) if tools else ()
        return Expected(
            MarkupSyntax(reasoning, thinking, tools, typed, wanted.parallel),
            start,
            thought,
            special=not self._special_tokens.isdisjoint(MARKER.findall(" ".join(marks))),
            syntax_chars=sum(32 + 2 * len(name) for name in names),
            parser_chars=1024 + (MOST_HELD_CHARS if functions else 0),
        )

    def _reasoning_after(
        self, chat: Conversation, prompt: str
    ) -> tuple[ReasoningFormat | None, bool]:
        """The reasoning that may follow, and whether the prompt has opened it.

        A template closes it to keep the model from it, and so does a message that has begun.
        """
        if (marks := self.reasoning) is None:
            return None, False
        begun = "".join(content_texts(chat.messages[-1])) if chat.continue_final_message else ""
        end = prompt[-len(begun) - 32 :].rstrip()
        is_open = end.rfind(marks.opening) > end.rfind(marks.closing)
        if is_open and (begun or end.endswith(marks.opening)):
            return marks, True
        return None if begun or end.endswith(marks.closing) else marks, False

    @cached_property
    def _nearest_efforts(self) -> dict[Any, str]:
        """Templates refuse efforts that they do not know. Those get the next higher, or the top."""

        def takes(effort: str) -> bool:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            return bool(self._tried([{"role": "user", "content": "Hi"}], variables))

        known = list(filter(takes, EFFORTS))
        return {
            effort: next(it for it in (*EFFORTS[at:], *known[::-1]) if it in known or not known)
            for at, effort in enumerate(EFFORTS)
        }

    @cached_property
    def _special_tokens(self) -> set[str]:
        added = self._door.tokenizer.backend.get_added_tokens_decoder().values()
        return {token.content for token in added if token.special}

    def _with_calls(self, message: Json) -> Iterator[Json]:
        calls, form = list(map(with_parsed_arguments, message.get("tool_calls") or ())), self.tools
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
            yield message | {"tool_calls": calls[:1]}
            yield from ({"role": message["role"], "tool_calls": [call]} for call in calls[1:])
        elif message["role"] == "tool" and not self._takes_results:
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
        # Mistral's older templates show it only if the last turn is the user's, and not a result.
        asks = messages[-1]["role"] == "user" and messages[-2:][0]["role"] != "tool"
        first = self._takes("system user" if asks else "system user assistant")
        if self._takes("system system user assistant system user") if late else first:
            return messages
        result: list[Json] = []
        for at, message in enumerate(messages):
            converted = message["role"] in _SYSTEM or (at and messages[at - 1]["role"] in _SYSTEM)
            if message["role"] in _SYSTEM:
                leads = first and all(each["role"] == "system" for each in result)
                message = message | {"role": "system" if leads else "user"}
            if converted and result and result[-1]["role"] == message["role"]:
                result[-1] = _joined(result[-1], message.get("content"))
            else:
                result.append(message)
        return result

    @cached_property
    def _takes_results(self) -> bool:
        """Many templates print whatever role they are given, though their model knows only some."""
        known = bool(re.search(r"\btools?\b", self._source))
        return known and (self._writes_calls or self._takes("user assistant tool"))

    def _keeps_order(self, turns: str) -> bool:
        """Whether the template shows a message of each of these roles, in this order."""
        messages = [{"role": role, "content": f"({at})"} for at, role in enumerate(turns.split())]
        shown = re.findall(r"\(\d\)", self._tried(messages, {}))
        return shown == [message["content"] for message in messages]

    def _tried(self, messages: list[Json], variables: Json) -> str:
        try:
            return self._door.render(Conversation(messages, variables=variables)).text
        except RequestError:
            return ""


def _alternating(messages: list[Json]) -> list[Json]:
    """Turns of one role become one, and what the user says after a result goes with that."""
    result = messages[:1]
    for message in messages[1:]:
        last, role = result[-1], message["role"]
        if role == "user" and last["role"] in ("user", "tool"):
            result[-1] = _joined(last, message.get("content"))
        elif role == last["role"] == "assistant" and not last.get("tool_calls"):
            result[-1] = message | {"content": _joined(last, message.get("content"))["content"]}
        else:
            result.append(message)
    return result


def _joined(message: Json, more: Any) -> Json:
    """`message`, with more content after its own."""
    contents = [each for each in (message.get("content"), more) if each]
    if all(isinstance(each, str) for each in contents):
        return message | {"content": "\n\n".join(contents)}
    parts = [part for each in contents for part in (each if isinstance(each, list) else [each])]
    return message | {"content": parts}


def _short(name: object) -> str:
    return hashlib.sha256(str(name).encode()).hexdigest()[:9]
