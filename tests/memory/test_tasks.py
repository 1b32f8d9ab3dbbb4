"""Plans for models that embed, score or hear, and for adapters."""

import shutil

import pytest

from tests.memory.plans import CONFIGS, PUBLISHED, SMALL, plan, refusal

pytestmark = pytest.mark.usefixtures("a_24_gib_machine")
BERT, WHISPER = "all-minilm-l6-v2", "whisper-tiny"


@pytest.mark.parametrize(
    ("model", "line", "task"),
    [
        (SMALL, "", "generate"),
        (SMALL, "--runner pooling", "embed"),
        (SMALL, "--convert embed", "embed"),
        (SMALL, "--task embedding", "embed"),
        (BERT, "", "embed"),
        (WHISPER, "--runner generate", "transcribe"),
    ],
)
def test_the_task_follows_the_flags_and_then_the_checkpoint(model, line, task):
    made = plan(model, line)
    assert made.blueprint.task == task
    assert ("grammars" in made.lines) == (task == "generate")
    assert ("media" in made.lines) == (task == "transcribe")


def test_a_decoder_that_sentence_transformers_saved_embeds(tmp_path):
    shutil.copy(CONFIGS / SMALL / "config.json", tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    assert plan(tmp_path).blueprint.task == "embed"
    assert plan(tmp_path, "--runner generate").blueprint.task == "generate"


def test_a_task_that_the_model_cannot_do_is_refused():
    assert "cannot generate" in refusal(BERT, "--runner generate")
    assert "cannot classify" in refusal(SMALL, "--convert classify")
    split = "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_role kv_both"
    assert "is for generating" in refusal(BERT, split)


def test_a_step_holds_an_encoders_whole_input():
    made = plan(BERT, "--max-num-batched-tokens 64")
    assert made.blueprint.limits.max_num_batched_tokens == made.max_model_len == 512
    assert "raised to 512" in made.notes[0]


def test_the_cache_holds_what_was_heard_before_the_text():
    assert plan(WHISPER).max_model_len == 448
    assert plan(WHISPER, "--num-gpu-blocks-override 50").max_model_len == 50 * 32 - 1504
    assert "may need 1,952" in refusal(WHISPER, "--num-gpu-blocks-override 50 --max-model-len 448")


def test_adapters_slots_are_among_the_weights():
    lines = "", "--enable-lora", "--enable-lora --max-loras 4"
    none, one, four = (plan(SMALL, line).lines["weights"] for line in lines)
    assert four - none == pytest.approx(4 * (one - none), rel=0.05)
    assert one > none


def test_speculation_has_a_line_for_its_head_and_its_lookups():
    line = "--device cuda --device-memory 79.2GiB"
    none, ngram, mtp = (
        plan(PUBLISHED / "qwen3.5-9b", f"{line} {more}")
        for more in ("", "-sc.method ngram", "-sc.method mtp")
    )
    assert none.host_lines["speculation"] == 0 < ngram.host_lines["speculation"]
    assert mtp.lines["weights"] == pytest.approx(none.lines["weights"], rel=1e-3)
    assert 0.02 < mtp.lines["speculation"] / mtp.lines["weights"] < 0.04  # about one of 32 layers
