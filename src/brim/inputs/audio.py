"""A recording, decoded as far as it is needed, and the spectra that Whisper listens to."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from brim.errors import RequestError
from brim.inputs.containers import opened, packets

Samples = NDArray[np.int16]

RATE = 16000
_FFT, _HOP = 400, 160
_LOWEST_RATE = 4000  # below it, a few bytes could stand for hours


def _decode(source: bytes) -> Iterator[Samples]:
    """Mono, at `RATE`, a packet at a time."""
    with opened(source, "recording", "file", max_pixels="1") as container:
        stream: Any = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise RequestError("The file has no sound that brim can decode.", "file")
        resampler, form = av.AudioResampler("s16", "mono", RATE), None
        for packet in chain(packets(container, stream), [None]):
            frames = []
            with suppress(av.InvalidDataError):  # as a player skips a damaged packet
                frames = stream.decode(packet)
            for frame in frames:
                if frame.rate < _LOWEST_RATE:
                    raise RequestError(
                        f"The recording has only {frame.rate} samples a second.", "file"
                    )
                if form != (form := (frame.rate, frame.format.name, frame.layout.name)):
                    resampler = av.AudioResampler("s16", "mono", RATE)  # files joined end to end
                yield from _samples(resampler.resample(frame))
        yield from _samples(resampler.resample(None))


def _samples(frames: list[av.AudioFrame]) -> Iterator[Samples]:
    return (frame.to_ndarray()[0].astype(np.int16) for frame in frames)


class Recording:
    """Read in windows of at most `most` samples."""

    def __init__(self, source: bytes, most: int) -> None:
        self._pieces, self._most = _decode(source), most
        self._held: Samples = np.zeros(0, np.int16)
        self.start = 0  # of the next window, in samples

    def window(self) -> tuple[Samples, bool]:
        """The next one, and whether it is the last. Any other ends in a pause near its limit."""
        pieces, length = [self._held], len(self._held)
        while length <= self._most and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            length += len(piece)
        self._held = np.concatenate(pieces)
        if length <= self._most:
            return self._held, True
        step = RATE // 10
        first = self._most - self._most // 6 // step * step
        spans = self._held[first : self._most].astype(np.float32).reshape(-1, step)
        return self._held[: first + int(np.square(spans).sum(1).argmin()) * step + step // 2], False

    def advance(self, samples: int) -> None:
        self._held, self.start = self._held[samples:], self.start + samples


@cache
def _filters(bins: int) -> list[tuple[slice, NDArray[np.float32]]]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    per_log = 27 / np.log(6.4)
    mels = np.linspace(0, 15 + np.log(RATE / 2000) * per_log, bins + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) / per_log))
    hertz, filters = np.fft.rfftfreq(_FFT, 1 / RATE), []
    for at in range(bins):
        low, top, high = corners[at : at + 3]
        band = slice(*np.searchsorted(hertz, [low, high]))
        weights = np.interp(hertz[band], [low, top, high], [0, 2 / (high - low), 0])
        filters.append((band, weights.astype(np.float32)[:, None]))
    return filters


def log_mel(samples: Samples, window: int, bins: int) -> NDArray[np.float32]:
    """[frames, bins] of `samples`, which silence fills up to `window`."""
    wave = np.zeros(window, np.float32)
    wave[: len(samples)] = samples / np.float32(32768)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(wave, _FFT // 2, "reflect"), _FFT)
    frames = frames[: min(window, len(samples) + _FFT // 2) : _HOP]
    hann = np.hanning(_FFT + 1)[:-1].astype(np.float32)
    power = np.square(np.abs(np.fft.rfft(frames * hann))).T.copy()
    mel = np.zeros((window // _HOP, bins), np.float32)
    for at, (band, weights) in enumerate(_filters(bins)):  # a product would wake BLAS's threads
        mel[: len(frames), at] = (power[band] * weights).sum(0)
    mel = np.log10(np.maximum(mel, 1e-10))
    mel[:] = (np.maximum(mel, mel.max() - 8) + 4) / 4
    return mel
