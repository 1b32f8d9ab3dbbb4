"""POST /v1/audio/transcriptions and /v1/audio/translations"""

import html
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count
from typing import Any, Literal

from msgspec import Struct

from brim.api import lazy
from brim.api.exchange import Raw
from brim.api.openai import token_usage
from brim.api.routes import Headers, Json, Post, Reply, Site
from brim.errors import RequestError
from brim.frontend.door import Door
from brim.frontend.generation import Choice, Generation, Reader
from brim.frontend.params import Params
from brim.frontend.speech import Listener, Transcript
from brim.startup import Launch

_SAMPLING = (
    "temperature top_p top_k min_p seed repetition_penalty frequency_penalty presence_penalty"
)


class SpeechRequest(Struct):
    file: bytes
    model: str | None = None
    language: str | None = None  # found from the first window if it is left out
    to_language: Literal["en"] | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] | None = None
    include: list[str] | None = None  # here to be refused
    stream: bool = False
    stream_include_usage: bool = False
    max_completion_tokens: int | None = None  # for each window
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None


class SpeechReply(Reply):
    def __init__(
        self, listener: Listener, task: str, site: Site, body: SpeechRequest, headers: Headers
    ) -> None:
        site.check_model(body.model)
        if body.include:
            raise RequestError(
                "`include`: brim gives only the `avg_logprob` of segments.", "include"
            )
        self.stream, self._format = body.stream, body.response_format
        timed = self._format not in ("json", "text")
        if self.stream and timed:
            raise RequestError(f"The format {self._format} cannot be streamed.", "response_format")
        self._task = "translate" if body.to_language else task
        sampling: Json = {name: getattr(body, name) for name in _SAMPLING.split()}
        self._transcript = Transcript(
            listener,
            body.file,
            Params(**sampling, max_tokens=body.max_completion_tokens),
            task=self._task,
            language=body.language,
            hint=body.prompt,
            timed=timed,
        )
        self.request = self._transcript.request
        self._tokenizer, self._counts_tokens = site.door.tokenizer, body.stream_include_usage
        self._head = {
            "id": f"trsc-{os.urandom(16).hex()}",
            "object": "transcription.chunk" if task == "transcribe" else "translation.chunk",
            "created": int(time.time()),
            "model": site.model_name(body.model),
        }
        self._waiting: dict[int, Reader] = {}  # windows are streamed in order
        self._streamed = 0
        self._begun = False

    def _text(self, generation: Generation) -> Iterator[str]:
        begun = False
        for choice in generation.choices:
            for segment in self._transcript.segments(choice):
                text = self._tokenizer.decode(
                    choice.tokens[segment.places.start : segment.places.stop]
                )
                yield text if begun else text.lstrip()
                begun = True

    def whole(self, generation: Generation) -> Any:
        transcript, text = self._transcript, self._text(generation)
        for choice in generation.choices:
            choice.refuse_if_aborted()
        if self._format == "text":
            return Raw("text/plain; charset=utf-8", map(str.encode, chain(text, "\n")))
        if self._format in ("srt", "vtt"):
            kind = "text/vtt" if self._format == "vtt" else "text/plain"
            return Raw(f"{kind}; charset=utf-8", map(str.encode, self._cues(generation)))
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration_s)}
        answer = {"text": lazy.LongText(text), "usage": usage}
        if self._format == "json":
            return answer
        about = {
            "task": self._task,
            "language": transcript.language,
            "duration": transcript.duration_s,
        }
        return about | answer | {"segments": lazy.LongList(self._segments(generation))}

    def _segments(self, generation: Generation) -> Iterator[Json]:
        numbers = count()
        for choice in generation.choices:
            assert choice.scores is not None
            for segment in self._transcript.segments(choice):
                tokens = [choice.tokens[at] for at in segment.places]
                text = self._tokenizer.decode(tokens)
                logprob = sum(choice.scores.row(at, 0)[0].logprob for at in segment.places)
                yield {
                    "id": next(numbers),
                    "seek": self._transcript.spans[choice.index].start // 160,
                    "start": segment.start_s,
                    "end": segment.end_s,
                    "text": text,
                    "tokens": tokens,
                    "temperature": choice.group.prompt.sampling.temperature,
                    "avg_logprob": logprob / len(tokens),
                    "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
                    "no_speech_prob": None,
                }

    def _cues(self, generation: Generation) -> Iterator[str]:
        web = self._format == "vtt"

        def clock(seconds: float) -> str:
            whole, thousandths = divmod(round(seconds * 1000), 1000)
            hms = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
            return f"{hms}{'.' if web else ','}{thousandths:03}"

        yield "WEBVTT\n\n" * web
        for it in self._segments(generation):
            words, number = " ".join(it["text"].split()), "" if web else f"{it['id'] + 1}\n"
            words = html.escape(words, quote=False) if web else words
            yield f"{number}{clock(it['start'])} --> {clock(it['end'])}\n{words}\n\n"

    def events(self, changed: Iterable[Choice]) -> Iterator[bytes]:
        """Each event has both vLLM's fields and OpenAI's."""
        for choice in changed:
            if choice.index >= self._streamed and choice.index not in self._waiting:
                self._waiting[choice.index] = Reader(choice)
        while (reader := self._waiting.get(self._streamed)) and reader.behind:
            reader.choice.refuse_if_aborted()
            text = reader.read(64) if self._begun else reader.read(64).lstrip()
            if reader.done:
                del self._waiting[self._streamed]
                self._streamed += 1
            if text:
                self._begun = True
                both = {"type": "transcript.text.delta", "delta": text}
                yield from lazy.event(
                    self._head | both | {"choices": [{"delta": {"content": text}}]}
                )

    def last_events(self, generation: Generation) -> Iterator[bytes]:
        cut = any(choice.finish_reason == "length" for choice in generation.choices)
        ending = {"delta": {"content": ""}, "finish_reason": "length" if cut else "stop"}
        done = {"type": "transcript.text.done", "text": lazy.LongText(self._text(generation))}
        last: Json = self._head | done | {"choices": [ending]}
        if self._counts_tokens:
            given = sum(len(group.prompt.ids) for group in generation.groups)
            made = sum(len(choice.tokens) for choice in generation.choices)
            last["usage"] = token_usage(given, made)
        yield from lazy.event(last)
        yield lazy.DONE


def routes(launch: Launch, door: Door) -> list[Post]:
    listener = Listener(launch, door)
    return [
        Post(path, summary, SpeechRequest, partial(SpeechReply, listener, task), True, form=True)
        for path, summary, task in (
            ("/v1/audio/transcriptions", "Write down a recording.", "transcribe"),
            ("/v1/audio/translations", "Write it down in English.", "translate"),
        )
    ]
