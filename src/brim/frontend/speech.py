"""A recording becomes one generation, which grows by a prompt for each window as memory allows."""

import asyncio
import hashlib
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import monotonic

import msgspec

from brim.engine.messages import Sampling
from brim.errors import RequestError
from brim.frontend.client import EngineClient
from brim.frontend.door import Door
from brim.frontend.generation import Choice, Generation
from brim.frontend.params import Params, Prompt, Request
from brim.frontend.pool import Pool
from brim.frontend.tasks import in_thread
from brim.inputs.audio import RATE, Recording, log_mel
from brim.memory.admission import LISTENER_BYTES, MIB, SPECTRUM_BYTES, WINDOW_BYTES
from brim.startup import Launch
from brim.weights.fields import read_fields

MAX_WINDOWS = 512  # about four hours
_SILENCE = 32  # a peak 60 dB below full scale. The model would invent words for it
_TICK = RATE // 50  # samples for each of the encoder's positions, and between timestamps
_NEVER = -1e4


class _Vocabulary(msgspec.Struct):
    """From generation_config.json."""

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    prev_sot_token_id: int | None = None
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    suppress_tokens: list[int] | None = None


@dataclass(frozen=True)
class Segment:
    start_s: float
    end_s: float
    places: range  # of its text among its window's tokens


class Listener:
    """What one model's transcripts have in common."""

    def __init__(self, launch: Launch, door: Door) -> None:
        config, name = launch.plan.blueprint.config, "generation_config.json"
        door.tokenizer.require()
        self.door = door
        self.ids = read_fields(launch.files.json(name) or {}, _Vocabulary, name)
        self.languages = {token[2:-2]: number for token, number in self.ids.lang_to_id.items()}
        self.window: int = config.get("max_source_positions", 1500) * _TICK
        self.bins: int = config.get("num_mel_bins", 80)
        self.file_bytes = min(launch.options.max_audio_clip_filesize_mb * MIB, door.shares.files)
        self.recordings = Pool(door.shares.downloads)
        self.spectra = Pool(door.shares.decoded - SPECTRUM_BYTES)
        self.thread = ThreadPoolExecutor(1, "brim-media")


class Transcript:
    """One recording. `timed` asks for segments, and `hint` is text that came before it."""

    def __init__(
        self,
        listener: Listener,
        file: bytes,
        params: Params,
        *,
        task: str,
        language: str | None,
        hint: str,
        timed: bool,
    ) -> None:
        door, ids = listener.door, listener.ids
        if len(file) > listener.file_bytes:
            raise RequestError(
                f"The file is over the limit of {listener.file_bytes // MIB} MiB "
                "(VLLM_MAX_AUDIO_CLIP_FILESIZE_MB and --memory-budget).",
                "file",
                413,
            )
        known = listener.languages or {"en": 0}
        self.language = language.lower().partition("-")[0] if language else None
        if self.language not in (None, *known):
            raise RequestError(f"`language` must be one of {', '.join(sorted(known))}.", "language")
        if task == "translate" and not listener.languages:
            raise RequestError("This model knows only English, and cannot translate.")
        self.spans: list[range] = []  # the samples of each window that has sound
        self.duration_s = 0.0  # so far
        self._listener, self._task, self._timed = listener, task, timed
        self._recording: Recording | None = Recording(file, listener.window)
        self._file_bytes = len(file)
        self._before: list[int] = []
        if hint.strip() and ids.prev_sot_token_id is not None:
            words = door.tokenize(" " + hint.strip(), False, door.context // 2 - 1, True, "prompt")
            self._before = [ids.prev_sot_token_id, *(it for it in words if it < ids.eos_token_id)]
        self._sampling = msgspec.structs.replace(
            door.sampler.check(params, 0 if timed else None, None, least_tokens=1),
            min_tokens=1,
            logit_bias=dict.fromkeys(
                [*(ids.suppress_tokens or ()), ids.no_timestamps_token_id], _NEVER
            ),
        )
        self._plain = door.request([], params, WINDOW_BYTES)

    @property
    def request(self) -> Request:
        return replace(self._plain, feed=self._begin)

    async def _begin(self, engine: EngineClient, generation: Generation, held: ExitStack) -> None:
        """The first window is submitted before the answer begins, so a bad file gets its 400."""
        recordings = self._listener.recordings
        charge = held.enter_context(await recordings.charge(self._file_bytes + LISTENER_BYTES))
        first = await self._submit(engine, generation)

        async def go_on(ended: asyncio.Event | None) -> None:
            try:
                while ended:
                    await self._advance(generation.choices[-1], ended)
                    ended = await self._submit(engine, generation)
                self._recording = None
                charge.lower_to(len(self.spans) * WINDOW_BYTES)
                generation.close()
            except Exception as error:
                generation.fail(error)

        generation.open()
        held.callback(asyncio.create_task(go_on(first)).cancel)

    async def _submit(self, engine: EngineClient, generation: Generation) -> asyncio.Event | None:
        """One more window. Unless it is the last, the result says when it has been written."""
        listener = self._listener
        with ExitStack() as held:
            size = 2 * 4 * listener.bins * 2 * listener.window // _TICK  # it exists twice
            held.enter_context(await listener.spectra.charge(size))
            if (heard := await in_thread(listener.thread, self._hear)) is None:
                return None
            span, last, mel = heard
            salt = self._plain.salt + hashlib.sha256(mel).digest()
            request = replace(self._plain, salt=salt, extras={"mel": mel}, cost_bytes=0)
            if self.language is None:
                self.language = await self._detect(engine, request)
            self.spans.append(span)
            ended = asyncio.Event()
            held.callback(ended.set)
            engine.submit(generation, self._prompt(), request, held.pop_all().close)
        return None if last else ended

    def _hear(self) -> tuple[range, bool, bytes] | None:
        """The next window that has sound, whether it is the last, and its spectrum."""
        listener, recording = self._listener, self._recording
        assert recording
        while len(self.spans) < MAX_WINDOWS and recording.start < MAX_WINDOWS * listener.window:
            samples, last = recording.window()
            span = range(recording.start, recording.start + len(samples))
            if not span.stop:
                raise RequestError("The recording is empty.", "file")
            self.duration_s = span.stop / RATE
            if max(int(samples.max(initial=0)), -int(samples.min(initial=0))) > _SILENCE:
                return span, last, log_mel(samples, listener.window, listener.bins).tobytes()
            if last:
                return None
            recording.advance(len(samples))
        raise RequestError(f"The recording is over {self.duration_s:,.0f} s long.", "file")

    async def _advance(self, choice: Choice, ended: asyncio.Event) -> None:
        """With timestamps, the model leaves out a cut sentence, and says where it starts."""
        assert self._recording
        length = len(self.spans[-1])
        if self._timed:
            await ended.wait()
            zero = self._listener.ids.no_timestamps_token_id + 1
            match [(token - zero) * _TICK for token in choice.tokens[-3:-1]]:
                case [end, start] if end >= 0 and start > length // 2:
                    length = min(length, start)
        self._recording.advance(length)

    async def _detect(self, engine: EngineClient, request: Request) -> str:
        """The prefix cache then keeps the window's encoding for its transcript."""
        codes = {number: code for code, number in self._listener.languages.items()}
        if not codes:
            return "en"
        start = array("i", [self._listener.ids.decoder_start_token_id])
        prompt = Prompt(start, None, Sampling(1, temperature=0, allowed_token_ids=list(codes)))
        generation = await engine.start(replace(request, prompts=[prompt]), monotonic())
        with generation.held:
            await generation.finished()
        generation.choices[0].refuse_if_aborted()
        return codes[generation.choices[0].tokens[0]]

    def _prompt(self) -> Prompt:
        listener, ids = self._listener, self._listener.ids
        tokens = [*self._before, ids.decoder_start_token_id]
        if listener.languages and self.language:
            tokens += listener.languages[self.language], ids.task_to_id[self._task]
        tokens.append(ids.no_timestamps_token_id + self._timed)  # the next id is the time 0.00
        sampling = listener.door.sampler.fit(self._sampling, len(tokens), "prompt")
        return Prompt(array("i", tokens), None, sampling)

    def segments(self, choice: Choice) -> Iterator[Segment]:
        """Text between timestamps. Times never run backwards, or past the window."""
        ids, span = self._listener.ids, self.spans[choice.index]
        start, first = span.start, 0
        for at, token in enumerate([*choice.tokens, ids.eos_token_id]):
            if token >= ids.eos_token_id:
                tick = token - ids.no_timestamps_token_id - 1
                end = (
                    min(max(span.start + tick * _TICK, start), span.stop)
                    if tick >= 0
                    else span.stop
                )
                if at > first:
                    yield Segment(start / RATE, end / RATE, range(first, at))
                start, first = end, at + 1
