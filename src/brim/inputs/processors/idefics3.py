"""SmolVLM's pictures."""

import math
from typing import ClassVar

from PIL import Image

from brim.config.declare import Json
from brim.config.media import ProcessorSettings as Settings
from brim.errors import SetupError
from brim.inputs.processors.base import Expansion, Piece, Processor, Size
from brim.ops.buffers import ceil_div, round_up


class Idefics3(Processor):
    """SmolVLM: square tiles, each named by its row and column, then the whole picture as one."""

    _LONGEST = 4096
    defaults: ClassVar[Json] = {"resample": Image.Resampling.LANCZOS.value}

    def _configure(self, config: Json) -> None:
        vision = config["vision_config"]
        self._tile: int = vision.get("image_size", 224)
        self.token_side = vision.get("patch_size", 32) * config.get("scale_factor", 2)
        self.token_ids = {"image": config.get("image_token_id", 128257)}
        self.placeholders = {"image": "<image>"}
        if (tile := self._saved.max_image_size.longest_edge) not in (None, self._tile):
            raise SetupError(f"The model takes tiles of {self._tile} pixels, and is given {tile}.")

    def fit(self, size: Size, settings: Settings) -> Size:
        longest = settings.size.longest_edge or self._saved.size.longest_edge
        longest = min(longest or 4 * self._tile, self._LONGEST)
        short = _shorter_side(size, longest)
        short = max(short + short % 2, 1)
        return (longest, short) if size[0] >= size[1] else (short, longest)

    def _grid(self, fitted: Size, settings: Settings) -> Size:
        """Columns and rows."""
        split = settings.do_image_splitting
        if not (self._saved.do_image_splitting if split is None else split):
            return 1, 1
        longest = round_up(max(fitted), self._tile)
        long, short = longest // self._tile, ceil_div(_shorter_side(fitted, longest), self._tile)
        return (long, max(short, 1)) if fitted[0] >= fitted[1] else (max(short, 1), long)

    def pixels(self, fitted: Size, settings: Settings) -> int:
        tiles = math.prod(self._grid(fitted, settings))
        return (tiles + (tiles > 1)) * self._tile**2

    def expand(self, fitted: Image.Image, settings: Settings) -> Expansion:
        tile, (columns, rows) = self._tile, self._grid(fitted.size, settings)
        fake, tokens = "<fake_token_around_image>", "<image>" * (tile // self.token_side) ** 2
        whole, tiles, text = self.resize(fitted, (columns * tile, rows * tile)), [], ""
        if rows * columns > 1:
            for row in range(rows):
                for column in range(columns):
                    left, top = column * tile, row * tile
                    tiles.append(whole.crop((left, top, left + tile, top + tile)).tobytes())
                    text += f"{fake}<row_{row + 1}_col_{column + 1}>{tokens}"
                text += "\n"
            text += "\n"
        tiles.append(self.resize(whole, (tile, tile)).tobytes())
        ids = self._tokenizer.encode_all(f"{text}{fake}<global-img>{tokens}{fake}")
        return Expansion(ids.tolist(), [Piece((tile, tile), [each]) for each in tiles])


def _shorter_side(size: Size, longest: int) -> int:
    """Rounded exactly as the reference rounds it."""
    aspect = size[0] / size[1]
    return int(longest / aspect if size[0] >= size[1] else longest * aspect)
