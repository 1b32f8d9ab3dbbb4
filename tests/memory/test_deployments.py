"""Plans for pictures and for several ranks, from the real models' configurations."""

import json
import shutil

import pytest
import yaml

from brim.config.values import parse_size
from brim.memory import device, machine
from brim.memory.admission import GIB
from brim.ops.cuda.card import Card
from tests.config.lines import parse
from tests.memory.plans import AWQ, CONFIGS, LARGE, SMALL, plan, refusal, remedies

pytestmark = pytest.mark.usefixtures("a_24_gib_machine")
VISION, EXPERTS = "qwen2-vl-7b-gptq-int8", "deepseek-v2-lite"
CARD = "--device cuda --device-memory 23.68GiB --gpu-memory-utilization 0.9"


def test_smaller_pictures_or_none_leave_more_cache():
    lines = "", "--mm-processor-kwargs.max_pixels 1003520", "--language-model-only"
    full, small, text = (plan(VISION, f"{CARD} {line}") for line in lines)
    assert [each.blueprint.limits.max_media_tokens for each in (small, text)] == [1280, 0]
    assert full.kv_tokens < small.kv_tokens < text.kv_tokens
    assert text.lines["weights"] < full.lines["weights"] == small.lines["weights"]
    assert text.media_bytes == 0 < small.media_bytes


@pytest.mark.parametrize(
    ("name", "saved", "tokens"),
    [
        ("preprocessor_config.json", {"max_pixels": 784 * 100, "size": {"longest_edge": 9}}, 100),
        ("preprocessor_config.json", {"max_pixels": None, "size": {"longest_edge": 7840}}, 10),
        ("processor_config.json", {"image_processor": {"size": {"longest_edge": 7840}}}, 10),
        ("other.json", {}, 16384),
    ],
)
def test_the_largest_picture_is_read_wherever_it_is_saved(tmp_path, name, saved, tokens):
    shutil.copy(CONFIGS / VISION / "config.json", tmp_path)
    (tmp_path / name).write_text(json.dumps(saved))
    assert plan(tmp_path, CARD).blueprint.limits.max_media_tokens == tokens


def test_a_short_context_bounds_pictures_and_a_cpu_has_a_line_for_them():
    made = plan(VISION, "--max-model-len 2048")
    assert made.blueprint.limits.max_media_tokens == 2048
    assert "scaled down" in made.notes[0]
    assert made.lines["media"] == made.media_bytes > 0


def test_a_setting_that_the_models_processor_lacks_is_refused():
    line = f"{CARD} --mm-processor-kwargs.do_image_splitting false"
    assert "has no `do_image_splitting`" in refusal(VISION, line)


def test_leaving_the_encoder_out_is_offered_when_that_fits():
    line = "--device cuda --memory-budget 12GiB --max-model-len 32768"
    assert "--language-model-only" in remedies(refusal(VISION, line))


def test_an_override_reaches_a_nested_text_config_and_edits_the_towers(tmp_path):
    flat = json.loads((CONFIGS / VISION / "config.json").read_text())
    text = {key: value for key, value in flat.items() if not key.endswith("_config")}
    outer = {key: flat[key] for key in ("architectures", "model_type", "vision_config")}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    line = "--hf-overrides.num_hidden_layers 1 --hf-overrides.vision_config.depth 1"
    made = plan(tmp_path, f"{CARD} {line}")
    assert made.lines["kv_cache"] // made.kv_tokens == pytest.approx(57344 / 28, abs=16)
    assert made.blueprint.config["vision_config"] == flat["vision_config"] | {"depth": 1}


@pytest.mark.parametrize(
    ("line", "weights", "cache"), [("-tp 2", 0.53, 0.5), ("-pp 2", 0.53, 0.5), ("-dp 2", 1, 1)]
)
def test_a_rank_is_planned_with_its_share(line, weights, cache):
    """The vocabulary's matrix, 6% of these weights, is whole on a rank that embeds."""
    one, each = (plan(LARGE, f"{CARD} --num-gpu-blocks-override 999 {x}") for x in ("", line))
    assert each.lines["weights"] / one.lines["weights"] == pytest.approx(weights, abs=0.03)
    assert each.lines["kv_cache"] / one.lines["kv_cache"] == pytest.approx(cache, abs=0.01)
    assert ("collectives" in each.lines) == (weights < 1)
    assert "fullest of 2 ranks" in each.table()


def test_two_cards_hold_the_experts_that_one_cannot():
    assert "short" in refusal(EXPERTS, CARD)
    made = plan(EXPERTS, f"{CARD} -dp 2 -ep")
    assert 29.26 / 2 < made.lines["weights"] / GIB < 16
    assert 31104 <= made.lines["kv_cache"] / made.kv_tokens <= 31104 + 16


def test_the_fullest_stage_decides_the_cache():
    """Of 24 layers in 5 stages, some have 5; the first and last hold the vocabulary too."""
    made = plan(AWQ, f"{CARD} -pp 5")
    assert made.lines["kv_cache"] / made.kv_tokens == pytest.approx(12288 * 5 / 24, abs=16)
    assert 0.999 * made.budget_bytes < sum(made.lines.values()) <= made.budget_bytes


def test_cpu_ranks_divide_the_machine_and_its_cores(monkeypatch):
    monkeypatch.setattr(machine, "usable_threads", lambda: 9)
    made = plan(LARGE, "-tp 2 -dp 2 --gpu-memory-utilization 0.5")
    assert (made.budget_bytes, made.blueprint.threads) == (3 * GIB, 2)
    assert plan(LARGE, "-tp 2 --memory-budget 12GiB --threads 7").blueprint.threads == 7
    assert "24.00 GiB over 2 ranks" in refusal(LARGE, "-tp 2 --memory-budget 13GiB")


def test_unlike_cards_get_the_plan_of_the_smallest_that_is_used(monkeypatch):
    cards = [Card("A", f"GPU-{size}", size * GIB, size * GIB, (8, 0)) for size in (40, 20, 80)]
    monkeypatch.setattr(device, "find_cards", lambda: cards)
    for line, size in {"": 40, "-tp 2": 20, "-tp 2 --device-ids 2,0": 40}.items():
        assert plan(LARGE, f"--gpu-memory-utilization 1 {line}").budget_bytes == size * GIB
    assert "0 to 2" in refusal(LARGE, "--device-ids 3")


def test_transfers_have_a_line():
    connector = "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_role"
    assert "transfer" not in plan(LARGE).lines
    assert plan(LARGE, f"{connector} kv_both").lines["transfer"] > 0


def test_the_kubernetes_example_fits_its_limit_and_has_time_to_drain(monkeypatch):
    manifest = (CONFIGS.parents[2] / "deploy/kubernetes.yaml").read_text()
    pod = next(yaml.safe_load_all(manifest))["spec"]["template"]["spec"]
    [container] = pod["containers"]
    limit = parse_size(container["resources"]["limits"]["memory"])
    monkeypatch.setattr(machine, "cgroup_bytes", lambda: limit)
    assert 0.8 * limit < plan(SMALL, " ".join(container["args"][1:])).budget_bytes < limit
    options = parse(" ".join(container["args"]))
    assert options.shutdown_timeout + 5 < pod["terminationGracePeriodSeconds"]
