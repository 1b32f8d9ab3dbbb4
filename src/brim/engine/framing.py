"""Messages on a stream of bytes: each is its length, then MessagePack."""

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

Message = TypeVar("Message")
MALFORMED = msgspec.DecodeError, UnicodeError, RecursionError  # from decoding any bytes
RECEIVE_BYTES = 1 << 16
HEADER_BYTES = 4
_ENCODER = msgspec.msgpack.Encoder()


def frame(message: Struct) -> bytearray:
    framed = bytearray(HEADER_BYTES)
    _ENCODER.encode_into(message, framed, HEADER_BYTES)
    framed[:HEADER_BYTES] = (len(framed) - HEADER_BYTES).to_bytes(HEADER_BYTES, "little")
    return framed


class Unframer(Generic[Message]):
    """Turns a byte stream, cut anywhere, back into messages of the type or union `kind`."""

    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        self._held = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._held += data
        messages = []
        while len(self._held) >= HEADER_BYTES:
            end = HEADER_BYTES + int.from_bytes(self._held[:HEADER_BYTES], "little")
            if len(self._held) < end:
                break
            with memoryview(self._held)[HEADER_BYTES:end] as body:  # pictures are not copied twice
                messages.append(self._decoder.decode(body))
            del self._held[:end]
        return messages
