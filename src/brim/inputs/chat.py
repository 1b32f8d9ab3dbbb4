"""A conversation to a prompt, through the checkpoint's Jinja template, in a sandbox."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from brim.config.declare import Json
from brim.errors import RequestError, SetupError
from brim.inputs.attachments import Attachment, Kind, Rendered, from_part
from brim.weights.files import ModelFiles, is_altered

log = logging.getLogger("brim")

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"  # of reasoning

_MARK = "\ue000brim\ue000"  # private-use characters, which no template writes
_FUNCTION_NAME = re.compile(r"[^\s<>\[\]{}\"\\]{1,128}")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # as OpenAI's chat protocol has them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Json] | None = None
    documents: list[Json] | None = None
    variables: Json = field(default_factory=dict)

    def check(self) -> None:
        if not self.messages:
            raise RequestError("`messages` must not be empty.", "messages")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "`continue_final_message` needs `add_generation_prompt` to be false.",
                "continue_final_message",
            )
        if "messages" in self.variables or "chat_template" in self.variables:
            raise RequestError(
                "`chat_template_kwargs` cannot replace `messages` or `chat_template`.",
                "chat_template_kwargs",
            )
        for message in self.messages:
            if not isinstance(message, dict) or not isinstance(message.get("role"), str):
                raise RequestError(
                    "Each of `messages` must be an object with a `role`.", "messages"
                )
            calls = message.get("tool_calls") or []
            if not isinstance(calls, list) or not all(map(_names_function, calls)):
                raise RequestError(
                    "Each of `tool_calls` needs a `function` with a `name`.", "messages"
                )


def _names_function(call: Any) -> bool:
    match call:
        case {"function": {"name": str()}}:
            return True
    return False


def functions_of(tools: list[Json]) -> dict[str, Json]:
    functions = {}
    for tool in tools:
        match tool:
            case {"function": {"name": str(name)} as function} if _FUNCTION_NAME.fullmatch(
                name
            ) and isinstance(function.get("parameters") or {}, dict):
                functions[name] = function
            case _:
                raise RequestError(
                    "Each of `tools` needs a `function`, with a `name` of up to 128 characters, "
                    "without spaces, quotes or brackets, and a JSON schema as its `parameters`.",
                    "tools",
                )
    return functions


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)  # Jinja's own sorts and escapes


class ChatTemplate:
    """`variables` are the special tokens and the operator's defaults.

    `placeholders` are the model's for each kind of attachment that it takes. `check_size` sees
    what the template is about to be given.
    """

    def __init__(
        self,
        source: str,
        variables: Json,
        content_format: str = "auto",
        placeholders: Mapping[Kind, str] | None = None,
        check_size: Callable[[Any], None] = lambda given: None,
    ) -> None:
        self.source = source
        self._variables = variables
        self._content_format = content_format
        self._placeholders = placeholders or {}
        self._check_size = check_size

    @cached_property
    def _compiled(self) -> jinja2.Template:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        return sandbox.from_string(self.source)

    def check(self) -> None:
        try:
            _ = self._compiled
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"The chat template, line {error.lineno}: {error.message}") from None

    @cached_property
    def _forms(self) -> tuple[bool, bool]:
        """Whether the template takes content as a string, and as parts: found by trying."""
        if self._content_format != "auto":
            return self._content_format == "string", self._content_format == "openai"
        return self._shows(user=_MARK), self._shows(user=[{"type": "text", "text": _MARK}])

    @cached_property
    def _takes_system_parts(self) -> bool:
        """Gemma 3's keeps only the first part of a system message."""
        parts = [{"type": "text", "text": text} for text in ("a", _MARK)]
        return self._shows(system=parts, user="a")

    def _shows(self, **contents: Any) -> bool:
        """A template that prints a list of parts as it is escapes the mark, and so hides it."""
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        try:
            return _MARK in self._compiled.render(self._variables, messages=messages)
        except Exception:
            return False

    def render(self, chat: Conversation) -> Rendered:
        chat.check()
        # The prompt ends where this does; a template that trims content drops its space.
        ending = f"{_MARK} " if chat.continue_final_message else ""
        found: list[Attachment] = []
        messages = [self._message(message, "", found) for message in chat.messages[:-1]]
        messages.append(self._message(chat.messages[-1], ending, found))
        given = {
            "tools": chat.tools,
            "documents": chat.documents,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        self._check_size([messages, given, chat.variables])
        try:
            text = self._compiled.render(
                self._variables | given | chat.variables, messages=messages
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The chat template failed: {error}", "messages") from None
        if ending:
            text, mark, rest = text.rpartition(_MARK)
            if not mark:
                raise RequestError("The chat template leaves out the final message.", "messages")
            text = text if rest.startswith(" ") else text.rstrip()
        return Rendered(text, tuple(found))

    def _message(self, message: Json, ending: str, found: list[Attachment]) -> Json:
        """A message as templates expect it, with `ending` after its content."""
        result = {key: value for key, value in message.items() if value is not None}
        parts = [self._part(part, found) for part in _parts(message)]
        if ending and parts[-1]["type"] != "text":
            parts.append({"type": "text", "text": ""})
        if ending:
            parts[-1]["text"] += ending
        if result["role"] == "developer" and "developer" not in self.source:
            result["role"] = "system"
        takes_string, takes_parts = self._forms
        if takes_string and result["role"] in ("system", "developer") and len(parts) > 1:
            takes_parts &= self._takes_system_parts
        if takes_parts and (len(parts) > 1 or parts[0]["type"] != "text" or not takes_string):
            result["content"] = parts
        else:
            texts = (self._placeholders.get(part["type"]) or part["text"] for part in parts)
            result["content"] = "\n".join(texts)
        if reasoning := result.get("reasoning") or result.get("reasoning_content"):
            result |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)
        if calls := result.pop("tool_calls", None):
            result["tool_calls"] = list(map(with_parsed_arguments, calls))
        return result

    def _part(self, part: Any, found: list[Attachment]) -> Json:
        if (attachment := from_part(part)) is None:
            return {"type": "text", "text": _text(part)}
        if attachment.kind not in self._placeholders:
            raise RequestError(
                f"`messages` has a part of type {part['type']!r}, but this model, as it was "
                f"started, takes no {attachment.kind}.",
                "messages",
            )
        found.append(attachment)
        return {"type": attachment.kind}


def _parts(message: Json) -> list[Any]:
    content = message.get("content")
    if content is None or content == []:
        return [""]
    return content if isinstance(content, list) else [content]


def _text(part: Any) -> str:
    if isinstance(part, dict):
        kind = str(part.get("type"))[:40]
        if kind not in _TEXT_PARTS:
            raise RequestError(
                f"`messages` has a part of type {kind!r}, which this model cannot take there.",
                "messages",
            )
        part = part.get(_TEXT_PARTS[kind])
    if not isinstance(part, str):
        raise RequestError("`content` must be a string or a list of parts.", "messages")
    return part


def content_texts(message: Json) -> list[str]:
    """The text of each part of a message that holds only text: at least one."""
    return list(map(_text, _parts(message)))


def with_parsed_arguments(call: Json) -> Json:
    """The protocol has a call's arguments as JSON text; templates want the object.

    A call that was cut short gets none, so that the conversation can go on from it.
    """
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    whole = arguments if isinstance(arguments, dict) else {}
    return call | {"function": {"name": call["function"]["name"], "arguments": whole}}


def template_sources(files: ModelFiles, config: Json) -> dict[str, str]:
    """The checkpoint's templates by name. `config` is its tokenizer_config.json."""
    if (default := files.read("chat_template.jinja", _read_source)) is not None:
        tool_use = files.read("additional_chat_templates/tool_use.jinja", _read_source)
        return {"default": default} | ({"tool_use": tool_use} if tool_use else {})
    found = config.get("chat_template") or (files.json("chat_template.json") or {}).get(
        "chat_template", []
    )
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, dict):
        return found
    return {entry["name"]: entry["template"] for entry in found}


def _read_source(path: Path) -> str:
    """People edit templates in the Hub's cache, so one that still works is left as it is."""
    try:
        source = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise SetupError(f"The chat template {path} must be saved as UTF-8: {error}.") from None
    if is_altered(path):
        if "messages" not in source:
            raise SetupError(f"The chat template {path} is cut short.")
        ChatTemplate(source, {}).check()
        log.warning("%s was edited or cut short. Delete %s to refetch it.", path, path.resolve())
    return source


def read_template(file_or_text: str) -> str:
    """What `--chat-template` names."""
    if "{{" in file_or_text or "{%" in file_or_text:
        return file_or_text
    try:
        return Path(file_or_text).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--chat-template is not Jinja text or a readable file: {error}") from None
