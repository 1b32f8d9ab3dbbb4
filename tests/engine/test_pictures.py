from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.engine.lookup import Lookup
from brim.engine.media import MediaCache, Picture
from brim.engine.messages import Abort, ResetPrefixCache, Sampling, Submit
from brim.engine.sequence import Sequence
from brim.ops.buffers import Extent, Limits, ceil_div
from tests.engine.toy import (
    VOCAB,
    answer,
    answers,
    draft_with,
    drain,
    engine_for,
    limits_of,
    packed,
    picture,
)

LARGEST, LENGTH = 12, 80
pictures = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(0, 2))
texts = st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=3)
chats = st.lists(pictures | texts, min_size=1, max_size=5)


def laid_out(chat):
    """A chat's prompt and media. A tuple is a picture's height, width and seed."""
    prompt, media = [], []
    for part in chat:
        if isinstance(part, tuple):
            media.append(picture(len(prompt), *part))
            part = [0] * (part[0] * part[1])
        prompt += part
    return prompt, media


def submit(request, chat, max_tokens=4, **fields):
    prompt, media = laid_out(chat)
    return Submit(request, packed(prompt), Sampling(max_tokens), media=media, **fields)


def expected(chat, max_tokens=4):
    prompt, media = laid_out(chat)
    return answer(prompt, Sampling(max_tokens), media)


class Cramped(Limits):
    """Its cache of encoded pictures holds little more than the largest one."""

    def rows(self, extent):
        return LARGEST + 3 if extent is Extent.MEDIA else super().rows(extent)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.builds(
        limits_of,
        tokens=st.integers(1, 14),
        seqs=st.integers(1, 6),
        length=st.just(LENGTH),
        block=st.sampled_from([1, 4, 8]),
        media=st.just(LARGEST),
    ),
    st.integers(0, 6),
    st.integers(1, 2),
    st.booleans(),
    st.lists(
        st.tuples(chats, st.integers(1, 16), st.integers(0, 3), st.integers(0, 9)), max_size=6
    ),
)
def test_any_mix_of_pictures_stays_in_the_plan_and_gets_the_answers_it_gets_alone(
    limits, spare_blocks, steps_in_flight, prefix_caching, arrivals
):
    blocks = ceil_div(LENGTH, limits.block_size) + spare_blocks
    engine, _ = engine_for(Cramped(**vars(limits)), blocks, steps_in_flight, prefix_caching)
    if prefix_caching:
        draft_with(engine, Lookup(1, 3))
    reports = []
    for request, (chat, max_tokens, steps, chance) in enumerate(arrivals):
        engine.submit(submit(request, chat, max_tokens, n=2, priority=chance % 2))
        reports += [engine.step() for _ in range(steps)]
        if chance > 6:
            engine.take(Abort(request, 0) if chance > 7 else ResetPrefixCache())
    got = answers(reports + drain(engine))

    for request, (chat, max_tokens, _, chance) in enumerate(arrivals):
        assert got[request, 1] == expected(chat, max_tokens)
        assert chance > 7 or got[request, 0] == got[request, 1]
    assert engine.step().stats.used_blocks == 0


@given(st.lists(st.lists(pictures, max_size=4), max_size=12))
@settings(derandomize=True, deadline=None)
def test_the_pictures_of_a_step_never_share_a_row_and_its_first_always_fits(steps):
    cache = MediaCache(LARGEST + 3)
    for step in steps:
        cache.next_step()
        held = [cache.hold(Picture(picture(0, *each), each[0] * each[1])) for each in step]
        rows = {supply.picture.media.key: supply.rows for supply in held if supply}
        used = [row for each in rows.values() for row in each]
        assert all(held[:1])
        assert len(set(used)) == len(used) and set(used) <= set(range(LARGEST + 3))


def keys(chat, positions=None):
    prompt, media = laid_out(chat)
    seen = [Picture(each, each.start + each.height * each.width // 4) for each in media]
    positions = packed(positions or [])
    sequence = Sequence(
        0, 0, array("i", prompt), Sampling(1), (), pictures=seen, positions=positions
    )
    return [sequence.key(block, 4) for block in range(len(prompt) // 4)]


@pytest.mark.parametrize(
    "other",
    [
        keys([[1] * 5, (2, 3, 1), [0] * 5]),  # other pixels
        keys([[1] * 5, (3, 2, 0), [0] * 5]),  # as many of them in another shape
        keys([[1] * 5, [0], (2, 3, 0), [0] * 4]),  # a token later, among the same ids
        keys([[1] * 5, [0] * 11]),  # the placeholders as text
        keys([[1] * 5, (2, 3, 0), [0] * 5], [*range(5), *range(9, 20)]),  # a video's other timing
    ],
)
def test_keys_are_equal_up_to_a_picture_that_differs_and_never_after(other):
    ours = keys([[1] * 5, (2, 3, 0), [0] * 5])

    assert [a == b for a, b in zip(ours, other, strict=True)] == [True, False, False, False]


@pytest.mark.parametrize("before", [[1, 2], [3]], ids=["prefix cache", "encoder cache"])
def test_a_follow_up_about_a_picture_skips_the_encoder(before):
    engine, device = engine_for(limits_of(tokens=5, media=LARGEST), blocks=64)
    chats = [[1, 2], (3, 4, 0), [1] * 3], [before, (3, 4, 0), [1] * 3, [2, 4]]
    reports = []
    for request, chat in enumerate(chats):
        engine.submit(submit(request, chat))
        reports += drain(engine)

    assert device.encoded == 12
    assert list(answers(reports).values()) == list(map(expected, chats))
    assert sum(report.stats.media_hits for report in reports) == (before == [3])


def test_a_request_that_is_preempted_gets_its_picture_back():
    limits = Cramped(**vars(limits_of(tokens=5, length=48, media=LARGEST)))
    engine, device = engine_for(limits, blocks=17, prefix_caching=False)
    chats = [[(3, 4, seed), [1]] for seed in range(3)]
    for request, chat in enumerate(chats):
        engine.submit(submit(request, chat, 30))

    reports = drain(engine)

    assert sum(report.stats.preemptions for report in reports) and device.encoded > 3 * 12
    assert answers(reports) == {(i, 0): expected(chat, 30) for i, chat in enumerate(chats)}
