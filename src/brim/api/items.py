"""The items and tools of /v1/responses, as a conversation's messages and functions."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from brim.api.routes import Json
from brim.errors import RequestError

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CALLS = "function_call", "custom_tool_call"
_OUTPUTS = "function_call_output", "custom_tool_call_output"
_REFUSED = {
    **dict.fromkeys(("message", *_CALLS, *_OUTPUTS), "lacks one of its fields"),
    "item_reference": "must be given whole",
    "compaction": "can be read only by OpenAI",
    "compaction_trigger": "asks for what only OpenAI does",
}


class Callee(NamedTuple):
    """What the client knows a function as."""

    name: str
    namespace: str | None
    custom: bool  # whether it takes free text, which the model gives as the argument `input`


def messages_of(items: Iterable[Json]) -> list[Json]:
    """Reasoning, text and calls that follow one another make one message of the assistant's."""
    messages: list[Json] = []

    def assistant(*before: str) -> Json:
        """The last message, unless it is another's or already has what must come after this."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & before:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match str(item.get("type") or "message"), item:
            case "message", {"role": "assistant", "content": content}:
                assistant("content")["content"] = content
            case "message", {"role": str(role), "content": content}:
                messages.append({"role": role, "content": content})
            case "reasoning", _:
                parts = _objects(item.get("content") or item.get("summary"))
                if text := "\n".join(str(part.get("text") or "") for part in parts):
                    assistant("content", "tool_calls")["reasoning"] = text
            case kind, {"name": str()} if kind in _CALLS:
                arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
                function = {
                    "name": full_name(item["name"], item.get("namespace")),
                    "arguments": arguments,
                }
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case kind, {"output": output} if kind in _OUTPUTS:
                result = {"tool_call_id": item.get("call_id"), "content": output}
                messages.append({"role": "tool", **result})
            case kind, _ if kind in _REFUSED:
                raise RequestError(f"In `input`, an item of type {kind} {_REFUSED[kind]}.", "input")
    return messages  # Items of other types come from OpenAI's own tools.


def usable_tools(tools: list[Json], items: list[Json]) -> list[Json]:
    """Tools of other types run at OpenAI, or are known only to its models."""
    adding = (it for it in items if it.get("type") in ("additional_tools", "tool_search_output"))
    offered = tools + [tool for item in adding for tool in _objects(item.get("tools"))]
    return [it for it in offered if it.get("type") in ("function", "custom", "namespace")]


def effort_of(reasoning: Json | None, items: list[Json]) -> Any:
    """The request's, unless the conversation has changed it."""
    updates = [it.get("reasoning") for it in items if it.get("type") == "configuration_update"]
    efforts = [it["effort"] for it in _objects([reasoning, *updates]) if it.get("effort")]
    return efforts[-1] if efforts else None


def as_functions(tools: list[Json]) -> Iterator[tuple[Json, Callee]]:
    """Each tool as the model is shown it, and as the client knows it."""
    for outer in tools:
        namespace = str(outer.get("name")) if outer["type"] == "namespace" else None
        for tool in _objects(outer.get("tools")) if namespace else [outer]:
            kept = ("description", "parameters", "strict")
            function = {"name": full_name(tool.get("name"), namespace)}
            function |= {key: tool[key] for key in kept if tool.get(key) is not None}
            if custom := tool.get("type") == "custom":
                function |= {"description": _with_format(tool), "parameters": _FREE_TEXT}
            yield function, Callee(str(tool.get("name")), namespace, custom)


def full_name(name: Any, namespace: Any) -> Any:
    return f"{namespace}__{name}" if namespace else name


def free_text(arguments: Iterable[str]) -> str:
    """A custom tool's input. What was cut short or has another shape is left as it was written."""
    text = "".join(arguments)
    try:
        return msgspec.json.decode(text, type=dict[str, str])["input"]
    except (msgspec.DecodeError, KeyError):
        return text


def _with_format(tool: Json) -> str:
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)}:
            return f"{description}\n`input` must follow this {syntax} grammar:\n{definition}"
    return description


def _objects(given: Any) -> list[Json]:
    return [it for it in given if isinstance(it, dict)] if isinstance(given, list) else []
