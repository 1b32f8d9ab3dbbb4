"""Chosen frames of a video, decoded one at a time."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import av
import numpy as np
from PIL import Image

from brim.errors import RequestError
from brim.inputs.containers import opened, packets
from brim.inputs.pictures import resizing_bytes

DEADLINE_S = 60  # for decoding one video
_MOST_PACKETS = 1 << 19  # nearly five hours at 30 frames a second
_KEPT_FRAMES = 16  # the most that H.264 predicts from
_UNKNOWN = -(2**63)


class Video:
    """Making one counts the frames that are really there, and decodes none."""

    def __init__(self, source: bytes | Path, most_bytes: int) -> None:
        self._source = source
        self._coded_size: tuple[int, int]
        self._options = {"max_pixels": str(most_bytes // 24)}
        times, keys, shown = array("q"), bytearray(), bytearray()
        with opened(source, "video", "messages", **self._options) as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise RequestError("A video has no pictures that brim can decode.", "messages")
            self._stream_index = stream.index
            for packet in packets(container, stream):
                times.append(_UNKNOWN if packet.pts is None else packet.pts)
                keys.append(packet.is_keyframe)
                shown.append(not packet.is_discard)  # trimming on a phone only hides frames
                if len(times) > _MOST_PACKETS:
                    raise RequestError(f"A video has over {_MOST_PACKETS:,} frames.", "messages")
            self._coded_size = stream.width, stream.height
            self.size = round(stream.width * (stream.sample_aspect_ratio or 1)), stream.height
            self._pixel_bits: int = stream.format.padded_bits_per_pixel if stream.format else 48
            self.fps = float(stream.average_rate or stream.guessed_rate or 25)
            tick_s = float(stream.time_base or 0)
        self._times, self._keys = np.array(times), np.array(keys, bool)
        self._timed = _UNKNOWN not in times
        order = np.argsort(self._times, kind="stable") if self._timed else np.arange(len(times))
        self._packet_of = order[np.array(shown, bool)[order]]  # each frame's
        self.frames = len(self._packet_of)
        if not self.frames or not min(self.size):
            raise RequestError("A video has no frames, or frames too large to decode.", "messages")
        first, last = self._times[self._packet_of[[0, -1]]].tolist()
        if self._timed and (span_s := (last - first) * tick_s):
            measured = (self.frames - 1) / span_s  # a screen recording's header is far off
            self.fps = self.fps if abs(measured / self.fps - 1) < 0.01 else measured

    def scratch_bytes(self, wanted: tuple[int, int]) -> int:
        width, height = self._coded_size
        each = (_KEPT_FRAMES + 1) * self._pixel_bits // 8 + 6  # and two copies in RGB
        return each * width * height + resizing_bytes(self._coded_size, wanted)

    def decode(self, numbers: Sequence[int]) -> Iterator[tuple[Image.Image, bool]]:
        """Those frames, in order, and whether each was turned by a right angle.

        A frame that does not decode is replaced by the next that does, or else by the last.
        """
        places = self._packet_of[list(numbers)]
        wanted = self._times[places].tolist() if self._timed else list(numbers)
        frame, given = None, 0
        for count, frame in enumerate(self._frames(self._needed(places))):
            time = frame.pts if self._timed and frame.pts is not None else count
            while given < len(wanted) and time >= wanted[given]:
                given += 1
                yield _upright(frame)
        if frame is None:
            raise RequestError("No frame of a video could be decoded.", "messages")
        for _ in wanted[given:]:
            yield _upright(frame)

    def _needed(self, places: Any) -> Any:
        """Which packets to decode: each wanted one, and those back to its key frame."""
        needed = np.full(len(self._times), not self._timed)
        keys = np.flatnonzero(self._keys)
        for place in places:
            before = keys[(keys <= place) & (self._times[keys] <= self._times[place])]
            needed[before[-1] if len(before) else 0 : place + 1] = True
        return needed

    def _frames(self, needed: Any) -> Iterator[av.VideoFrame]:
        deadline_s = monotonic() + DEADLINE_S
        with opened(self._source, "video", "messages", **self._options) as container:
            stream: Any = container.streams[self._stream_index]
            decoder = stream.codec_context
            decoder.thread_count = 1
            padded = (self._coded_size[0] + 256) * (self._coded_size[1] + 320)
            decoder.options = {"max_pixels": str(padded)}  # no more than was charged for
            ends = needed & ~np.append(needed[1:], False)
            for packet, need, end in zip(packets(container, stream), needed, ends, strict=False):
                if monotonic() > deadline_s:
                    raise RequestError(f"A video took over {DEADLINE_S} s to decode.", "messages")
                if need:
                    with suppress(av.InvalidDataError):
                        yield from decoder.decode(packet)
                if end:
                    with suppress(av.InvalidDataError):
                        yield from decoder.decode(None)
                    decoder.flush_buffers()


def _upright(frame: av.VideoFrame) -> tuple[Image.Image, bool]:
    turns = round(frame.rotation / 90) % 4
    return Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), turns)), bool(turns % 2)
