"""A conversation to gpt-oss's tokens, through OpenAI's harmony library."""

import base64
import json
import os
import re
import tempfile
from array import array
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import openai_harmony as harmony
from openai_harmony import Author, Message, ReasoningEffort, Role

from brim.config.declare import Json
from brim.errors import RequestError, SetupError
from brim.inputs.attachments import Rendered
from brim.inputs.chat import Conversation, content_texts, functions_of
from brim.inputs.tokenizer import Tokenizer

_ORDINARY_TOKENS = 199_998
_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_MOST_PREAMBLE_BYTES = 512 << 10  # the library takes it whole, and 50 bytes for each token
_PIECE_CHARS = 2048  # its time grows with the square of a word's length
# Text as far as the last place where one of the vocabulary's words must end, or else a hard cut.
_PIECE = re.compile(
    rf"(?s).{{1,{_PIECE_CHARS}}}(?:\Z|(?<=[^\s\x1c-\x1f])(?= )|(?<=[a-z])(?=[0-9])"
    rf'|(?<=[^\W_])(?=[\n,."\u3002\uff0c]))|(?P<cut>.{{{_PIECE_CHARS}}})'
)
# The model knows three efforts. The protocols' others get the nearest.
_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), ReasoningEffort.LOW),
    "medium": ReasoningEffort.MEDIUM,
    **dict.fromkeys(("high", "xhigh", "max"), ReasoningEffort.HIGH),
}


def load_encoding(tokenizer: Tokenizer) -> harmony.HarmonyEncoding:
    """Left alone, the library downloads its vocabulary. It gets the checkpoint's, and checks it."""
    before = os.environ.get(_FOLDER_VARIABLE)
    try:
        with tempfile.TemporaryDirectory(prefix="brim-") as folder:
            with Path(folder, "o200k_base.tiktoken").open("wb") as file:
                for token in range(_ORDINARY_TOKENS):
                    file.write(b"%b %d\n" % (base64.b64encode(tokenizer.token_bytes(token)), token))
            os.environ[_FOLDER_VARIABLE] = folder
            return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    except OSError as error:
        raise SetupError(f"The harmony format needs 4 MB in TMPDIR to start: {error}") from None
    except harmony.HarmonyError as error:
        raise SetupError(
            "The harmony format needs gpt-oss's vocabulary, and this tokenizer has another. Name "
            f"that one with --tokenizer openai/gpt-oss-20b ({error})."
        ) from None
    finally:
        os.environ.pop(_FOLDER_VARIABLE, None)
        os.environ.update({} if before is None else {_FOLDER_VARIABLE: before})


class Harmony:
    """Stands in for a chat template. Text that spells a marker stays text."""

    def __init__(self, tokenizer: Tokenizer, variables: Json) -> None:
        self.encoding = load_encoding(tokenizer)
        self.stop_ids = sorted(self.encoding.stop_tokens_for_assistant_actions())
        self._variables = variables
        self._answer_cue = self.encoding.render_conversation_for_completion(
            harmony.Conversation(), Role.ASSISTANT
        )

    def render(self, chat: Conversation) -> Rendered:
        chat.check()
        if chat.documents:
            raise RequestError("The harmony format has no place for `documents`.", "documents")
        if chat.continue_final_message and chat.messages[-1].get("tool_calls"):
            raise RequestError("A message that has calls cannot be continued.", "messages")
        ids = array("i")
        try:
            for message, text in self._messages(chat):
                *head, end = self.encoding.render(message, harmony.RenderOptions(
                    conversation_has_function_tools=bool(chat.tools)
                ))  # fmt: skip
                ids.extend(head)
                for piece in _PIECE.finditer(text):
                    ids.extend(self.encoding.encode(piece[0], disallowed_special=()))
                ids.append(end)
        except RequestError:
            raise
        except (ValueError, RecursionError, harmony.HarmonyError) as error:
            raise RequestError(
                f"The harmony format cannot hold this: {error}", "messages"
            ) from None
        if chat.continue_final_message:
            ids.pop()
        if chat.add_generation_prompt:
            ids.extend(self._answer_cue)
        return Rendered("", ids=ids)

    def _messages(self, chat: Conversation) -> Iterator[tuple[Message, str]]:
        """Each with its text apart, since that may be too long to encode at once."""
        yield _system(self._variables | chat.variables), ""
        rest, instructions = chat.messages, []
        for message in chat.messages[: len(rest) - chat.continue_final_message]:
            if message["role"] not in ("system", "developer"):
                break
            instructions.append(_text(message))
        rest = rest[len(instructions) :]
        if any(instructions) or chat.tools:
            yield _developer("\n\n".join(instructions), chat.tools or []), ""

        # The model keeps its reasoning from call to call, until it has answered.
        answers = (at for at, it in enumerate(rest) if _is_answer(it))
        answered = max((at for at in answers if at < len(rest) - 1), default=-1)
        names: dict[str, str] = {}  # of functions, by their calls' ids
        for at, message in enumerate(rest):
            match message["role"]:
                case "system" | "developer":
                    yield _developer(_text(message), []), ""
                case "user":
                    yield Message(author=Author(role=Role.USER)), _text(message)
                case "assistant":
                    yield from _assistant(message, names, keeps_reasoning=at > answered)
                case "tool":
                    yield _result(message, names), _text(message)
                case role:
                    raise RequestError(f"The harmony format has no role {role[:40]!r}.", "messages")


def _text(message: Json) -> str:
    return "\n".join(content_texts(message))


def _is_answer(message: Json) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _system(variables: Json) -> Message:
    thinks = variables.get("enable_thinking", True)
    effort = variables.get("reasoning_effort") or ("medium" if thinks else "low")
    if str(effort) not in _EFFORTS:
        raise RequestError(
            f"The reasoning effort must be one of {', '.join(_EFFORTS)}.", "reasoning_effort"
        )
    content = harmony.SystemContent(
        reasoning_effort=_EFFORTS[effort], conversation_start_date=date.today().isoformat()
    )
    if identity := variables.get("model_identity"):
        content.model_identity = _bounded(str(identity), "chat_template_kwargs")
    return Message.from_role_and_content(Role.SYSTEM, content)


def _developer(instructions: str, tools: list[Json]) -> Message:
    functions = [
        harmony.ToolDescription.new(name, it.get("description") or "", it.get("parameters") or None)
        for name, it in functions_of(tools).items()
    ]
    _bounded([instructions, tools], "tools" if tools else "messages")
    content = harmony.DeveloperContent(instructions=instructions or None)
    return Message.from_role_and_content(
        Role.DEVELOPER, content.with_function_tools(functions) if functions else content
    )


def _assistant(
    message: Json, names: dict[str, str], keeps_reasoning: bool
) -> Iterator[tuple[Message, str]]:
    def on(channel: str, **header: str) -> Message:
        return Message(author=Author(role=Role.ASSISTANT), channel=channel, **header)

    reasoning = message.get("reasoning") or message.get("reasoning_content")
    if reasoning and keeps_reasoning:
        yield on("analysis"), _text({"content": reasoning})
    if _is_answer(message):
        yield on("final"), _text(message)
        return
    if text := _text(message):
        yield on("commentary"), text
    for call in message["tool_calls"]:
        name = call["function"]["name"][:256]  # maybe the model's own invention, so any text
        names[str(call.get("id"))] = names[""] = name
        # Text stays as the model wrote it, which is what it expects to read.
        arguments = call["function"].get("arguments") or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
        yield on("commentary", recipient=f"functions.{name}", content_type="json"), arguments


def _result(message: Json, names: dict[str, str]) -> Message:
    """One that names no known call answers the latest."""
    if not (name := names.get(str(message.get("tool_call_id"))) or names.get("")):
        raise RequestError("A `tool` message must come after the call that it answers.", "messages")
    author = Author.new(Role.TOOL, f"functions.{name}")
    return Message(author=author, channel="commentary", recipient="assistant")


def _bounded(given: Any, field: str) -> Any:
    """Refuses what the library would take too long or too much memory to encode in one go."""
    written = json.dumps(given, ensure_ascii=False, separators=(",", ":"))  # as it has a `default`
    fits, left = len(written.encode()) <= _MOST_PREAMBLE_BYTES, [given, written]
    while left and fits:
        match left.pop():
            case str(text):
                fits = not any(piece["cut"] for piece in _PIECE.finditer(text))
            case list(items):
                left += items
            case dict(entries):
                left += (*entries, *entries.values())
    if not fits:
        raise RequestError(
            f"In the harmony format, instructions and tools may have {_MOST_PREAMBLE_BYTES:,} "
            f"bytes in all, and no word of over {_PIECE_CHARS:,} characters.",
            field,
        )
    return given
