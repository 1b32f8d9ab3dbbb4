from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.engine.blocks import most_blocks
from brim.engine.messages import Abort, Pause, ResetPrefixCache, Sampling, Submit
from tests.engine.toy import (
    VOCAB,
    Device,
    Oracle,
    answer,
    answers,
    draft_with,
    drain,
    engine_for,
    limits_of,
    next_token,
    packed,
)

LENGTH = 40
tokens = st.integers(0, VOCAB - 1)
limits = st.builds(
    limits_of,
    tokens=st.integers(1, 24),
    seqs=st.integers(1, 8),
    length=st.just(LENGTH),
    block=st.sampled_from([1, 2, 4, 8]),
    tile=st.integers(1, 6),
    snapshots=st.integers(0, 4),
)
prompts = st.builds(
    lambda shared, own: [1, 2, 3, 4] * shared + own,
    st.integers(0, 4),
    st.lists(tokens, min_size=1, max_size=8),
)
samplings = st.builds(
    Sampling,
    max_tokens=st.integers(0, 16),
    stop_token_ids=st.frozensets(tokens, max_size=1),
    logit_bias=st.dictionaries(tokens, st.just(0.0)),
    allowed_token_ids=st.none() | st.just(list(range(VOCAB))),
    prompt_logprobs=st.none() | st.just(1),
)
arrivals = st.fixed_dictionaries(
    {
        "prompt": prompts,
        "sampling": samplings,
        "n": st.integers(1, 3),
        "priority": st.integers(0, 2),
        "steps_until_next": st.integers(0, 4),
        "aborts": st.none() | st.builds(Abort, st.integers(0, 9), st.none() | st.integers(0, 2)),
    }
)


@pytest.mark.parametrize("layers", [{}, {"window": 1}, {"window": 6}, {"recurrent": True}], ids=str)
@settings(max_examples=130, derandomize=True, deadline=None)
@given(
    limits,
    st.integers(0, 12),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
    st.integers(0, 3),
    st.lists(arrivals, max_size=10),
)
def test_any_traffic_stays_in_the_plan_and_gets_the_answers_it_gets_alone(
    layers, limits, spare_blocks, steps_in_flight, pipelined, prefix_caching, drafting, arrivals
):
    blocks = most_blocks(Device(limits, 0, **layers).recording, LENGTH) + spare_blocks
    stages = steps_in_flight if pipelined else 1
    engine, _ = engine_for(limits, blocks, steps_in_flight, prefix_caching, stages, **layers)
    if drafting:
        draft_with(engine, Oracle(right=0.3 * drafting))
    reports, aborts = [], []
    for request, a in enumerate(arrivals):
        engine.submit(Submit(request, packed(a["prompt"]), a["sampling"], a["n"], a["priority"]))
        reports += [engine.step() for _ in range(a["steps_until_next"])]
        if a["aborts"] and a["aborts"].request <= request:
            engine.take(a["aborts"])
            aborts.append(a["aborts"])
    reports += [*drain(engine), engine.step()]

    outputs = defaultdict(list)
    for output in (output for report in reports for output in report.outputs):
        outputs[output.request, output.index].append(output)
    for request, a in enumerate(arrivals):
        prompt, expected = a["prompt"], answer(a["prompt"], a["sampling"])
        for index in range(a["n"]):
            mine = outputs[request, index]
            got = [token for output in mine for token in output.tokens]
            assert got == expected[: len(got)]
            if Abort(request) in aborts or Abort(request, index) in aborts:
                continue
            assert got == expected
            assert [bool(output.finish) for output in mine] == [False] * (len(mine) - 1) + [True]
            if a["sampling"].prompt_logprobs and index == 0:
                scored = b"".join(o.prompt_logprobs.tokens for o in mine if o.prompt_logprobs)
                pairs = [(prompt[i], next_token(prompt[:i])) for i in range(1, len(prompt))]
                assert scored == packed([token for pair in pairs for token in pair])
    last = reports[-1].stats
    assert (last.running, last.waiting, last.used_blocks) == (0, 0, 0)
    assert not layers.get("recurrent") or engine._store.snapshots.used_blocks == 0


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    engine, device = engine_for(limits_of(tokens=10, seqs=8), blocks=64)
    for request in range(5):
        engine.submit(Submit(request, packed([1, 2, 3, 4] * 6 + [request]), Sampling(1)))

    outputs = [output for report in drain(engine) for output in report.outputs]

    assert device.computed == 24 + 5
    assert [output.cached_tokens for output in outputs] == [0, 24, 24, 24, 24]


def test_only_requests_with_the_same_salt_share_blocks():
    engine, _ = engine_for(limits_of(), blocks=64)
    cached = []
    for request, salt in enumerate([b"a", b"b", b"", b"a"]):
        engine.submit(Submit(request, packed([1] * 9), Sampling(1), salt=salt))
        cached.append(drain(engine)[-1].outputs[0].cached_tokens)

    assert cached == [0, 0, 0, 8]


def test_a_lower_priority_runs_first_and_equals_run_in_order_of_arrival():
    engine, _ = engine_for(limits_of(seqs=1), blocks=64)
    for request, priority in enumerate([5, 0, 5, -1]):
        engine.submit(Submit(request, packed([1, 2]), Sampling(3), priority=priority))

    order = [o.request for report in drain(engine) for o in report.outputs if o.finish]

    assert order == [3, 1, 0, 2]


def test_a_full_cache_preempts_the_last_in_rank():
    engine, _ = engine_for(limits_of(length=32), blocks=8)
    for request, priority in enumerate([1, 0]):
        engine.submit(Submit(request, packed([request]), Sampling(31), priority=priority))

    reports = drain(engine)

    assert sum(report.stats.preemptions for report in reports) == 1
    assert [o.request for report in reports for o in report.outputs if o.finish] == [1, 0]


def test_a_paused_engine_sleeps_and_then_goes_on_where_it_was():
    engine, device = engine_for(limits_of(), blocks=64, steps_in_flight=2)
    engine.submit(Submit(0, packed([1, 2]), Sampling(20)))
    reports = [engine.step() for _ in range(3)]

    engine.take(Pause(True))
    reports += drain(engine)
    assert (device.computed, reports[-1].stats.running) == (4, 1)
    engine.take(Pause(False))

    assert answers(reports + drain(engine)) == {(0, 0): answer([1, 2], Sampling(20))}


def test_after_a_reset_nothing_is_reused_even_from_a_request_that_was_running():
    engine, _ = engine_for(limits_of(tokens=4), blocks=64)
    engine.submit(Submit(0, packed([1] * 13), Sampling(1)))
    engine.step()
    engine.take(ResetPrefixCache())
    cached = []
    for request in 1, 2:
        drain(engine)
        engine.submit(Submit(request, packed([1] * 13), Sampling(1)))
        cached.append(drain(engine)[-1].outputs[0].cached_tokens)

    assert cached == [0, 12]
