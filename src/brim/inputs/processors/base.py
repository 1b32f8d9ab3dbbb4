"""What the front end asks of a family's processor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from brim.config.media import ProcessorSettings as Settings
from brim.config.media import VideoReading
from brim.inputs.attachments import MAX_FRAMES, Kind
from brim.inputs.tokenizer import Tokenizer
from brim.ops.buffers import Limits

Size = tuple[int, int]  # width, height
Json = dict[str, Any]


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
    defaults: ClassVar[Json]  # of its saved settings
    placeholders: dict[Kind, str]  # as a template writes them
    token_ids: dict[Kind, int]
    token_side: int  # in pixels
    video_brackets: tuple[int, ...] = ()  # tokens beside a video's placeholder that it replaces

    def __init__(self, config: Json, saved: Json, tokenizer: Tokenizer, limits: Limits) -> None:
        """`saved` is preprocessor_config.json, with the video's own under "video"."""
        saved = self.defaults | {name: x for name, x in saved.items() if x is not None}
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
    def expand(self, fitted: Image.Image, settings: Settings) -> Expansion: ...

    def pixels(self, fitted: Size, settings: Settings) -> int:
        """How many the encoder will be given."""
        return fitted[0] * fitted[1]

    def asked_pixels(self, settings: Settings) -> int:
        """How large a piece these settings ask for, if they say."""
        return 0

    def resize(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self._saved.get("resample", Image.Resampling.BICUBIC))


class VideoProcessor(Processor):
    frames = 1  # in one piece
    usual_fps: float | None = 2

    @abstractmethod
    def fit_video(self, size: Size, settings: Settings, frames: int) -> Size: ...

    @abstractmethod
    def expand_video(
        self, pieces: list[Piece], times_s: Sequence[float], duration_s: float
    ) -> list[Expansion]:
        """`times_s` are those of the pieces' frames."""

    def sample(self, frames: int, fps: float, asked: VideoReading) -> list[int]:
        """Evenly spaced: at the usual rate and at most 32, unless told otherwise."""
        count = asked.num_frames or (MAX_FRAMES if asked.fps else 32)
        count = MAX_FRAMES if count < 0 else count
        if rate := asked.fps or (None if asked.num_frames else self.usual_fps):
            count = min(count, max(int(frames / fps * rate), 4))
        return self._spread(min(count, frames, MAX_FRAMES), frames)

    def _spread(self, count: int, frames: int) -> list[int]:
        count = max(count // self.frames * self.frames, 1)
        return [at * frames // count for at in range(count)]

    def _most_tokens(self, pieces: int) -> int:
        """For each of them. Several together are kept to nine tenths of the context."""
        most, context = self._limits.max_media_tokens, self._limits.max_model_len
        return most if pieces == 1 else max(min(most, context * 9 // 10 // pieces), 1)


def bounds(settings: Settings) -> tuple[int | None, int | None]:
    size = settings.size
    return settings.min_pixels or size.shortest_edge, settings.max_pixels or size.longest_edge
