import math
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from brim.ops.buffers import Draw
from brim.ops.cpu.threads import Table
from tests.cpu.rig import VOCAB, Rig, matrix, words
from tests.reference import log_softmax, probabilities

HISTORY = [token % 9 for token in words(70)]
draws = st.builds(
    lambda **fields: Draw(**fields),
    logprobs=st.sampled_from([0, 1, 5, VOCAB]),
    mask=st.sampled_from([-1, 0]),
    edits=st.integers(0, 3),
    prompt_length=st.integers(0, 70),
    length=st.sampled_from([0, 70]),
    top_k=st.sampled_from([0, 1, 2, 40, 300]),
    uniform=st.floats(0, 1, exclude_max=True),
    temperature=st.sampled_from([0.0, 0.01, 0.7, 2.0]),
    top_p=st.sampled_from([1.0, 0.95, 0.37, 1e-4]),
    min_p=st.sampled_from([0.0, 0.1, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 0.5, 1.7]),
    frequency_penalty=st.sampled_from([0.0, -0.3, 2.0]),
    presence_penalty=st.sampled_from([0.0, -2.0, 0.6]),
)


class Sampler:
    """Puts chosen logits before both back ends' `Sample` and `Score`."""

    def __init__(self):
        self.rig = rig = Rig(lambda ops, batch: ops.embed(batch, matrix("table", VOCAB, 8)))
        self.reference, inputs = rig.reference(), rig.inputs({0: HISTORY})
        rig.run(inputs)
        self.reference.run(rig.recording.body, inputs)
        self.sample, score = rig.recording.head.ops[-2:]
        self.table = Table(rig.cpu.library, rig.cpu.calls[self.sample] + rig.cpu.calls[score])

    def __call__(self, logits, draw, allowed=range(0, VOCAB, 2)):
        recording, cpu = self.rig.recording, self.rig.cpu
        kinds = "".join("d" if isinstance(field, float) else "q" for field in Draw())
        bits = np.isin(np.arange(recording.choices.masks.width * 32), allowed)
        values = (
            np.zeros(1, np.int32),
            np.frombuffer(struct.pack(kinds, *draw), np.int64)[None],
            np.packbits(bits, bitorder="little").view(np.int32)[None],
            np.array([4, VOCAB - 1, 2], np.int32),
            np.array([3, 5, -math.inf], np.float32),
        )
        inputs = dict(zip(recording.head.inputs, values, strict=True))
        for backend in cpu, self.reference:
            backend.run(recording.head, inputs)
        self.reference[self.sample.logits][0] = logits
        cpu.memory.view(self.sample.logits)[0, :VOCAB] = logits
        cpu.pool.run(self.table)
        cpu.rest()
        return [cpu.memory.view(buffer)[0] for buffer in recording.head.results]


@pytest.fixture
def sampler(level):
    return Sampler()


@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(draws, st.integers(0, 1000), st.sampled_from([0.1, 3, 40]), st.booleans())
def test_a_draw_gives_the_references_token_and_scores(sampler, draw, seed, spread, ties):
    logits = np.random.default_rng(seed).normal(0, spread, VOCAB).astype(np.float32)
    logits = logits.round() if ties else logits

    (token,), tokens, logprobs, (rank,) = sampler(logits, draw)

    edited = sampler.reference.edited(sampler.sample, 0, draw)
    if draw.temperature:
        shares = probabilities(edited, draw)
        assert shares[token] > 0
        assert shares[:token].sum() - 1e-3 <= draw.uniform <= shares[: token + 1].sum() + 1e-3
    else:
        assert token == edited.argmax()
    tokens = tokens[: 1 + draw.logprobs]
    assert tokens[0] == token
    assert set(tokens[1:]) == set(np.argsort(-logits, kind="stable")[: draw.logprobs])
    assert logprobs[: len(tokens)] == pytest.approx(log_softmax(logits)[tokens], abs=1e-4)
    assert rank == 1 + (logits > logits[token]).sum()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_nan_or_nothing_allowed_gives_no_token(sampler, temperature):
    logits = np.zeros(VOCAB, np.float32)
    assert sampler(logits, Draw(mask=0, edits=3, temperature=temperature), allowed=[2])[0] == -1

    logits[100] = math.nan
    assert sampler(logits, Draw(temperature=temperature))[0] == -1
