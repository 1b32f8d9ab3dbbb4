"""What windows and snapshots save. test_scheduling.py shows that they change no answer."""

import pytest

from brim.engine.blocks import most_blocks
from brim.engine.messages import Sampling, Speculation, Submit
from tests.engine.rig import cpu_engine, results
from tests.engine.toy import (
    Oracle,
    answer,
    answers,
    draft_with,
    drain,
    engine_for,
    limits_of,
    packed,
)
from tests.tiny import tiny_checkpoint


def computed_for(engine, device, prompts, max_tokens=1, together=False):
    """How many positions each prompt, or all of them, cost."""
    costs, sampling = [], Sampling(max_tokens)
    for group in [prompts] if together else [[prompt] for prompt in prompts]:
        before = device.computed
        for request, prompt in enumerate(group):
            engine.submit(Submit(request, packed(prompt), sampling))
        assert answers(drain(engine)) == {(i, 0): answer(p, sampling) for i, p in enumerate(group)}
        costs.append(device.computed - before)
    return costs


def test_a_windowed_model_fills_a_cache_that_could_not_hold_its_layers_whole():
    limits = limits_of(tokens=8, length=400)
    engine, device = engine_for(limits, blocks=110, window=8)
    engine.submit(Submit(0, packed([1] * 200), Sampling(200)))

    stats = [report.stats for report in drain(engine)]

    assert most_blocks(device.recording, 400) == 110
    assert 100 < max(each.used_blocks for each in stats) <= 110
    assert device.computed == 399 and not any(each.preemptions for each in stats)


def test_a_windowed_prefix_is_reused_as_far_as_its_last_window_is_cached():
    engine, device = engine_for(limits_of(tokens=8, length=200), blocks=56, window=8)
    long = [1, 2, 3] * 40

    assert computed_for(engine, device, [long, [*long, 4], long[:41]]) == [120, 1, 41]


def test_the_next_turn_of_a_recurrent_model_costs_little_more_than_its_new_tokens():
    for steps_in_flight in 1, 2:
        limits = limits_of(length=200, snapshots=4)
        engine, device = engine_for(limits, 64, steps_in_flight, recurrent=True)
        first = [1, 2, 3] * 10
        whole = first + answer(first, Sampling(40)) + [4] * 5
        edited = first + [4] * 5  # as when a template drops the reasoning

        costs = computed_for(engine, device, [first], 40) + computed_for(
            engine, device, [whole, edited]
        )

        assert costs == [69, 2 + 5, 2 + 5]


def test_a_recurrent_model_learns_where_prompts_branch():
    engine, device = engine_for(limits_of(snapshots=4), 64, recurrent=True)

    assert computed_for(engine, device, [[1] * 20 + [i] * 10 for i in (2, 3, 4)]) == [30, 30, 10]


def test_equal_prompts_that_arrive_together_share_one_snapshot():
    engine, device = engine_for(limits_of(snapshots=1), 64, recurrent=True)

    assert computed_for(engine, device, [[1] * 32] * 3, together=True) == [28 + 3 * 4]


def test_drafts_still_leave_a_snapshot_of_the_last_generated_block():
    engine, device = engine_for(limits_of(length=200, block=8, snapshots=6), 64, recurrent=True)
    draft_with(engine, Oracle(right=0.8))
    first = [1, 2, 3] * 10
    computed_for(engine, device, [first], 40)

    assert computed_for(engine, device, [first + answer(first, Sampling(40))]) == [70 - 64]


@pytest.mark.parametrize("length", range(32, 40))
def test_the_next_turn_is_cheap_though_its_template_drops_the_end_of_the_prompt(length):
    """Qwen3.5's prompt ends with an empty thought, of four tokens, that its history leaves out."""
    engine, device = engine_for(limits_of(block=8, snapshots=4), 64, recurrent=True)
    first, second = [1] * length + [2] * 4, [1] * length + [3] * 10

    assert computed_for(engine, device, [first, second])[1] == length % 8 + 10


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("answered", [45, 48])
def test_the_turn_after_one_drafted_by_ngram_computes_little_more_than_its_new_tokens(
    tmp_path, family, answered
):
    engine = cpu_engine(tiny_checkpoint(tmp_path, family), Speculation("ngram", 15))
    alternating = Sampling(answered, allowed_token_ids=[5, 6], bad_words=[[5, 5], [6, 6]])
    first = [5, 6] * 24 + [5]
    choices, right, _ = results(engine, [Submit(0, packed(first), alternating)])
    second = packed(first + choices[0, 0][0] + [9] * 5)

    engine.submit(Submit(1, second, Sampling(1)))
    computed = sum(report.stats.step_tokens for report in drain(engine))

    assert right > 20 and computed <= 5 + 32  # at most one block again
    cached, fresh = (
        results(engine, [Submit(2, second, Sampling(5, seed=0, logprobs=1), salt=salt)])[0]
        for salt in (b"", b"unseen")
    )
    assert cached == fresh


def test_a_windowed_prompt_waits_until_its_whole_window_would_fit():
    """Admitted for its first chunk alone, it would be preempted and begun again many times."""
    engine, device = engine_for(limits_of(8, length=100), 56, prefix_caching=False, window=32)

    assert computed_for(engine, device, [[1] * 40, [2] * 60], 40, together=True) == [79 + 99]
