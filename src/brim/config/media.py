"""The options for images, video and audio."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from brim.config.declare import Count, Period, Positive, option

_Byte = Annotated[int, Meta(ge=0, le=255)]
_Rate = Annotated[float, Meta(gt=0, le=1000)]
_SCALING_SETTINGS = "size", "min_pixels", "max_pixels", "fps", "do_sample_frames"
_OTHER_SETTINGS = {
    "idefics3": ("size", "do_image_splitting"),
    "gemma4": ("max_soft_tokens", "fps", "do_sample_frames"),
}


class MediaLimits(Struct, frozen=True, forbid_unknown_fields=True):
    image: Count = 999
    video: Count = 999
    audio: Count = 999


class Size(Struct, frozen=True, forbid_unknown_fields=True):
    shortest_edge: Positive | None = None
    longest_edge: Positive | None = None


class ProcessorSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """None leaves the checkpoint's own setting."""

    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    size: Size = Size()
    fps: _Rate | None = None
    do_image_splitting: bool | None = None
    do_sample_frames: bool | None = None
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] | None = None

    def __post_init__(self) -> None:
        if self.do_sample_frames is False:
            raise ValueError("a video's frames are always sampled; give num_frames or fps")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels is more than max_pixels")

    def objection(self, model_type: str) -> str | None:
        """To a setting of another kind of model: each scales, cuts tiles or counts tokens."""
        own = _OTHER_SETTINGS.get(model_type.removesuffix("_unified"), _SCALING_SETTINGS)
        for name in self.__struct_fields__:
            if name not in own and getattr(self, name) not in (None, Size()):
                return f"This model has no `{name}`. It takes {', '.join(own)}."
        return None


class ImageReading(Struct, frozen=True, forbid_unknown_fields=True):
    rgba_background_color: tuple[_Byte, _Byte, _Byte] = (255, 255, 255)


class VideoReading(Struct, frozen=True, forbid_unknown_fields=True):
    """-1 sets no limit."""

    num_frames: Annotated[int, Meta(ge=-1, le=2**60)] | None = None
    fps: Annotated[float, Meta(ge=-1, le=1000)] | None = None

    def __post_init__(self) -> None:
        if any(value is not None and -1 < value <= 0 for value in (self.num_frames, self.fps)):
            raise ValueError("num_frames and fps must be above 0, or -1")


class MediaReading(Struct, frozen=True, forbid_unknown_fields=True):
    image: ImageReading = ImageReading()
    video: VideoReading = VideoReading()


def _counts(value: Any) -> Any:
    """From `image=3,video=1` or `{"video": {"count": 1, "num_frames": 32}}`.

    What stands beside `count` only sizes vLLM's trial run.
    """
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        pairs = (pair.partition("=") for pair in value.lower().split(","))
        counts = {kind.strip(): count.strip() for kind, _, count in pairs}
        if not all(counts.values()):
            raise ValueError('expected image=3,video=1 or {"image":3,"video":1}')
        return counts
    value = json.decode(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        return value
    return {kind: n.get("count", 999) if isinstance(n, dict) else n for kind, n in value.items()}


def _hosts(value: Any) -> Any:
    hosts = value if isinstance(value, list | tuple) else [value]
    if any(mark in str(host) for host in hosts for mark in "/,*"):
        raise ValueError("expected hosts' names alone, as in `a.example b.example`")
    return value


@dataclass(frozen=True, kw_only=True)
class MediaOptions:
    """Images and video"""

    limit_mm_per_prompt: MediaLimits = option(
        MediaLimits(),
        'The most items of each kind in a prompt, as `image=3,video=1` or `{"image":3}`; 999 if '
        "not given. Only 0 for both changes the plan.",
        respell=_counts,
    )
    language_model_only: bool = option(False, "Leave the vision encoder out, and take only text.")
    mm_processor_kwargs: ProcessorSettings = option(
        ProcessorSettings(),
        "`min_pixels`, `max_pixels`, `size`, `fps`, `do_image_splitting` and `max_soft_tokens`, "
        "in place of the checkpoint's.",
        spare=("use_fast",),
    )
    trust_request_mm_kwargs: bool = option(False, "Let a request give the last or the next.")
    media_io_kwargs: MediaReading = option(
        MediaReading(), "`video.num_frames`, `video.fps` and `image.rgba_background_color`."
    )
    allowed_local_media_path: str | None = option(None, "The folder that `file://` URLs may name.")
    allowed_media_domains: tuple[str, ...] = option(
        (),
        "The only hosts that media may come from, private or not. The default is any public one.",
        respell=_hosts,
    )
    image_fetch_timeout: Period = option(
        5.0, "Seconds to fetch an image.", env="VLLM_IMAGE_FETCH_TIMEOUT"
    )
    video_fetch_timeout: Period = option(
        30.0, "Seconds to fetch a video.", env="VLLM_VIDEO_FETCH_TIMEOUT"
    )
    media_url_allow_redirects: bool = option(
        True, "Follow redirects when fetching.", env="VLLM_MEDIA_URL_ALLOW_REDIRECTS"
    )
    max_media_download_size_mb: Positive = option(
        256, "The largest file to fetch, in MiB.", env="VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
    )

    @property
    def takes_pictures(self) -> bool:
        limits = self.limit_mm_per_prompt
        return not self.language_model_only and bool(limits.image or limits.video)
