"""Whisper, through OpenAI's client, on recordings as people make them.

river.opus was synthesized by Piper's en_US-ljspeech voice, whose data is in the public domain.
"""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import openai
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.errors import RequestError
from brim.inputs.audio import RATE, Recording, log_mel
from tests.api.fuzz import fuzz_speech
from tests.servers import eventually, server

MODEL, WINDOW = "openai/whisper-tiny", 30 * RATE
OPUS = (Path(__file__).parent / "river.opus").read_bytes()
SAMPLES, _ = Recording(OPUS, WINDOW).window()
PAUSE = np.zeros(RATE, np.int16)


def recorded(samples, form="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    file = io.BytesIO()
    with av.open(file, "w", format=form) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], layout="mono")
        frame.rate = RATE
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


WAV, LONG = recorded(SAMPLES), recorded(np.concatenate([SAMPLES, PAUSE] * 5))


@pytest.fixture(scope="module")
def running():
    with server(MODEL, "--max-num-seqs", 8) as started:
        yield started


def transcribe(running, data, **fields):
    return running.client().audio.transcriptions.create(model=MODEL, file=("a", data), **fields)


def words(text):
    return re.findall(r"[a-z]+", text.lower())


@pytest.fixture(scope="module")
def expected():
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    features = processor(SAMPLES / 32768, sampling_rate=RATE, return_tensors="pt").input_features
    network = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    return processor.decode(network.generate(features)[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("length", [1, len(SAMPLES), WINDOW - 50, WINDOW])
def test_spectra_are_transformers(bins, length):
    samples = np.resize(SAMPLES[5000:], length)
    extractor = transformers.WhisperFeatureExtractor(bins)

    [theirs] = extractor(samples / 32768, sampling_rate=RATE).input_features

    np.testing.assert_allclose(log_mel(samples, WINDOW, bins), theirs.T, atol=2e-4)


def test_the_transcript_is_transformers_whole_and_streamed(running, expected):
    answer = transcribe(running, WAV)
    *deltas, last = transcribe(running, WAV, stream=True, language="en")

    assert "old bridge" in expected
    assert answer.text == last.text == "".join(event.delta for event in deltas) == expected
    assert answer.usage.seconds == 7
    assert transcribe(running, WAV, response_format="text") == expected + "\n"
    assert "bridge" in transcribe(running, WAV, prompt="News of the flood.").text
    translated = running.client().audio.translations.create(model=MODEL, file=("a", WAV))
    assert "bridge" in translated.text


@pytest.mark.parametrize(
    "how",
    [
        ("mp3", "libmp3lame", 44100, "stereo"),
        ("ipod", "aac", 48000, "mono"),
        ("webm", "libopus", 48000, "stereo"),
        ("flac", "flac", 96000, "5.1"),
        ("wav", "pcm_f32le", 22050, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("aiff", "pcm_s24be", 44100, "mono"),
    ],
    ids=str,
)
def test_every_format_gives_the_same_sound(how):
    samples, last = Recording(recorded(SAMPLES, *how), WINDOW).window()

    assert last
    assert abs(len(samples) - len(SAMPLES)) < RATE // 20
    original = SAMPLES[:RATE].astype(float)
    delay = np.correlate(samples[: RATE + 400], original).argmax()  # an encoder may add some
    np.testing.assert_array_less(0.9, np.corrcoef(samples[delay : delay + RATE], original))


@settings(max_examples=60)
@given(
    st.sampled_from([OPUS, WAV[:9000]]), st.integers(0, 300), st.binary(max_size=4), st.booleans()
)
def test_a_damaged_recording_is_read_or_refused(data, at, junk, cut):
    try:
        Recording(data[:at] + junk + (b"" if cut else data[at + len(junk) :]), WINDOW).window()
    except RequestError as error:
        assert (error.status, error.param) == (400, "file")


def test_a_long_recording_loses_no_sentence_and_has_times(running):
    whole = transcribe(running, LONG)
    timed = transcribe(
        running, LONG, response_format="verbose_json", timestamp_granularities=["segment"]
    )

    for text in (whole.text, timed.text):
        assert [words(text).count(word) for word in ("river", "bridge", "school")] == [5, 5, 5]
    assert (timed.language, timed.duration) == ("en", 5 * (len(SAMPLES) + RATE) / RATE)
    assert all(a.start <= a.end <= b.start for a, b in pairwise(timed.segments))
    assert timed.segments[-1].end == pytest.approx(timed.duration - 1, abs=1.5)


def test_silence_is_given_no_words(running, expected):
    hush = np.tile(PAUSE, 31)

    padded = transcribe(running, recorded(np.concatenate([hush, SAMPLES, hush])))
    *deltas, last = transcribe(running, recorded(hush), stream=True)

    assert (words(padded.text), padded.usage.seconds) == (words(expected), 69)
    assert (deltas, last.text) == ([], "")


def test_subtitles(running):
    srt, vtt = (transcribe(running, OPUS, response_format=form) for form in ("srt", "vtt"))

    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nThe river", srt)
    assert re.match(r"WEBVTT\n\n00:00:00\.000 --> 00:00:0\d\.\d{3}\nThe river", vtt)


def test_a_crowd_is_answered_and_a_client_that_leaves_frees_everything(running, expected):
    with transcribe(running, recorded(np.tile(SAMPLES, 30)), stream=True) as stream:
        next(iter(stream))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: transcribe(running, WAV).text, range(8)))

    assert answers == [expected] * 8
    eventually(lambda: running.json("/memory")["used"]["work_bytes"] == 0)
    eventually(lambda: running.json("/memory")["used"]["kv_blocks"] == 0)


@pytest.mark.parametrize(
    "data, fields, param",
    [
        (b"not sound", {"stream": True}, "file"),
        (b"", {}, "file"),
        (WAV[: WAV.index(b"data") + 8], {}, "file"),
        (bytes(25 << 20 | 1), {}, "file"),
        (WAV, {"language": "xx"}, "language"),
        (WAV, {"temperature": 3}, "temperature"),
        (WAV, {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (WAV, {"response_format": "srt", "stream": True}, "response_format"),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, bytes) else str(value),
)
def test_a_bad_field_is_named(running, data, fields, param):
    with pytest.raises(openai.APIStatusError) as caught:
        transcribe(running, data, **fields)

    assert caught.value.status_code in (400, 413)
    assert caught.value.param == param


def test_no_request_gives_a_500(running):
    fuzz_speech(running)


@pytest.mark.parametrize("kind", ["", "; boundary=x"])
@pytest.mark.parametrize("body", [b"junk", b"--x\r\n\r\n", b"--x\r\n\r\n\xff\r\n--x--"])
def test_a_broken_form_is_refused(running, kind, body):
    headers = {"Content-Type": f"multipart/form-data{kind}"}

    running.json("/v1/audio/transcriptions", body, headers, status=400)
