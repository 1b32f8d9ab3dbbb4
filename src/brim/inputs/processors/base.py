"""What the front end asks of a family's processor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct, field
from PIL import Image

from brim.config.declare import Json
from brim.config.media import ProcessorSettings as Settings
from brim.config.media import VideoReading
from brim.inputs.attachments import MAX_FRAMES, Kind
from brim.inputs.tokenizer import Tokenizer
from brim.ops.buffers import Limits
from brim.weights.fields import Positive, read_fields
from brim.weights.fields import Size as Whole
from brim.weights.files import ModelFiles

Size = tuple[int, int]  # width, height


class Edges(Struct):
    shortest_edge: Whole | None = None
    longest_edge: Whole | None = None


class Saved(Struct):
    """A checkpoint's settings for its pictures, or for its videos."""

    image_mean: float | list[float] = 0.5
    image_std: float | list[float] = 0.5
    do_resize: bool = True
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    resample: Image.Resampling = Image.Resampling.BICUBIC
    size: Edges = field(default_factory=Edges)
    min_pixels: Whole | None = None  # Qwen's
    max_pixels: Whole | None = None
    max_image_size: Edges = field(default_factory=Edges)  # SmolVLM's
    do_image_splitting: bool = True
    max_soft_tokens: Whole | None = None  # Gemma's

    def __post_init__(self) -> None:
        if not self.do_resize:
            raise ValueError(
                "do_resize is false, but brim fits every picture to the model. Set it to true, or "
                "pass --language-model-only"
            )
        sizes = {np.size(self.image_mean), np.size(self.image_std)}
        if sizes - {1, 3} or not np.all(self.image_std):
            raise ValueError("image_mean and image_std need 1 or 3 values, and the latter no zero")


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
    defaults: ClassVar[Json] = {}  # where they differ from those of `Saved`
    placeholders: dict[Kind, str]  # as a template writes them
    token_ids: dict[Kind, int]
    token_side: int  # in pixels
    video_brackets: tuple[int, ...] = ()  # tokens beside a video's placeholder that it replaces

    def __init__(
        self, config: Json, files: ModelFiles, tokenizer: Tokenizer, limits: Limits
    ) -> None:
        self._files, self._tokenizer, self._limits = files, tokenizer, limits
        saved = self._saved = self._read("image", "preprocessor_config.json") or Saved(
            **self.defaults
        )
        scale = saved.rescale_factor if saved.do_rescale else 1
        mean, deviation = (saved.image_mean, saved.image_std) if saved.do_normalize else (0, 1)
        self.mean: Any = tuple((np.broadcast_to(mean, 3) / scale).tolist())
        self.deviation: Any = tuple((np.broadcast_to(deviation, 3) / scale).tolist())
        self._configure(config)

    @abstractmethod
    def _configure(self, config: Json) -> None:
        """Sets `placeholders`, `token_ids`, `token_side`, and what else the family needs."""

    def _read(self, kind: Kind, older: str) -> Saved | None:
        """Newer checkpoints keep both kinds in processor_config.json, older ones a file each."""
        both = self._files.json("processor_config.json") or {}
        if not (given := both.get(f"{kind}_processor") or self._files.json(older)):
            return None
        where = f"the {kind} processor's settings ({older} or processor_config.json)"
        given = {name: x for name, x in read_fields(given, Json, where).items() if x is not None}
        return read_fields(self.defaults | given, Saved, where)

    @abstractmethod
    def fit(self, size: Size, settings: Settings) -> Size:
        """The size that a picture is first brought to. Swapping its sides swaps these."""

    @abstractmethod
    def expand(self, fitted: Image.Image, settings: Settings) -> Expansion: ...

    def pixels(self, fitted: Size, settings: Settings) -> int:
        """How many the encoder will be given."""
        return fitted[0] * fitted[1]

    def asked_pixels(self, settings: Settings) -> int:
        """How large a piece these settings ask for, if they say."""
        return 0

    def resize(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self._saved.resample)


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
    """The least and most pixels. Despite their names, Qwen's edges count pixels too."""
    size = settings.size
    return settings.min_pixels or size.shortest_edge, settings.max_pixels or size.longest_edge
