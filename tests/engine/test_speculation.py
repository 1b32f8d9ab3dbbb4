"""Drafts change no bit of an answer, and are made only while they pay. See also test_scheduling."""

from array import array
from itertools import repeat
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from brim.config.resolve import options_from_keywords
from brim.engine.adapters import load_adapter
from brim.engine.lookup import Lookup, find_match
from brim.engine.messages import Grammar, Sampling, Speculation, Submit, ThinkingBudget
from brim.engine.sequence import Sequence
from brim.engine.speculation import Prices, best_count
from brim.errors import UsageError
from tests.engine.rig import cpu_engine, results, share_accepted
from tests.engine.toy import Oracle, draft_with, packed
from tests.models.scoring import random_tokens
from tests.tiny import tiny_adapter, tiny_checkpoint

OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.4},
    {"allowed_token_ids": [5, 6, 7], "bad_words": [[5, 5], [6, 7, 6]], "logit_bias": {5: 2.0}},
    {"allowed_token_ids": [5, 6, 7], "stop_token_ids": frozenset([7]), "min_tokens": 21},
    {"thinking": ThinkingBudget(17, 9, None)},
]
GRAMMARS = ["start: /([a-f]{2,5} ){30}/", 'start: A "."\nA: /[a-z ]{20,30}/']
UNROLLABLE = 'start: a "yes"\na[stop="z"]: /[a-z]{20,}/'


class Recalling(Oracle):
    """Drafts from answers that were given with no drafts."""

    def __init__(self, choices):
        super().__init__(right=0.8)
        self._choices = choices

    def truth(self, sequence, count):
        return self._choices[sequence.request, sequence.index][0][sequence.generated :][:count]


def assert_drafts_change_nothing(engine, options, **fields):
    def submits(salt):
        for i, each in enumerate(options):
            sampling = Sampling(70, seed=i, logprobs=2, **each)
            yield Submit(i, packed(random_tokens(20 + i)), sampling, n=2, salt=salt, **fields)

    plain, *_ = results(engine, submits(b"plain"))
    draft_with(engine, Recalling(plain))
    drafted, right, wrong = results(engine, submits(b"drafted"))

    assert drafted == plain
    assert right > 10 and wrong > 10


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_every_sampling_option_gives_the_same_bits_with_drafts(tmp_path, family):
    assert_drafts_change_nothing(cpu_engine(tiny_checkpoint(tmp_path, family), blocks=28), OPTIONS)


def test_grammars_give_the_same_bits_with_drafts(tiny_model):
    tokenizer, ends = str(tiny_model / "tokenizer.json"), frozenset([2])
    grammars = (Grammar(text, tokenizer, (2,), 32 << 20) for text in (*GRAMMARS, UNROLLABLE))
    options = [{"grammar": grammar, "stop_token_ids": ends} for grammar in grammars]

    assert_drafts_change_nothing(cpu_engine(tiny_model), options)


def test_an_adapter_gives_the_same_bits_with_drafts(tiny_model, tmp_path):
    engine = cpu_engine(tiny_model, max_loras=1, max_lora_rank=8)
    load_adapter(engine._backend, engine._recording, 0, str(tiny_adapter(tmp_path, tiny_model)))

    assert_drafts_change_nothing(engine, OPTIONS[:2], adapter=1)


def test_a_pipeline_looks_up_drafts_and_a_stop_string_cuts_one(tiny_model):
    x, q = map(Tokenizer.from_file(str(tiny_model / "tokenizer.json")).token_to_id, "xq")
    body = {"prompt": "x" * 40, "max_tokens": 100, "seed": 0, "logprobs": 1, "stop": "x" * 11}
    body |= {"allowed_token_ids": [x, q], "logit_bias": {x: 3}, "n": 3}

    assert share_accepted(tiny_model, "ngram", body, "-pp", 2) > 0


def test_lookup_copies_a_repeating_answer_in_few_steps(tiny_model):
    engine = cpu_engine(tiny_model, Speculation("ngram", 15))
    alternating = Sampling(100, allowed_token_ids=[5, 6], bad_words=[[5, 5], [6, 6]])

    _, right, wrong = results(engine, [Submit(0, packed([9]), alternating)])

    assert right > 85 and wrong == 0


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 8), st.integers(0, 30))
def test_the_match_is_the_longest_and_then_the_next_in_order(tokens, longest, resume):
    matches = [
        (length, stop)
        for length in range(1, longest + 1)
        for stop in range(length, len(tokens))
        if tokens[stop - length : stop] == tokens[-length:]
    ]

    best = max(matches, key=lambda match: (match[0], match[1] >= resume, -match[1]), default=(0, 0))
    assert find_match(array("i", tokens), longest, resume)[::-1] == best


def test_a_copy_is_taken_up_again_as_soon_as_a_token_agrees():
    source = [1, 7, 2, 3, 4, 5, 6, 7, 8, 9, 10, 7, 11]
    lookup, sequence = Lookup(1, 16), Sequence(0, 0, array("i", source), Sampling(9), ())
    for token in 2, 3, 4, 5, 7:  # it leaves out the 6
        sequence.tokens.append(token)
        lookup.chances(sequence, 0.05)

    assert lookup.drafts({sequence: 3}) == {sequence: [8, 9, 10]}


@pytest.mark.parametrize("price", [0.02, 0.3, 0.9])
def test_the_price_of_a_row_is_learnt_despite_noise_and_a_growing_context(price):
    prices, random = Prices(), Random(0)
    for step in range(300):
        rows, noise = random.choice([0, 0, 4, 12]), random.choice([0.95, 1, 1.05] * 9 + [3])
        prices.note(2, rows, (1 + step / 100) * (1 + price * rows / 2) * noise)

    assert prices.of(2) == pytest.approx(price, rel=0.25, abs=0.02)


def test_drafts_shorten_as_rows_get_dearer_or_must_be_replayed():
    counts = [best_count(repeat(0.8, 15), price) for price in (0.01, 0.1, 0.5, 0.9)]

    assert counts == [14, 6, 2, 0]
    assert 0 == best_count(repeat(0.8, 15), 0.1, 40) < best_count(repeat(0.8, 15), 0.1, 1) < 6


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"method": "ngram", "prompt_lookup_max": 4}, Speculation("ngram", 15, 1, 4)),
        ({"model": "[ngram]", "prompt_lookup_min": 20}, Speculation("ngram", 15, 20, 20)),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2}, Speculation("mtp", 2)),
        ({"method": "mtp", "disable_padded_drafter_batch": True}, Speculation("mtp", 3)),
        ({"method": "eagle3", "model": "some/head"}, "no separate draft model"),
        ({"method": "mtp", "model": "some/head_mtp"}, "no separate draft model"),
        ({"num_speculative_tokens": 2}, "method must be"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "is more than"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "rejection_sample_method": "synthetic"}, "rejection_sample_method"),
    ],
)
def test_vllms_settings_are_understood_or_refused(given, meant):
    if isinstance(meant, str):
        with pytest.raises(UsageError, match=meant):
            options_from_keywords("any", speculative_config=given)
    else:
        options = options_from_keywords("any", speculative_config=given)
        assert options.speculative_config.speculation == meant
