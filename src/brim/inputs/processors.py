"""How each family of models sizes a picture, cuts it up, and writes it into the prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from brim.config.media import ProcessorSettings as Settings
from brim.config.media import VideoReading
from brim.errors import SetupError
from brim.inputs.attachments import MAX_FRAMES, Kind
from brim.inputs.tokenizer import Tokenizer
from brim.ops.buffers import Limits, ceil_div, round_up
from brim.weights.files import ModelFiles

Size = tuple[int, int]  # width, height
Json = dict[str, Any]

_DAY_S = 86400  # a header may claim any duration, and positions have 32 bits


@dataclass(frozen=True)
class Piece:
    """What the encoder takes whole."""

    size: Size
    frames: list[bytes]


@dataclass(frozen=True)
class Expansion:
    """A run of a prompt: text, or what stands for a picture or a video."""

    ids: Sequence[int]
    pieces: Sequence[Piece] = ()  # which take the placeholders in `ids`, in order
    positions: Any = None  # [ids, axes] from zero, if they do not simply count up


class Processor(ABC):
    placeholders: dict[Kind, str]  # as a template writes them
    token_ids: dict[Kind, int]
    token_side: int  # in pixels
    frames = 1  # of a video, in one piece
    video_brackets: tuple[int, ...] = ()  # tokens beside a video's placeholder that it replaces

    def __init__(self, config: Json, saved: Json, tokenizer: Tokenizer, limits: Limits) -> None:
        """`saved` is preprocessor_config.json, with the video's own under "video"."""
        self._saved, self._tokenizer, self._limits = saved, tokenizer, limits
        scale = saved.get("rescale_factor", 1 / 255) if saved.get("do_rescale", True) else 1
        mean, deviation = saved["image_mean"], saved["image_std"]
        if not saved.get("do_normalize", True):
            mean, deviation = 0, 1
        self.mean: Any = tuple((np.broadcast_to(mean, 3) / scale).tolist())
        self.deviation: Any = tuple((np.broadcast_to(deviation, 3) / scale).tolist())

    @abstractmethod
    def fit(self, size: Size, settings: Settings) -> Size:
        """The size that a picture is first brought to. Turning the one turns the other."""

    @abstractmethod
    def pixels(self, fitted: Size, settings: Settings) -> int:
        """How many the encoder will be given."""

    @abstractmethod
    def expand(self, fitted: Image.Image, settings: Settings) -> Expansion: ...

    @abstractmethod
    def resize(self, image: Image.Image, size: Size) -> Image.Image: ...


class Qwen(Processor):
    """Qwen2-VL and Qwen2.5-VL: any size in whole tokens, with a time, row and column for each."""

    _VIDEO_TOKENS = 768  # for a pair of frames, as the models were trained

    def __init__(self, config: Json, saved: Json, tokenizer: Tokenizer, limits: Limits) -> None:
        clip = {
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
        }
        super().__init__(config, clip | saved, tokenizer, limits)
        vision = config["vision_config"]
        self.token_side = vision.get("patch_size", 14) * vision.get("spatial_merge_size", 2)
        self.frames = vision.get("temporal_patch_size", 2)
        self.token_ids = {
            "image": config.get("image_token_id", 151655),
            "video": config.get("video_token_id", 151656),
        }
        self.placeholders = {
            kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in self.token_ids
        }
        timed = config["model_type"] == "qwen2_5_vl"
        self._per_second = vision.get("tokens_per_second", 4) if timed else None
        edges = saved.get("size") or {}
        self._least = saved.get("min_pixels") or edges.get("shortest_edge") or 56 * 56
        self._most = saved.get("max_pixels") or edges.get("longest_edge") or 28 * 28 * 1280

    def fit(self, size: Size, settings: Settings) -> Size:
        least, most = bounds(settings)
        return self._within(size, least or self._least, most or self._most, 1)

    def fit_video(self, size: Size, settings: Settings, frames: int) -> Size:
        least, most = bounds(settings)
        most = most or min(self._most, self._VIDEO_TOKENS * self.token_side**2)
        return self._within(size, least or self._least, most, ceil_div(frames, self.frames))

    def _within(self, size: Size, least: float, most: float, pieces: int) -> Size:
        """Bounds are in pixels. Several pieces together are kept to nine tenths of the context."""
        side, most_tokens = self.token_side, self._limits.max_media_tokens
        if pieces > 1:
            most_tokens = max(min(most_tokens, self._limits.max_model_len * 9 // 10 // pieces), 1)
        most = min(most, most_tokens * side**2)
        least = min(least, most)
        tokens = [round(length / side) for length in size]
        if math.prod(tokens) * side**2 > most:
            shrink = math.sqrt(math.prod(size) / most)
            tokens = [max(math.floor(length / shrink / side), 1) for length in size]
        elif math.prod(tokens) * side**2 < least:
            growth = math.sqrt(least / math.prod(size))
            tokens = [math.ceil(length * growth / side) for length in size]
        # Rounding up, of a very thin picture above all, may pass what the encoder holds.
        long = int(size[1] > size[0])
        tokens[1 - long] = min(tokens[1 - long], math.isqrt(most_tokens))
        tokens[long] = min(tokens[long], most_tokens // tokens[1 - long])
        return tokens[0] * side, tokens[1] * side

    def pixels(self, fitted: Size, settings: Settings) -> int:
        return math.prod(fitted)

    def resize(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self._saved.get("resample", Image.Resampling.BICUBIC))

    def expand(self, fitted: Image.Image, settings: Settings) -> Expansion:
        return self._expansion("image", [Piece(fitted.size, [fitted.tobytes()])], 1)

    def sample(self, frames: int, fps: float, asked: VideoReading) -> list[int]:
        """Evenly spaced: two a second and at most 32, unless told otherwise."""
        count = asked.num_frames or (MAX_FRAMES if asked.fps else 32)
        count = MAX_FRAMES if count < 0 else count
        if asked.fps or not asked.num_frames:
            count = min(count, max(int(frames / fps * (asked.fps or 2)), 4))
        return self._spread(min(count, frames, MAX_FRAMES), frames)

    def _spread(self, count: int, frames: int) -> list[int]:
        count = max(count // self.frames * self.frames, 1)
        return [at * frames // count for at in range(count)]

    def expand_video(
        self, pieces: list[Piece], times_s: Sequence[float], duration_s: float
    ) -> list[Expansion]:
        """`times_s` are those of the pieces' frames."""
        if self._per_second is None:
            return [self._expansion("video", pieces, 1)]
        piece_s = np.float32(self.frames * min(duration_s, _DAY_S) / len(times_s))
        return [self._expansion("video", pieces, self._per_second * piece_s)]

    def _expansion(self, kind: Kind, pieces: list[Piece], interval: Any) -> Expansion:
        width, height = (length // self.token_side for length in pieces[0].size)
        positions = np.indices((len(pieces), height, width), np.int32).reshape(3, -1).T
        positions[:, 0] = positions[:, 0].astype(np.float32) * interval
        return Expansion([self.token_ids[kind]] * len(positions), pieces, positions)


class Qwen3(Qwen):
    """Qwen3-VL: a video's pixels are bounded in all, and each pair of frames follows its time."""

    def __init__(self, config: Json, saved: Json, tokenizer: Tokenizer, limits: Limits) -> None:
        config = config | {"vision_config": {"patch_size": 16} | config["vision_config"]}
        super().__init__(config, {"image_mean": 0.5, "image_std": 0.5} | saved, tokenizer, limits)
        self.video_brackets = (
            config.get("vision_start_token_id", 151652),
            config.get("vision_end_token_id", 151653),
        )

    def fit_video(self, size: Size, settings: Settings, frames: int) -> Size:
        (least, most), edges = bounds(settings), self._saved["video"].get("size", {})
        least = least or edges.get("shortest_edge", 128 * 32 * 32)
        most = most or edges.get("longest_edge", 768 * 32 * 32)
        frames = round_up(frames, self.frames)
        return self._within(size, least / frames, most / frames, frames // self.frames)

    def _spread(self, count: int, frames: int) -> list[int]:
        return [round(at) for at in np.linspace(0, frames - 1, count)]

    def expand_video(
        self, pieces: list[Piece], times_s: Sequence[float], duration_s: float
    ) -> list[Expansion]:
        start, end = self.video_brackets
        runs: list[Expansion] = []
        for at, piece in enumerate(pieces):
            own_s = times_s[at * self.frames : (at + 1) * self.frames]
            stamp = self._tokenizer.encode_all(f"<{(own_s[0] + own_s[-1]) / 2:.1f} seconds>")
            runs += (
                Expansion([*stamp, start]),
                self._expansion("video", [piece], 1),
                Expansion([end]),
            )
        return runs


def bounds(settings: Settings) -> tuple[int | None, int | None]:
    size = settings.size
    return settings.min_pixels or size.shortest_edge, settings.max_pixels or size.longest_edge


class Idefics3(Processor):
    """SmolVLM: square tiles, each named by its row and column, then the whole picture as one."""

    _LONGEST = 4096

    def __init__(self, config: Json, saved: Json, tokenizer: Tokenizer, limits: Limits) -> None:
        super().__init__(config, {"image_mean": 0.5, "image_std": 0.5} | saved, tokenizer, limits)
        vision = config["vision_config"]
        self._tile: int = vision.get("image_size", 224)
        self.token_side = vision.get("patch_size", 32) * config.get("scale_factor", 2)
        self.token_ids = {"image": config.get("image_token_id", 128257)}
        self.placeholders = {"image": "<image>"}
        if (tile := saved.get("max_image_size", {}).get("longest_edge")) not in (None, self._tile):
            raise SetupError(f"The model takes tiles of {self._tile} pixels, and is given {tile}.")

    def fit(self, size: Size, settings: Settings) -> Size:
        longest = settings.size.longest_edge or self._saved.get("size", {}).get("longest_edge")
        longest = min(longest or 4 * self._tile, self._LONGEST)
        short = _shorter_side(size, longest)
        short = max(short + short % 2, 1)
        return (longest, short) if size[0] >= size[1] else (short, longest)

    def _grid(self, fitted: Size, settings: Settings) -> Size:
        """Columns and rows."""
        split = settings.do_image_splitting
        if not (self._saved.get("do_image_splitting", True) if split is None else split):
            return 1, 1
        longest = round_up(max(fitted), self._tile)
        long, short = longest // self._tile, ceil_div(_shorter_side(fitted, longest), self._tile)
        return (long, max(short, 1)) if fitted[0] >= fitted[1] else (max(short, 1), long)

    def pixels(self, fitted: Size, settings: Settings) -> int:
        tiles = math.prod(self._grid(fitted, settings))
        return (tiles + (tiles > 1)) * self._tile**2

    def resize(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self._saved.get("resample", Image.Resampling.LANCZOS))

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


_FAMILIES: dict[str, type[Processor]] = {
    "idefics3": Idefics3,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Qwen),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3),
}


def load_processor(
    config: Json, files: ModelFiles, tokenizer: Tokenizer, limits: Limits
) -> Processor:
    both = files.json("processor_config.json") or {}
    saved = both.get("image_processor") or files.json("preprocessor_config.json") or {}
    if _FAMILIES[config["model_type"]] is Qwen3:
        video = both.get("video_processor") or files.json("video_preprocessor_config.json")
        saved["video"] = video or saved.copy()
    processor = _FAMILIES[config["model_type"]](config, saved, tokenizer, limits)
    for kind, token in processor.token_ids.items():
        text = processor.placeholders[kind]
        if not tokenizer.absent and tokenizer.encode_all(text).count(token) != 1:
            raise SetupError(
                f"The tokenizer does not give the model's {kind} token ({token}) for {text}. Use "
                "the model's own tokenizer, or --language-model-only."
            )
    return processor
