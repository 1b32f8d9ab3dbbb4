"""Gemma 4's pictures and video."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from PIL import Image

from brim.config.declare import Json
from brim.config.media import ProcessorSettings as Settings
from brim.inputs.attachments import Kind
from brim.inputs.processors.base import Expansion, Piece, Saved, Size, VideoProcessor


class Gemma(VideoProcessor):
    """Each picture or frame is scaled, up or down, to the most whole tokens within a number."""

    defaults: ClassVar[Json] = {"image_mean": 0, "image_std": 1, "do_normalize": False}
    usual_fps = None

    def _configure(self, config: Json) -> None:
        if config["model_type"] == "gemma4":  # its tower starts by stretching 0…1 to -1…1
            self.deviation = tuple(each / 2 for each in self.deviation)
            self.mean = tuple(np.add(self.mean, self.deviation).tolist())
        self._video = self._read("video", "video_preprocessor_config.json") or Saved()
        vision = config["vision_config"]
        self.token_side = vision.get("patch_size", 16) * vision.get("pooling_kernel_size", 3)
        self._start = config.get("boi_token_id", 255999)
        self._end = config.get("eoi_token_id", 258882)
        self.token_ids = {"image": config.get("image_token_id", 258880)}
        video = config.get("video_token_id", 258884)
        # Some vocabularies do not have it.
        if self._tokenizer.absent or video in self._tokenizer.encode_all("<|video|>"):
            self.token_ids["video"] = video
        self.placeholders = {kind: f"<|{kind}|>" for kind in self.token_ids}

    def asked_pixels(self, settings: Settings) -> int:
        return (settings.max_soft_tokens or 0) * self.token_side**2

    def fit(self, size: Size, settings: Settings) -> Size:
        tokens = settings.max_soft_tokens or self._saved.max_soft_tokens or 280
        return self._within(size, min(tokens, self._most_tokens(1)))

    def fit_video(self, size: Size, settings: Settings, frames: int) -> Size:
        tokens = settings.max_soft_tokens or self._video.max_soft_tokens or 70
        return self._within(size, min(tokens, self._most_tokens(frames)))

    def _within(self, size: Size, most: int) -> Size:
        side = self.token_side
        growth = math.sqrt(most * side**2 / math.prod(size))
        width, height = (min(max(math.floor(growth * x / side), 1), most) * side for x in size)
        return width, height

    def expand(self, fitted: Image.Image, settings: Settings) -> Expansion:
        return self._expansion("image", Piece(fitted.size, [fitted.tobytes()]))

    def expand_video(
        self, pieces: list[Piece], times_s: Sequence[float], duration_s: float
    ) -> list[Expansion]:
        runs: list[Expansion] = []
        for piece, time_s in zip(pieces, times_s, strict=True):
            minutes, seconds = divmod(int(time_s), 60)
            stamp = self._tokenizer.encode_all(f"{' ' if runs else ''}{minutes:02}:{seconds:02} ")
            runs += Expansion(stamp), self._expansion("video", piece)
        return runs

    def _expansion(self, kind: Kind, piece: Piece) -> Expansion:
        tokens = [self.token_ids[kind]] * (math.prod(piece.size) // self.token_side**2)
        return Expansion([self._start, *tokens, self._end], [piece])
