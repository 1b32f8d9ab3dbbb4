"""A picture as a person sees it: upright, opaque, in 8-bit RGB or grey."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from brim.errors import RequestError

Colour = tuple[int, int, int]

# Some of Pillow's other formats run programs, or decode before their size is known.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_DRAFT_PIXELS = 25_000_000  # a larger JPEG is decoded at a half, a quarter or an eighth of its size
_PHOTOMETRIC, _ORIENTATION = 0x0106, 0x0112  # tags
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
            yield source if isinstance(source, Image.Image) else _from_array(np.asarray(source))
    except UnidentifiedImageError:
        raise RequestError(
            "An image is not a JPEG, PNG, WebP, GIF, BMP or TIFF file.", "messages"
        ) from None
    except Exception as error:  # the decoders raise a dozen kinds
        raise RequestError(f"An image could not be read: {error}", "messages") from None


def _from_array(values: Any) -> Image.Image:
    """PyTorch's pictures have their channels first, and may be floats from 0 to 255."""
    if values.ndim == 3 and values.shape[0] == 3 and values.shape[2] > 4:
        values = np.moveaxis(values, 0, -1)
    if values.ndim == 3 and values.dtype.kind == "f":
        if values.max() <= 1 and (values % 1).any():
            raise ValueError("its values must be from 0 to 255, not from 0 to 1")
        values = values.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(values)


class Picture:
    """Making one reads only the header. `size` may yet be turned by a right angle."""

    def __init__(self, source: Any, background: Colour) -> None:
        self._source, self._background = source, background
        with _opened(source) as image:
            self.size: tuple[int, int] = image.size
            if not min(self.size):
                raise ValueError("it is empty")
            self._jpeg = image is not source and image.format in ("JPEG", "MPO")
            opaque = not image.has_transparency_data
            self._pixel_bytes = 1 if opaque and image.mode in ("1", "L") else 4  # in Pillow
            copies = 2 if opaque and image.mode in ("1", "L", "P", "RGB", "CMYK") else 3
            self._flattening_bytes = copies * self._pixel_bytes
            # Some decoders hold the whole picture in a form of their own as well.
            by_format = {"WEBP": 12.0, "TIFF": 2.0 * self._pixel_bytes}
            self._decoder_bytes = by_format.get(image.format or "", 0)
            if isinstance(image, JpegImageFile) and image.info.get("progressive"):
                blocks = [across * down for _, across, down, _ in image.layer]
                self._decoder_bytes = 2 * sum(blocks) / max(blocks)

    def _shrink(self, wanted: tuple[int, int]) -> int:
        width, height = self.size
        if not self._jpeg or width * height <= _DRAFT_PIXELS:
            return 1
        room = min(width // wanted[0], height // wanted[1])
        return next(scale for scale in (8, 4, 2, 1) if scale <= max(room, 1))

    def scratch_bytes(self, wanted: tuple[int, int]) -> int:
        """The most that decoding, flattening and turning, or resizing to `wanted` hold."""
        size = self.size[0] // self._shrink(wanted) + 1, self.size[1] // self._shrink(wanted) + 1
        decoding = self._pixel_bytes * prod(size) + int(self._decoder_bytes * prod(self.size))
        resizing = resizing_bytes(size, wanted, self._pixel_bytes)
        return max(decoding, self._flattening_bytes * prod(size), resizing)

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


def resizing_bytes(size: tuple[int, int], wanted: tuple[int, int], pixel_bytes: int = 4) -> int:
    """The picture, the first of two passes, and the result; then the result and its bytes."""
    between, result = max(wanted[0] * size[1], wanted[1] * size[0]), wanted[0] * wanted[1]
    filters = 64 * (sum(size) + sum(wanted))
    return max(pixel_bytes * (prod(size) + between + result), 7 * result) + filters


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # viewers show a picture whose metadata is broken
        return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep grey, which Pillow would clip to 255."""
    values = np.asarray(image)
    top = float(np.nanmax(values))
    white = 65535 if ";16" in image.mode or top > 255 else 1 if top <= 1 else 255
    opaque = values != image.info["transparency"] if "transparency" in image.info else None
    values = np.multiply(values, 255 / white, dtype=np.float32)
    values = np.nan_to_num(values.round(out=values).clip(0, 255, out=values), copy=False)
    values = values.astype(np.uint8)
    zero_is_white = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
    grey = Image.fromarray(~values if zero_is_white else values)
    if opaque is not None:
        grey.putalpha(Image.fromarray(opaque))
    return grey


def _flattened(image: Image.Image, background: Colour) -> Image.Image:
    if image.mode[0] in "IF":
        image = _eight_bit(image)
    if not image.has_transparency_data:
        mode = "L" if image.mode in ("1", "L") else "RGB"
        return image if image.mode == mode else image.convert(mode)
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(image, mask=image)
    return flat
