"""Reads a body, within a size and a deadline, and decodes it."""

import asyncio
import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from aiohttp import StreamReader, web

from brim.engine.framing import MALFORMED
from brim.errors import RequestError

PEER_DEADLINE_S = 60  # to send a whole body, or to take the next piece of an answer


class HttpError(RequestError):
    """Refused before a route saw it. vLLM names these errors by their status's phrase."""


def too_large(most_bytes: int, remedy: str = "") -> HttpError:
    return HttpError(f"The body is over the limit of {most_bytes:,} bytes.{remedy}", None, 413)


async def read_up_to(stream: StreamReader, most_bytes: int) -> bytearray:
    """It stops once it has more."""
    data = bytearray()
    while len(data) <= most_bytes and (piece := await stream.readany()):
        data += piece
    return data


async def read_body(request: web.BaseRequest, most_bytes: int, remedy: str = "") -> bytearray:
    try:
        if request.content.is_eof():
            body = bytearray(request.content.read_nowait())
        else:
            if request.transport and request.headers.get("Expect", "").lower() == "100-continue":
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async with asyncio.timeout(PEER_DEADLINE_S):
                body = await read_up_to(request.content, most_bytes)
    except TimeoutError:
        raise HttpError(f"The body took over {PEER_DEADLINE_S} s to come.", None, 408) from None
    except web.RequestPayloadError as error:
        raise HttpError(f"The body could not be read: {error}") from None
    if len(body) > most_bytes:
        raise too_large(most_bytes, remedy)
    return body


@contextmanager
def naming_the_field() -> Iterator[None]:
    """msgspec's errors become refusals."""
    try:
        yield
    except MALFORMED as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`", str(error))
        field = named[1] or named[2] if named else None
        raise HttpError(f"The body is not a valid request: {error}", field) from None


def decoded(body: bytearray, kind: Any) -> Any:
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    with naming_the_field():
        return msgspec.json.decode(body, type=kind, strict=False)
