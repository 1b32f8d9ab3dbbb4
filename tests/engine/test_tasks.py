"""In a crowd and cut into steps, a request gets the bits that its programs give alone."""

from functools import partial

import numpy as np
import pytest

from brim.engine.adapters import load_adapter
from brim.engine.core import Engine
from brim.engine.listening import listen
from brim.engine.messages import Sampling, Submit
from brim.models import record_model
from brim.ops.adapters import adapt
from brim.ops.buffers import Limits, Span
from brim.weights.source import open_source
from tests.engine.toy import drain, packed
from tests.models.programs import Direct
from tests.models.scoring import BLOCK, make_backend, random_tokens
from tests.tiny import randomised, read_config, tiny_adapter, tiny_pooler

TEXTS = [random_tokens(70)[:length] for length in (70, 41, 1, 66)]


def engine_like(direct, folder, step_tokens, blocks=32, change=lambda recording: recording):
    limits = Limits(step_tokens, 4, 256, 0, BLOCK, 16, direct.model.vocab_size)
    recording = change(record_model(direct.model, limits))
    backend = make_backend("cpu", recording, blocks)
    backend.load(open_source(str(folder), read_config(folder)), lambda done, total: None)
    return Engine(backend, recording, blocks), backend, recording


def outputs_of(engine, submits):
    for submit in submits:
        engine.submit(submit)
    outputs = [output for report in drain(engine) for output in report.outputs]
    return [[o for o in outputs if o.request == submit.request] for submit in submits]


def floats(pieces):
    return np.frombuffer(b"".join(pieces), np.float32)


@pytest.mark.parametrize(("name", "step_tokens"), [("BertModel", 120), ("Qwen3Model", 25)])
def test_every_kind_of_pooling(tmp_path, name, step_tokens):
    direct = Direct(folder := tiny_pooler(tmp_path, name), "cpu", task="embed")
    engine, *_ = engine_like(direct, folder, step_tokens)
    cases = [(text, kind) for kind in ("CLS", "LAST", "MEAN", "ALL") for text in TEXTS]
    submits = [
        Submit(i, packed(text), Sampling(0), pooling=kind, second=30)
        for i, (text, kind) in enumerate(cases)
    ]

    for (text, kind), outputs in zip(cases, outputs_of(engine, submits), strict=True):
        kinds = direct.recording.kinds
        direct.body(text, {kinds: np.int32(np.arange(len(text)) >= 30)} if kinds else {})
        rows = direct.vectors(range(len(text)))
        mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        wanted = {"CLS": rows[0], "LAST": rows[-1], "MEAN": mean, "ALL": rows.ravel()}[kind]
        np.testing.assert_array_equal(floats(o.pooled for o in outputs), wanted)
        assert [o.finish for o in outputs] == [None] * (len(outputs) - 1) + ["length"]


def test_adapters_mix_in_a_step(tiny_model, tmp_path):
    change, text = partial(adapt, slots=2, rank=8), TEXTS[1]
    direct = Direct(tiny_model, "cpu", change=change)
    engine, *loaded = engine_like(direct, tiny_model, 100, change=change)
    folder = str(tiny_adapter(tmp_path, tiny_model))
    for backend, recording in loaded, (direct.backend, direct.recording):
        load_adapter(backend, recording, 1, folder)
    scoring = Sampling(0, prompt_logprobs=0)

    got = outputs_of(engine, [Submit(i, packed(text), scoring, adapter=i) for i in range(3)])

    scores = [floats(o.prompt_logprobs.logprobs for o in outputs) for outputs in got]
    routes, ones = direct.recording.adapters, np.ones(len(text), np.float32)
    direct.body(text, {routes.experts: np.int32(ones), routes.weights: ones})
    np.testing.assert_array_equal(scores[2], direct.scores(text))
    assert scores[0].tolist() == scores[1].tolist() != scores[2].tolist()


def test_speech_is_heard_once_and_again_after_preemption(tmp_path):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = WhisperConfig(
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=512,
        d_model=48,
        num_mel_bins=20,
        max_source_positions=75,
    )
    randomised(WhisperForConditionalGeneration(config)).save_pretrained(tmp_path)
    direct = Direct(tmp_path, "cpu")
    engine, *_ = engine_like(direct, tmp_path, 80, blocks=9)
    mels = [np.float32(np.random.default_rng(i).normal(size=3000)).tobytes() for i in range(2)]
    sampling = Sampling(60, temperature=0, logprobs=0, repetition_penalty=1.5)
    submits = [Submit(i, packed([1, 2]), sampling, salt=mel, mel=mel) for i, mel in enumerate(mels)]

    got = outputs_of(engine, submits)

    for mel, outputs in zip(mels, got, strict=True):
        text = [1, 2, *(token for output in outputs for token in output.tokens)]
        listener = direct.recording.listener
        listen(direct.backend, direct.recording, mel, direct.blocks)
        spans, slots = np.int32([Span(0, len(text), 75, 0)]), np.full(len(text), -1, np.int32)
        direct.body(text, {listener.spans: spans, listener.slots: slots}, skipped_blocks=3)
        scores = floats(output.logprobs.logprobs for output in outputs)
        np.testing.assert_array_equal(scores, direct.scores(text)[1:])
    (again,) = outputs_of(
        engine, [Submit(2, packed([1, 2]), sampling, salt=mels[1], mel=b"unread")]
    )
    assert [o.tokens for o in again] == [o.tokens for o in got[1]]
