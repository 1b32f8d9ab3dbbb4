"""Plans for the published sizes of families whose layers have windows or states."""

import pytest

from brim.errors import SetupError
from tests.memory.plans import PUBLISHED, plan, refusal, remedies

pytestmark = pytest.mark.usefixtures("a_24_gib_machine")
HYBRID, WINDOWED = PUBLISHED / "qwen3.5-9b", PUBLISHED / "gemma-3-4b"
SMALL_CARD, LARGE_CARD = (f"--device cuda --device-memory {size}GiB" for size in (23.68, 79.2))


@pytest.mark.parametrize(
    ("name", "cards"),
    [
        ("gemma-3-4b", 2),
        ("gemma-4-e4b", 2),
        ("gpt-oss-20b", 2),
        ("qwen3-vl-8b", 2),
        ("qwen3.5-9b", 2),
        ("gemma-4-12b", 1),
        ("gemma-4-31b", 1),
        ("qwen3.5-122b-a10b", 0),
        ("glm-4.7", 0),
    ],
)
def test_which_of_a_24_and_an_80_gb_card_hold_each(name, cards):
    contexts = []
    for card in (SMALL_CARD, LARGE_CARD):
        try:
            contexts.append(plan(PUBLISHED / name, card).max_model_len)
        except SetupError as error:
            assert "short" in str(error)
    assert len(contexts) == cards
    assert all(context >= 16384 for context in contexts)


def test_a_remedy_that_leaves_a_useless_context_is_not_offered():
    offered = remedies(refusal(PUBLISHED / "gemma-4-12b", SMALL_CARD))  # 48 tokens in all of it
    assert offered == ["--quantization int8"]


@pytest.mark.parametrize(("name", "ranks"), [("qwen3.5-122b-a10b", 4), ("glm-4.7", 16)])
def test_the_largest_fit_several_80_gb_cards(name, ranks):
    line = f"{LARGE_CARD} -tp 4 -pp {ranks // 4}"
    assert plan(PUBLISHED / name, line).max_model_len > 200_000


def test_windows_leave_room_for_as_many_more_tokens_as_they_allow():
    """29 of the 34 layers see 1,024 tokens."""
    made = plan(WINDOWED, f"{LARGE_CARD} --max-model-len 131072")
    kept = (5 * 131072 + 29 * (1024 + 2048)) / 131072  # a window, and one step's tokens
    layer_bytes = 2 * 4 * 256 * 2  # a token's 16-bit keys and values, in four heads
    assert made.kv_tokens * kept * layer_bytes == pytest.approx(made.lines["kv_cache"], rel=0.02)


def test_the_longest_windowed_context_is_the_longest_that_fits():
    line = f"{SMALL_CARD} --num-gpu-blocks-override 4000"
    made = plan(WINDOWED, line)
    assert made.request_blocks == made.blocks
    assert "may need" in refusal(WINDOWED, f"{line} --max-model-len {made.max_model_len + 1}")


def test_states_take_part_of_what_is_spare_unless_the_seats_are_stated():
    small, large = plan(HYBRID, SMALL_CARD), plan(HYBRID, LARGE_CARD)
    for made in (small, large):
        limits = made.blueprint.limits
        each = made.lines["states"] / (limits.max_num_seqs + limits.snapshots)
        assert each == pytest.approx(24 * 32 * 128 * 128 * 4, rel=0.05)
        assert made.lines["states"] < made.lines["kv_cache"]
        assert limits.snapshots >= 2
    assert 8 <= small.blueprint.limits.max_num_seqs < 256 < large.blueprint.limits.max_num_seqs
    assert plan(HYBRID, f"{LARGE_CARD} --max-num-seqs 7").blueprint.limits.max_num_seqs == 7


@pytest.mark.parametrize("line", ["--max-model-len 128K", "--max-num-seqs 256"])
def test_what_is_offered_for_a_recurrent_model_does_fit(line):
    offered = remedies(refusal(HYBRID, f"{SMALL_CARD} {line}"))
    assert offered
    for remedy in offered:
        made = plan(HYBRID, f"{SMALL_CARD} {line} {remedy}")
        assert made.blocks >= made.request_blocks
