import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.ops.buffers import Draw, ceil_div
from brim.ops.cuda.layout import CHUNK
from brim.ops.parameters import Matrix, Part
from tests.cuda.rig import Rig, draw_rows, floats, step_inputs

VOCAB = 2 * CHUNK + 37
HISTORY = np.random.default_rng(0).choice([0, 5, CHUNK - 1, CHUNK, VOCAB - 1, *range(50, 90)], 300)
TABLE = list(range(19, 0, -1))


@pytest.fixture(scope="module")
def rig():
    rig = Rig(tokens=300, vocab_size=VOCAB)
    rig.hidden = rig.ops.embed(rig.batch, Matrix((Part("table", VOCAB),), 8))
    rig.start(rig.recording.body.inputs, [rig.hidden], blocks=20)
    rig.run(step_inputs(rig.recording, [(HISTORY, 0, TABLE)]))
    return rig


def choose(rig, logits, draws, allowed=(), edits=()):
    """The tokens, once they and their scores have been found equal to the reference's."""
    recording, choices, scores = rig.recording, rig.recording.choices, rig.recording.scores
    masks = np.zeros((len(allowed), ceil_div(VOCAB, 32) * 32), bool)
    for mask, tokens in zip(masks, allowed, strict=True):
        mask[tokens] = True
    inputs = {
        rig.logits: np.float32(logits),
        choices.rows: np.zeros(len(draws), np.int32),
        choices.draws: draw_rows(draws),
        choices.masks: np.packbits(masks, axis=1, bitorder="little").view(np.int32),
        choices.edit_tokens: np.int32([token for token, _ in edits]),
        choices.edit_values: np.float32([value for _, value in edits]),
    }
    got, expected = rig.run(inputs, "head")
    tokens = got[recording.sampled].ravel().tolist()
    assert tokens == expected[recording.sampled].ravel().tolist()
    for row, draw in enumerate(draws):
        if draw.logprobs >= 0 and tokens[row] >= 0:
            ids, found = (
                got[x][row, : 1 + draw.logprobs] for x in (scores.tokens, scores.logprobs)
            )
            wanted = expected[scores.logprobs][row, : 1 + draw.logprobs]
            assert ids[0] == tokens[row] and len(set(ids[1:])) == draw.logprobs
            assert got[scores.ranks][row] == expected[scores.ranks][row]
            np.testing.assert_allclose(np.sort(found), np.sort(wanted), atol=1e-5)
            own = inputs[rig.logits][row, ids] - inputs[rig.logits][row, ids[0]] + wanted[0]
            np.testing.assert_allclose(found, own, atol=1e-5)
    return tokens


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000))
def test_any_tile_of_draws_matches(rig, seed):
    random = np.random.default_rng(seed)
    logits = floats(seed, 4, VOCAB) * 3
    logits[:, HISTORY] += 6
    options = {
        "temperature": [0.0, 0.5, 1.0, 2.0],
        "top_k": [0, 0, 1, 20, 5000, VOCAB + 1],
        "top_p": [1.0, 1.0, 0.3, 0.9],
        "min_p": [0.0, 0.0, 0.05],
        "logprobs": [-1, 0, 1, 20],
        "mask": [-1, 0, 1],
        "edits": [0, 3, 300],
        "first_edit": [0, 2],
        "length": [0, 17, 300],
        "prompt_length": [0, 10],
        "repetition_penalty": [1.0, 0.8, 1.5],
        "frequency_penalty": [0.0, -0.1, 0.4],
        "presence_penalty": [0.0, 2.0],
    }
    draws = [
        Draw(uniform=random.random(), **{k: random.choice(v).item() for k, v in options.items()})
        for _ in logits
    ]
    allowed = [random.random(VOCAB).argsort()[:count] for count in (500, 7000)]
    edits = zip(random.permutation(VOCAB)[:302], random.choice([-np.inf, -2, 8], 302), strict=True)
    choose(rig, logits, draws, allowed, list(edits))


def test_penalties_tell_the_prompt_from_the_output(rig):
    prompt, output = HISTORY[0], HISTORY[1]
    logits = np.full((4, VOCAB), -9.0)
    logits[:, [output, prompt, 1]] = 4.0, 3.5, 3.0
    history = Draw(prompt_length=1, length=2)
    penalties = {"presence_penalty": 2.0}, {"frequency_penalty": 2.0}, {"repetition_penalty": 2.0}
    draws = [history, *(history._replace(**penalty) for penalty in penalties)]
    assert choose(rig, logits, draws) == [output, prompt, prompt, 1]


def test_ties_at_a_cut_off_are_kept_and_greed_takes_the_first(rig):
    tied = [7, CHUNK, VOCAB - 1]
    logits = np.full((7, VOCAB), -30.0)
    logits[:, tied] = 0.0, -0.0, 0.0
    cuts = {"top_k": 1}, {"top_p": 0.01}
    draws = [
        Draw(temperature=1.0, uniform=u, **cut) for cut in cuts for u in (0.0, 0.5, 1 - 2**-53)
    ]
    assert choose(rig, logits, [*draws, Draw(logprobs=5)]) == [*tied, *tied, 7]


def test_cut_offs_tell_neighbouring_floats_apart(rig):
    logits = np.full((2, VOCAB), -5.0, np.float32)
    logits[:, 10], logits[:, CHUNK + 9] = np.nextafter(np.float32(1), 2), 1.0
    draws = [Draw(temperature=1.0, uniform=0.99, top_k=k, logprobs=1) for k in (1, 2)]
    assert choose(rig, logits, draws) == [10, CHUNK + 9]


def test_tiny_temperatures_and_top_ps_are_greedy(rig):
    logits = np.tile(np.random.default_rng(0).standard_normal(VOCAB), (4, 1))
    draws = [Draw(temperature=t, uniform=0.9) for t in (1e-4, 1e-60)]
    draws += [Draw(temperature=1.0, uniform=0.9, top_p=p) for p in (1e-4, 1e-60)]
    assert choose(rig, logits, draws) == [logits[0].argmax()] * 4


def test_a_row_with_no_possible_token_fails_alone(rig):
    logits = floats(0, 5, VOCAB)
    logits[:2, CHUNK + 1] = np.nan
    random = Draw(temperature=1.0, top_k=5, top_p=0.5, logprobs=2)
    draws = [
        Draw(mask=1),
        random,
        Draw(mask=0),
        random._replace(mask=0),
        Draw(forced=9, logprobs=3),
    ]
    assert choose(rig, logits, draws, allowed=[[], [3]]) == [-1, -1, -1, -1, 9]


def test_the_next_step_reads_a_token_from_its_seat(rig):
    logits = floats(0, 3, VOCAB)
    logits[1] = np.nan
    tokens = choose(rig, logits, [Draw(seat=7), Draw(seat=0), Draw()])
    step = [([~7, tokens[0], ~0, 0], 0, [0])]
    hidden = rig.run(step_inputs(rig.recording, step))[0][rig.hidden]
    rig.run(step_inputs(rig.recording, [(HISTORY, 0, TABLE)]))
    assert (hidden[0] == hidden[1]).all() and (hidden[2] == hidden[3]).all()


def test_results_survive_many_later_runs(rig):
    recording, choices = rig.recording, rig.recording.choices
    waits = [
        rig.cuda.run(
            recording.head,
            {rig.logits: floats(0, 1, VOCAB), choices.draws: draw_rows([Draw(forced=token)])},
        )
        for token in range(11)
    ]
    assert [wait()[recording.sampled].item() for wait in reversed(waits)] == [*range(11)][::-1]
