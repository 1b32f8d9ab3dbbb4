"""The pictures and videos that come with a prompt, before any of them has been opened."""

import binascii
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from brim.errors import RequestError

Kind = Literal["image", "video"]
MAX_FRAMES = 768

# The kind of each type of content part, and the key that holds its source.
_PARTS: dict[str, tuple[Kind, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "image_pil": ("image", "image_pil"),
    "video_url": ("video", "video_url"),
}


@dataclass(frozen=True)
class Attachment:
    """`source` is a URL, a file's bytes or path, a picture in memory, or a video's `Frames`."""

    kind: Kind
    source: Any


@dataclass(frozen=True)
class Frames:
    """A video that is already a sequence of pictures, all of which are shown."""

    pictures: Any
    fps: float | None = None  # of the video that they were taken from
    numbers: Sequence[int] | None = None  # their places among its frames
    total: int | None = None


@dataclass(frozen=True)
class Rendered:
    """A prompt with one placeholder for each attachment."""

    text: str
    attachments: tuple[Attachment, ...] = ()
    ids: "array[int] | None" = None  # in place of `text`, from a format that makes its own tokens


def from_part(part: Any) -> Attachment | None:
    """None for a part that is not a picture or a video."""
    if not isinstance(part, dict) or str(part.get("type")) not in _PARTS:
        return None
    kind, key = _PARTS[part["type"]]
    source = part.get(key)
    if key == "image_pil" and _is_picture(source):
        return Attachment(kind, source)
    url = source.get("url") if isinstance(source, dict) else source
    if not isinstance(url, str) or not url:
        raise RequestError(f'A part of type {key!r} needs `"{key}": {{"url": ...}}`.', "messages")
    return from_url(kind, url)


def from_data(data: dict[str, Any]) -> tuple[Attachment, ...]:
    """vLLM's `multi_modal_data`. A video is its frames, or a pair of them and `{"fps": ...}`."""
    if others := data.keys() - {"image", "video"}:
        raise RequestError(f"`multi_modal_data` may hold `image` and `video`, not {others}.")
    given = {kind: value for kind, value in data.items() if value is not None}
    images, videos = given.get("image", []), given.get("video", [])
    if not isinstance(images, list | tuple):
        images = images if getattr(images, "ndim", 0) == 4 else [images]
    if not isinstance(videos, list) or (videos and _is_picture(videos[0])):
        videos = [videos]
    return tuple(
        [from_url("image", it) if isinstance(it, str) else Attachment("image", it) for it in images]
        + list(map(_video, videos))
    )


def _is_picture(value: Any) -> bool:
    return hasattr(value, "getbands") or getattr(value, "ndim", 0) == 3


def _video(given: Any) -> Attachment:
    match given:
        case str():
            return from_url("video", given)
        case bytes() | Path():
            return Attachment("video", given)
        case (frames, dict(about)):
            total = about.get("total_num_frames") or len(frames)
            spread = (at * total // len(frames) for at in range(len(frames)))
            numbers = list(about.get("frames_indices", spread))
            return Attachment("video", Frames(frames, about.get("fps"), numbers, total))
    return Attachment("video", Frames(given))


def from_url(kind: Kind, url: str) -> Attachment:
    """A data URL is decoded here, so that its text need not be kept."""
    if url[:5].lower() != "data:":
        return Attachment(kind, url)
    head = url[:200].partition(",")[0].lower()
    if not head.endswith(";base64"):
        raise RequestError("A data URL must begin as in `data:image/png;base64,`.", "messages")
    if kind == "video" and head.startswith("data:video/jpeg"):  # vLLM's list of frames
        if url.count(",") > MAX_FRAMES:
            raise RequestError(f"A video may have at most {MAX_FRAMES} frames.", "messages")
        return Attachment(kind, Frames([_unbase64(frame) for frame in url.split(",")[1:]]))
    return Attachment(kind, _unbase64(url[len(head) + 1 :]))


def _unbase64(text: str) -> bytes:
    """In either alphabet, with or without line breaks and padding."""
    text = text.translate(str.maketrans("-_", "+/", "= \t\r\n"))
    text += "=" * (-len(text) % 4)
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        raise RequestError("A data URL is not valid base64.", "messages") from None
