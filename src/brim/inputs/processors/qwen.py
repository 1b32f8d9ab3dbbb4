"""Qwen's pictures and video."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from brim.config.declare import Json
from brim.config.media import ProcessorSettings as Settings
from brim.inputs.attachments import Kind
from brim.inputs.processors.base import Expansion, Piece, Size, VideoProcessor, bounds
from brim.ops.buffers import ceil_div, round_up

_DAY_S = 86400  # a header may claim any duration, and positions have 32 bits


class Qwen(VideoProcessor):
    """Qwen2-VL and Qwen2.5-VL: any size in whole tokens, with a time, row and column for each."""

    _VIDEO_TOKENS = 768  # for a pair of frames, as the models were trained
    defaults: ClassVar[Json] = {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }

    def _configure(self, config: Json) -> None:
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
        self._least = self._saved.min_pixels or self._saved.size.shortest_edge or 56 * 56
        self._most = self._saved.max_pixels or self._saved.size.longest_edge or 28 * 28 * 1280

    def fit(self, size: Size, settings: Settings) -> Size:
        least, most = bounds(settings)
        return self._within(size, least or self._least, most or self._most, 1)

    def fit_video(self, size: Size, settings: Settings, frames: int) -> Size:
        least, most = bounds(settings)
        most = most or min(self._most, self._VIDEO_TOKENS * self.token_side**2)
        return self._within(size, least or self._least, most, ceil_div(frames, self.frames))

    def _within(self, size: Size, least: float, most: float, pieces: int) -> Size:
        """Bounds are in pixels."""
        side, most_tokens = self.token_side, self._most_tokens(pieces)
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

    def asked_pixels(self, settings: Settings) -> int:
        return max(pixels or 0 for pixels in bounds(settings))

    def expand(self, fitted: Image.Image, settings: Settings) -> Expansion:
        return self._expansion("image", [Piece(fitted.size, [fitted.tobytes()])], 1)

    def expand_video(
        self, pieces: list[Piece], times_s: Sequence[float], duration_s: float
    ) -> list[Expansion]:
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

    defaults: ClassVar[Json] = {}

    def _configure(self, config: Json) -> None:
        super()._configure(config | {"vision_config": {"patch_size": 16} | config["vision_config"]})
        self._video = self._read("video", "video_preprocessor_config.json") or self._saved
        self.video_brackets = (
            config.get("vision_start_token_id", 151652),
            config.get("vision_end_token_id", 151653),
        )

    def fit_video(self, size: Size, settings: Settings, frames: int) -> Size:
        least, most = bounds(settings)
        least = least or self._video.size.shortest_edge or 128 * 32 * 32
        most = most or self._video.size.longest_edge or 768 * 32 * 32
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
