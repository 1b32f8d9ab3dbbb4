"""From a prompt's attachments to the engine's pixels, each step charged before it is taken."""

import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
from PIL import Image

from brim.config.media import MediaReading, ProcessorSettings, VideoReading
from brim.config.media import Size as Edges
from brim.engine.messages import Media
from brim.errors import RequestError
from brim.frontend.downloads import Downloads
from brim.frontend.params import Params
from brim.frontend.pool import Pool
from brim.frontend.tasks import in_thread
from brim.inputs.attachments import Attachment, Frames
from brim.inputs.pictures import Picture
from brim.inputs.processors import load_processor
from brim.inputs.processors.base import Expansion, Piece, Size, VideoProcessor, bounds
from brim.inputs.tokenizer import Tokenizer
from brim.memory.admission import HEADER_BYTES, MIB, Shares
from brim.ops.buffers import ceil_div
from brim.startup import Launch

T = TypeVar("T")


@dataclass(frozen=True)
class Attached:
    """A prompt's pictures and videos, still unopened, and how they are to be treated."""

    items: tuple[Attachment, ...]
    processing: ProcessorSettings
    reading: MediaReading


@dataclass(frozen=True)
class Seen:
    """A prompt whose placeholders have been expanded."""

    ids: "array[int]"
    media: list[Media]
    positions: bytes


@dataclass(frozen=True)
class _Job:
    """An attachment whose header has been read."""

    size: Size
    tokens: int
    kept_bytes: int
    scratch_bytes: int
    run: Callable[[], list[Expansion]]


def _read(name: str, params: Params, kind: type[T]) -> T:
    given = dict(getattr(params, name) or {})
    if isinstance(fps := given.get("fps"), list) and len(set(map(str, fps))) < 2:
        given["fps"] = fps[0] if fps else None  # qwen-vl-utils gives one for each video
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"`{name}`: {error}", name) from None


class Vision:
    def __init__(self, launch: Launch, tokenizer: Tokenizer, shares: Shares) -> None:
        self._options = options = launch.options
        blueprint = launch.plan.blueprint
        self._model_type = blueprint.config["model_type"]
        self._context = blueprint.limits.max_model_len
        self._largest_tokens = blueprint.limits.max_media_tokens
        self.processor = load_processor(blueprint.config, launch.files, tokenizer, blueprint.limits)
        self._downloads, self._pixels = Downloads(options, shares), Pool(shares.decoded)
        threads = 1 if blueprint.device == "cpu" else min(os.cpu_count() or 1, 8)
        self._threads = ThreadPoolExecutor(threads, "brim-media")

    def check(self, items: Sequence[Attachment], ids: "array[int]", params: Params) -> Attached:
        """All that can be known without opening anything."""
        counts = Counter(item.kind for item in items)
        kinds = set(counts)
        for kind, token in self.processor.token_ids.items():
            if counts[kind] > (most := getattr(self._options.limit_mm_per_prompt, kind)):
                raise RequestError(
                    f"A prompt may have at most {most} {kind}(s), and this one has {counts[kind]} "
                    "(--limit-mm-per-prompt).",
                    "messages",
                )
            if (found := ids.count(token)) != counts.pop(kind, 0):
                raise RequestError(
                    f"The prompt has {found} {kind} placeholder(s), but not as many {kind}s. Each "
                    f"stands where the prompt has {self.processor.placeholders[kind]}, which a "
                    "chat template writes and a message's own text must not.",
                    "messages",
                )
        if counts:
            raise RequestError(f"This model takes no {min(counts)}.", "messages")
        return Attached(tuple(items), *self._settings(params, "image" in kinds))

    def _settings(self, params: Params, images: bool) -> tuple[ProcessorSettings, MediaReading]:
        """The request's entries replace the operator's, in whichever spelling each gave them."""
        options, planned = self._options, self._largest_tokens * self.processor.token_side**2
        own = _read("mm_processor_kwargs", params, ProcessorSettings)
        reading = _read("media_io_kwargs", params, MediaReading)
        if why := own.objection(self._model_type):
            raise RequestError(why, "mm_processor_kwargs")
        bounded = images and self._largest_tokens < self._context
        if bounded and self.processor.asked_pixels(own) > planned:
            raise RequestError(
                f"The plan is for pictures of at most {self._largest_tokens:,} tokens, or "
                f"{planned:,} pixels. For larger ones, start with that `max_pixels` or "
                "`max_soft_tokens` in --mm-processor-kwargs.",
                "mm_processor_kwargs",
            )
        usual, video = options.mm_processor_kwargs, options.media_io_kwargs.video
        (least, most), (usual_least, usual_most) = bounds(own), bounds(usual)
        split = own.do_image_splitting
        processing = ProcessorSettings(
            size=Edges(least or usual_least, most or usual_most),
            do_image_splitting=usual.do_image_splitting if split is None else split,
            max_soft_tokens=own.max_soft_tokens or usual.max_soft_tokens,
        )
        rates = own.fps, reading.video.fps, usual.fps, video.fps
        fps = next((rate for rate in rates if rate), None)
        return processing, MediaReading(
            reading.image
            if "image" in (params.media_io_kwargs or {})
            else options.media_io_kwargs.image,
            VideoReading(reading.video.num_frames or video.num_frames, fps if fps != -1 else None),
        )

    async def see(
        self, ids: "array[int]", attached: Attached, token_bytes: int, held: ExitStack
    ) -> Seen:
        """What stays in use, with `token_bytes` for each new token, is charged to `held`."""
        with ExitStack() as files:
            items = await self._downloads.fetch(attached.items, files)
            with await self._pixels.charge(HEADER_BYTES):
                jobs = await in_thread(
                    self._threads, lambda: [self._job(item, attached) for item in items]
                )
            tokens = sum(job.tokens for job in jobs)
            if len(ids) - len(jobs) + tokens > self._context:
                raise RequestError(
                    f"This model's maximum context length is {self._context} tokens, but the "
                    f"prompt has {len(ids)} and its media {tokens}. Send fewer or smaller ones, "
                    "lower them with --mm-processor-kwargs, or raise --max-model-len.",
                    "messages",
                )
            # The pixels exist twice on their way to the engine. Tiles' names are tokens too.
            kept = sum(job.kept_bytes for job in jobs) + (len(ids) + 2 * tokens) * token_bytes
            largest = max(jobs, key=lambda job: job.scratch_bytes)
            needed = kept + max(kept, largest.scratch_bytes)
            if needed > self._pixels.size_bytes:
                raise RequestError(
                    f"This request's media, of up to {largest.size[0]}x{largest.size[1]} pixels, "
                    f"could need {needed / MIB:,.0f} MiB to decode, and the limit is "
                    f"{self._pixels.size_bytes / MIB:,.0f} MiB. Send fewer or smaller ones, or "
                    "raise --memory-budget.",
                    "messages",
                )
            charge = held.enter_context(await self._pixels.charge(needed))
            seen = await in_thread(self._threads, lambda: self._join(self._runs(ids, items, jobs)))
            charge.lower_to(2 * kept)
            return seen

    def _job(self, item: Attachment, attached: Attached) -> _Job:
        if item.kind == "video":
            return self._video_job(item.source, attached)
        processor, settings = self.processor, attached.processing
        picture = Picture(item.source, attached.reading.image.rgba_background_color)
        fitted = processor.fit(picture.size, settings)
        pixels = processor.pixels(fitted, settings)

        def run() -> list[Expansion]:
            return [processor.expand(self._resized(*picture.decode(fitted), fitted), settings)]

        scratch = max(picture.scratch_bytes(fitted), 12 * pixels)  # tiling resizes once more
        return _Job(picture.size, pixels // processor.token_side**2, 3 * pixels, scratch, run)

    def _video_job(self, source: Any, attached: Attached) -> _Job:
        processor, settings, reading = self.processor, attached.processing, attached.reading
        assert isinstance(processor, VideoProcessor)
        if isinstance(source, Frames):
            pictures = [Picture(it, reading.image.rgba_background_color) for it in source.pictures]
            if not pictures:
                raise RequestError("A video has no frames.", "messages")
            size, fps = pictures[0].size, source.fps or reading.video.fps or 2
            numbers, total = source.numbers or range(len(pictures)), source.total or len(pictures)
            if len(numbers) != len(pictures):
                raise RequestError("A video needs as many `frames_indices` as frames.", "messages")
            fitted = processor.fit_video(size, settings, len(numbers))
            scratch = max(picture.scratch_bytes(fitted) for picture in pictures)
            frames: Iterable[tuple[Image.Image, bool]] = (it.decode(fitted) for it in pictures)
        else:
            from brim.inputs.video import Video

            video = Video(source, self._pixels.size_bytes)
            numbers = processor.sample(video.frames, video.fps, reading.video)
            size, fps, total = video.size, video.fps, video.frames
            fitted = processor.fit_video(size, settings, len(numbers))
            scratch, frames = video.scratch_bytes(fitted), video.decode(numbers)

        def run() -> list[Expansion]:
            pieces: list[Piece] = []
            first = None
            for at, (frame, turned) in enumerate(frames):
                first = turned if first is None else first
                frame = self._resized(frame, first, fitted)
                if at % processor.frames == 0:
                    pieces.append(Piece(frame.size, []))
                pieces[-1].frames.append(frame.tobytes())
            return processor.expand_video(pieces, [at / fps for at in numbers], total / fps)

        pixels, count = fitted[0] * fitted[1], len(numbers)
        tokens = pixels // processor.token_side**2 * ceil_div(count, processor.frames)
        return _Job(size, tokens, 3 * pixels * count, scratch, run)

    def _resized(self, image: Image.Image, turned: bool, fitted: Size) -> Image.Image:
        image = self.processor.resize(image, fitted[::-1] if turned else fitted)
        return image if image.mode == "RGB" else image.convert("RGB")

    def _runs(
        self, given: "array[int]", items: list[Attachment], jobs: list[_Job]
    ) -> Iterator[Expansion]:
        """The prompt's text, with each attachment decoded in its placeholder's place."""
        token_ids, read = self.processor.token_ids, 0
        waiting: dict[int, list[_Job]] = {}
        for item, job in zip(items, jobs, strict=True):
            waiting.setdefault(token_ids[item.kind], []).append(job)
        for place in np.flatnonzero(np.isin(given, list(waiting))).tolist():
            beside = *given[place - 1 : place], *given[place + 1 : place + 2]
            more = (
                given[place] == token_ids.get("video") and beside == self.processor.video_brackets
            )
            yield Expansion(given[read : place - more])
            yield from waiting[given[place]].pop(0).run()
            read = place + 1 + more
        yield Expansion(given[read:])

    def _join(self, runs: Iterable[Expansion]) -> Seen:
        """Each run's positions start past the largest before it."""
        ids, positions, position = array("i"), [], 0
        media: list[Media] = []
        for run in runs:
            if run.pieces:
                places = np.flatnonzero(np.isin(run.ids, list(self.processor.token_ids.values())))
                starts = len(ids) + places[:: len(places) // len(run.pieces)]
                media += map(self._media, starts.tolist(), run.pieces)
            ids.extend(run.ids)
            own = np.arange(len(run.ids))[:, None] if run.positions is None else run.positions
            positions.append(position + own)
            position += int(own.max(initial=-1)) + 1
        if (axes := max(each.shape[1] for each in positions)) == 1:
            return Seen(ids, media, b"")
        positions = [np.broadcast_to(each, (len(each), axes)) for each in positions]
        return Seen(ids, media, np.concatenate(positions).astype(np.int32).tobytes())

    def _media(self, start: int, piece: Piece) -> Media:
        (width, height), mean, deviation = piece.size, self.processor.mean, self.processor.deviation
        digest = hashlib.sha256(repr((width, height, mean, deviation)).encode())
        for frame in piece.frames:
            digest.update(frame)
        return Media(start, digest.digest(), height, width, piece.frames, mean, deviation)
