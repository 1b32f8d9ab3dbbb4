"""A picture as a person sees it: upright, opaque, in 8-bit RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from brim.errors import RequestError

Colour = tuple[int, int, int]

# Some of Pillow's other formats run programs, or decode before their size is known.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_DRAFT_PIXELS = 25_000_000  # a larger JPEG is decoded at a half, a quarter or an eighth of its size
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def _opened(source: Any) -> Iterator[Image.Image]:
    try:
        if isinstance(source, bytes | Path):
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
                yield Image.open(file, formats=_FORMATS)
        else:
            yield source if isinstance(source, Image.Image) else Image.fromarray(np.asarray(source))
    except UnidentifiedImageError:
        raise RequestError(
            "An image is not a JPEG, PNG, WebP, GIF, BMP or TIFF file.", "messages"
        ) from None
    except Exception as error:  # the decoders raise a dozen kinds
        raise RequestError(f"An image could not be read: {error}", "messages") from None


class Picture:
    """Making one reads only the header. `size` may yet be turned by a right angle."""

    def __init__(self, source: Any, background: Colour) -> None:
        self._source, self._background = source, background
        with _opened(source) as image:
            self.size: tuple[int, int] = image.size
            if not min(self.size):
                raise ValueError("it is empty")
            self._jpeg = image is not source and image.format in ("JPEG", "MPO")
            plain = image.mode in ("RGB", "L") and not image.has_transparency_data
            self._copies = 2 if plain else 3
            # These decoders hold the whole picture in a form of their own as well.
            progressive = self._jpeg and image.info.get("progressive")
            self._own_bytes = 8 if progressive or image.format in ("WEBP", "TIFF") else 0

    def _shrink(self, wanted: tuple[int, int]) -> int:
        width, height = self.size
        if not self._jpeg or width * height <= _DRAFT_PIXELS:
            return 1
        room = min(width // wanted[0], height // wanted[1])
        return next(scale for scale in (8, 4, 2, 1) if scale <= max(room, 1))

    def scratch_bytes(self, wanted: tuple[int, int]) -> int:
        """The most that decoding and then resizing to `wanted` hold. Pillow has 4 bytes a pixel."""
        width, height = (-(-side // self._shrink(wanted)) for side in self.size)
        decoding = 4 * self._copies * width * height + self._own_bytes * self.size[0] * self.size[1]
        return max(decoding, resizing_bytes((width, height), wanted))

    def decode(self, wanted: tuple[int, int]) -> tuple[Image.Image, bool]:
        """The picture, and whether its sides have changed places."""
        with _opened(self._source) as image:
            if image.size != self.size:
                raise ValueError("it changed while it was being read")
            if (shrink := self._shrink(wanted)) > 1:
                image.draft(None, (image.width // shrink, image.height // shrink))
            image.load()
            orientation = _orientation(image)
            flat = _flattened(image, self._background)
        del image
        if orientation not in _UPRIGHT:
            return flat, False
        return flat.transpose(_UPRIGHT[orientation]), orientation >= 5


def resizing_bytes(size: tuple[int, int], wanted: tuple[int, int]) -> int:
    """The picture, the first of two passes, and the result; then the result and its bytes."""
    between, result = max(wanted[0] * size[1], wanted[1] * size[0]), wanted[0] * wanted[1]
    filters = 64 * (sum(size) + sum(wanted))
    return max(4 * (size[0] * size[1] + between + result), 7 * result) + filters


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # viewers show a picture whose metadata is broken
        return 1


def _flattened(image: Image.Image, background: Colour) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip these to 255
        values = np.asarray(image)
        top = float(np.nanmax(values))
        white = 65535 if ";16" in image.mode or top > 255 else 1 if top <= 1 else 255
        scaled = np.multiply(values, 255 / white, dtype=np.float32)
        del values
        scaled = np.nan_to_num(scaled.round(out=scaled).clip(0, 255, out=scaled), copy=False)
        image = Image.fromarray(scaled.astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(image, mask=image)
    return flat
