"""Transcription speed beside transformers, from a WAV file to its text.

    python benchmarks/speech.py [MODEL] [--rounds 3]

They take turns on the same cores, with the language given. brim is reached over HTTP, and every
file differs by a little noise, so no cache helps.
"""

import argparse
import io
import statistics
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

from brim.inputs.audio import RATE, Recording
from brim.memory.machine import usable_threads

ROOT = Path(__file__).parents[1]
SAMPLES, _ = Recording((ROOT / "tests/frontend/river.opus").read_bytes(), 30 * RATE).window()
RANDOM = np.random.default_rng(0)


def recording(repeats):
    samples, file = np.tile(SAMPLES, repeats), io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, RATE, 0, "NONE", ""))
        out.writeframes((samples ^ RANDOM.integers(0, 2, len(samples), np.int16)).tobytes())
    return file.getvalue()


def with_transformers(model, dtype):
    processor = transformers.AutoProcessor.from_pretrained(model)
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=dtype)

    def transcribe(files):
        waves = [np.frombuffer(file[44:], np.int16) / 32768 for file in files]
        features = processor(waves, sampling_rate=RATE, return_tensors="pt").input_features
        ids = network.generate(features.to(network.dtype), language="en")
        return processor.batch_decode(ids, skip_special_tokens=True)

    return transcribe


def with_brim(model, client):
    def one(file):
        return client.audio.transcriptions.create(model=model, file=file, language="en").text

    return lambda files: list(ThreadPoolExecutor(len(files)).map(one, files))


def main():
    sys.path.append(str(ROOT))
    from tests.servers import server

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="openai/whisper-tiny")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(usable_threads())
    transformers.logging.set_verbosity_error()
    runners = {kind: with_transformers(given.model, kind) for kind in ("float32", "bfloat16")}
    with server(given.model, "--device", "cpu") as running:
        runners["brim"] = with_brim(given.model, running.client())
        for load, count, repeats in ("7 s", 1, 1), ("21 s", 1, 3), ("8 of 7 s", 8, 1):
            times, words = {name: [] for name in runners}, {}
            for _ in range(given.rounds):
                files = [recording(repeats) for _ in range(count)]
                for name, transcribe in runners.items():
                    start = time.perf_counter()
                    words[name] = len(" ".join(transcribe(files)).split())
                    times[name].append(time.perf_counter() - start)
            usual = {name: statistics.median(each) for name, each in times.items()}
            for name, took in usual.items():
                ratio = min(usual["float32"], usual["bfloat16"]) / took
                print(
                    f"{load:10}{name:10}{took:7.3f} s {ratio:6.2f}x {words[name]:5} words",
                    flush=True,
                )


if __name__ == "__main__":
    main()
