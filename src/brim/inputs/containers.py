"""Opens video and audio files with FFmpeg, in formats that cannot name another file or a URL."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from brim.errors import RequestError

_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,wav,w64,mp3,flac,aac,aiff,caf,amr,au"


@contextmanager
def opened(source: bytes | Path, what: str, field: str, **options: str) -> Iterator[InputContainer]:
    """FFmpeg's errors, here and in the block, become a refusal of `field`."""
    options |= {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "threads": "1"}
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
            av.open(file, "r", options=options, metadata_errors="ignore") as container,
        ):
            yield container
    except (av.FFmpegError, OSError) as error:
        raise RequestError(
            f"The {what} is broken, or not in a format that brim reads: {error.strerror}.", field
        ) from None


def packets(container: InputContainer, stream: av.stream.Stream) -> Iterator["av.Packet[Any]"]:
    """Those that exist: a recording that was cut short ends where it was cut."""
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except (av.InvalidDataError, av.EOFError):
        return
