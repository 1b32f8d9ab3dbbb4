"""`brim chat`, with `vllm chat`'s flags."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from brim.cli.main import COMMANDS
from brim.config.flags import Parser, hyphenated
from brim.errors import RequestError, SetupError

PATIENCE_S = 600  # for the next bytes of an answer, which may be waiting its turn


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: Delta


class _Event(msgspec.Struct):
    choices: tuple[_Choice, ...] = ()
    error: dict[str, Any] | str | None = None


def _deltas(data: bytes) -> list[Delta]:
    try:
        event = msgspec.json.decode(data, type=_Event)
    except ValueError as error:
        raise RequestError(f"The server sent something other than a chat: {error}") from None
    if found := event.error:
        raise RequestError(str(found.get("message", found) if isinstance(found, dict) else found))
    return [choice.delta for choice in event.choices]


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None

    def lines(self, path: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
        local = urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")
        opener = build_opener(ProxyHandler({} if local else None))
        try:
            request = Request(self.url + path, json.dumps(body).encode() if body else None)
            request.add_header("Content-Type", "application/json")
            if self.key:
                request.add_unredirected_header("Authorization", f"Bearer {self.key.strip()}")
            with opener.open(request, timeout=PATIENCE_S) as response:
                yield from response
        except HTTPError as error:
            if error.code == 401:
                raise SetupError(f"{self.url} wants a valid --api-key.") from None
            message = f"{self.url}{path} answered {error.code} {error.reason}."
            with suppress(ValueError, LookupError, TypeError):
                message = json.load(error)["error"]["message"]
            raise RequestError(message, status=error.code) from None
        except (OSError, HTTPException) as error:
            raise SetupError(
                f"No answer from {self.url} ({getattr(error, 'reason', error)}). "
                "Start `brim serve`, or pass --url."
            ) from None

    def first_model(self) -> str:
        with suppress(RequestError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
            return str(json.loads(b"".join(self.lines("/models")))["data"][0]["id"])
        raise SetupError(f"{self.url}/models lists no model. Check --url; it usually ends in /v1.")

    def answer(self, model: str, messages: list[dict[str, str]]) -> Iterator[Delta]:
        body = {"model": model, "messages": messages, "stream": True}
        for line in self.lines("/chat/completions", body):
            if line.strip() == b"data: [DONE]":
                return
            if line.startswith(b"data:"):
                yield from _deltas(line[5:])
        raise RequestError("The server stopped in the middle of its answer.")


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="brim chat", description=COMMANDS["chat"])
    parser.add_argument("--url", default="http://localhost:8000/v1", help="Default: %(default)s.")
    parser.add_argument("--model-name", help="Default: the first that the server lists.")
    parser.add_argument("--api-key", help="Default: OPENAI_API_KEY.")
    parser.add_argument("--system-prompt", help="The system message.")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Send one message and exit.")
    given = parser.parse_args(hyphenated(words))
    url = given.url.rstrip("/")
    if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\S*)?", url):
        parser.error(f"--url {url}: expected an address such as http://localhost:8000/v1")
    key = given.api_key or os.environ.get("OPENAI_API_KEY")
    client = Client(url if urlsplit(url).path else f"{url}/v1", key)
    messages = [{"role": "system", "content": given.system_prompt}] if given.system_prompt else []
    try:
        model = given.model_name or client.first_model()
        if given.quick is not None:
            _exchange(client, model, messages, given.quick)
        else:
            _converse(client, model, messages)
    except RequestError as error:
        raise SetupError(str(error)) from None
    return 0


def _exchange(client: Client, model: str, messages: list[dict[str, str]], text: str) -> None:
    """Only a finished exchange joins `messages`. Reasoning goes to stderr, and is not kept."""
    question, pieces = {"role": "user", "content": text}, []
    try:
        for delta in client.answer(model, [*messages, question]):
            print(delta.reasoning or "", end="", file=sys.stderr, flush=True)
            pieces.append(delta.content or "")
            print(pieces[-1], end="", flush=True)
    finally:
        if pieces:
            print()
    messages += [question, {"role": "assistant", "content": "".join(pieces)}]


def _converse(client: Client, model: str, messages: list[dict[str, str]]) -> None:
    start, typed = len(messages), sys.stdin.isatty()
    if typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
        print(f"Talking to {model}. Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.")
    while True:
        try:
            text = input("> " if typed else "").strip()
        except EOFError:
            return
        try:
            if text == "/clear":
                del messages[start:]
            elif text:
                _exchange(client, model, messages, text)
        except (RequestError, KeyboardInterrupt) as error:
            if not typed:
                raise
            print(error, file=sys.stderr)
