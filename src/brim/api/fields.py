"""The request fields that OpenAI's and Anthropic's protocols share, and how each is read."""

import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from brim.api.items import full_name
from brim.api.routes import Headers, Json, Site
from brim.errors import RequestError
from brim.frontend.dialect import ToolChoice
from brim.frontend.params import UNSUPPORTED, Params, refuse_unsupported

_MAX_ID_CHARS = 512
# Fields of OpenAI's and Anthropic's that ask for their own services.
_HOSTED = "moderation", "web_search_options", "mcp_servers", "container"

ThinkingTokens = Annotated[int, Meta(ge=-1)] | None  # -1 is no limit


class GenerationBody(Params, kw_only=True):
    """The fields of every protocol that generates."""

    model: str | None = None
    stream: bool | None = None
    request_id: str | None = None


def with_refused_fields(body: type[Struct]) -> type:
    """`body`, extended to catch the fields that must be refused. Other unknown ones are skipped."""
    lacking = (it for it in (*UNSUPPORTED, *_HOSTED) if it not in body.__struct_encode_fields__)
    fields = [(name, Any, None) for name in lacking]
    return msgspec.defstruct(body.__name__, fields, bases=(body,), kw_only=True)


def read_common_fields(site: Site, body: GenerationBody, headers: Headers) -> str:
    """Check them, apply the headers to `body`, and return the request's name."""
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


def several_inputs(given: Any, field: str) -> list[str | list[int]]:
    numbers = 0 if isinstance(given, str) else sum(isinstance(it, int) for it in given)
    if 0 < numbers < len(given):
        raise RequestError(f"`{field}` must be text, token ids, or a list of either.", field)
    inputs: list[str | list[int]] = [given] if numbers or isinstance(given, str) else given
    return inputs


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
