import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.engine.build import build
from brim.engine.grammar import UNIT_BYTES
from brim.errors import SetupError
from brim.memory import device, machine
from brim.memory.admission import GIB, MIB
from brim.memory.planner import make_plan
from brim.ops.cuda.card import Card
from brim.ops.opset import Angles
from tests.config.lines import parse
from tests.memory.plans import AWQ, CONFIGS, LARGE, SMALL, plan, refusal, remedies

pytestmark = pytest.mark.usefixtures("a_24_gib_machine")


def test_700_mib_serve_the_small_model_at_2048_tokens():
    assert plan(SMALL, "--memory-budget 700MiB --max-model-len 2048").kv_tokens >= 2048


def test_the_awq_model_has_the_weights_and_cache_that_its_deployment_reported():
    made = plan(AWQ, "--device cuda --device-memory 44.55GiB --gpu-memory-utilization 0.1")
    assert made.budget_bytes == pytest.approx(4.455 * GIB)
    assert made.lines["weights"] == pytest.approx(0.43 * GIB, rel=0.03)
    assert 12288 <= made.lines["kv_cache"] / made.kv_tokens <= 12288 + 16  # and the token's id
    assert made.blueprint.dtype == "float16"
    assert "front_end" not in made.lines
    assert made.front_end_bytes > 0


@pytest.mark.parametrize("model", [SMALL, LARGE])
def test_the_default_on_a_cpu_is_modest(model):
    made = plan(model)
    assert 16384 <= made.kv_tokens < 2 * 16384
    assert made.budget_bytes < 8 * GIB
    assert made.max_model_len == 8192


def test_by_default_every_running_sequence_has_room_for_a_grammar(monkeypatch):
    made = plan(SMALL, "--max-num-seqs 200")
    assert made.grammar_pool_bytes >= 200 * UNIT_BYTES
    assert made.grammar_pool_bytes < made.lines["grammars"] == made.host_lines["grammars"]
    assert sum(made.lines.values()) <= made.budget_bytes

    monkeypatch.setattr(machine, "physical_bytes", lambda: 3 * GIB // 2)
    assert plan(SMALL).grammar_pool_bytes < 32 * UNIT_BYTES


def test_a_long_context_takes_at_most_half_of_a_machine_unless_it_is_asked_for():
    long = "--hf-overrides.max_position_embeddings 1000000000"
    assert plan(LARGE, long).budget_bytes == 12 * GIB
    assert 12 * GIB < plan(LARGE, f"{long} --max-model-len 70000").budget_bytes < 0.8 * 24 * GIB


def test_a_cgroup_limit_replaces_the_machines_memory(monkeypatch):
    monkeypatch.setattr(machine, "physical_bytes", lambda: 128 * GIB)
    monkeypatch.setattr(machine, "cgroup_bytes", lambda: 2 * GIB)
    assert plan(SMALL, "--gpu-memory-utilization 0.5").budget_bytes == GIB
    assert plan(SMALL).budget_bytes < 2 * GIB
    assert "more than the cgroup's 2.00 GiB" in refusal(SMALL, "--memory-budget 3GiB")
    monkeypatch.setattr(machine, "cgroup_bytes", lambda: 2**63 - 4096)  # v1's word for none
    assert plan(SMALL, "--gpu-memory-utilization 0.5").budget_bytes == 64 * GIB


def test_a_stated_budget_overrides_a_share_and_ignores_the_machine():
    stated = plan(SMALL, "--memory-budget 1200MiB")
    for more in ("--gpu-memory-utilization 0.9", "--device-memory 2GiB"):
        assert plan(SMALL, f"--memory-budget 1200MiB {more}").as_json() == stated.as_json()


def test_a_stated_cache_decides_the_budget(monkeypatch):
    made = plan(SMALL, "--kv-cache-memory-bytes 1G --gpu-memory-utilization 0.01")
    assert 0 <= GIB - made.lines["kv_cache"] < made.lines["kv_cache"] / made.blocks
    assert made.budget_bytes == sum(made.lines.values())
    assert plan(SMALL, "--num-gpu-blocks-override 9 --memory-budget 2G").blocks == 9
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    assert plan(SMALL).as_json() == made.as_json()


@pytest.mark.parametrize("line", ["--memory-budget 4GiB", "--kv-cache-memory-bytes 200M"])
def test_the_context_is_the_longest_that_fits(line):
    made = plan(LARGE, line)
    assert 0 < made.max_model_len < 8192
    assert f"The context is {made.max_model_len:,} tokens" in made.notes[0]
    assert plan(LARGE, f"{line} --max-model-len {made.max_model_len}").notes == ()
    assert f"--max-model-len {made.max_model_len}" in remedies(
        refusal(LARGE, f"{line} --max-model-len {made.max_model_len + 1}")
    )


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--memory-budget 1GiB", {"--memory-budget"}),
        ("--gpu-memory-utilization 1e-12", {"--gpu-memory-utilization"}),
        ("--memory-budget 3GiB", {"--memory-budget", "--quantization"}),
        (
            "--gpu-memory-utilization 0.19 --max-model-len 8192",
            {"--max-model-len", "--gpu-memory-utilization", "--kv-cache-dtype"},
        ),
        ("--kv-cache-memory-bytes 1G --max-model-len 8192", {"--kv-cache-memory-bytes"}),
        ("--kv-cache-memory-bytes 100G", {"--kv-cache-memory-bytes"}),
        ("--kv-cache-memory-bytes 4G --memory-budget 6G", {"--memory-budget"}),
        ("--num-gpu-blocks-override 2 --max-model-len 99", {"--num-gpu-blocks-override"}),
        ("--device cuda --device-memory 4GiB", {"--quantization"}),
    ],
)
def test_what_is_offered_when_it_does_not_fit_does_fit(line, flags):
    offered = remedies(refusal(LARGE, line))
    assert flags <= {remedy.split()[0] for remedy in offered}
    for remedy in offered:
        made = plan(LARGE, f"{line} {remedy}")
        assert made.kv_tokens >= made.max_model_len


def test_the_offered_budget_is_the_smallest_and_the_table_shows_the_shortfall():
    message = refusal(SMALL, "--max-model-len 2048 --memory-budget 100MiB")
    assert all(word in message for word in ("short", "weights", "runtime", "KV cache", "###"))
    least = int(remedies(message)[0].removeprefix("--memory-budget ").removesuffix("MiB"))
    assert plan(SMALL, f"--max-model-len 2048 --memory-budget {least}MiB")
    assert "short" in refusal(SMALL, f"--max-model-len 2048 --memory-budget {least - 1}MiB")


def test_when_nothing_would_fit_nothing_is_offered():
    assert "larger device" in refusal(LARGE, "--device-memory 1GiB")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["cpu", "cuda"]),
    st.integers(400 * MIB, 3 * GIB),
    st.none() | st.integers(1, 8192),
    st.integers(1, 600),
    st.integers(1, 4096),
    st.integers(1, 200),
)
def test_a_plan_fills_its_budget_and_never_passes_it(kind, budget, length, seqs, tokens, block):
    line = (
        f"--device {kind} --memory-budget {budget} --max-model-len {length} --max-num-seqs {seqs} "
        f"--max-num-batched-tokens {tokens} --block-size {block} --hf-overrides.num_hidden_layers 4"
    )
    try:
        made = plan(SMALL, line)
    except SetupError as error:
        made = plan(SMALL, f"{line} {remedies(str(error))[0]}")
    block_bytes = made.lines["kv_cache"] // made.blocks
    assert 0 <= made.budget_bytes - sum(made.lines.values()) < block_bytes + 1024
    assert made.kv_tokens >= made.max_model_len


def test_eight_bits_about_halve_weights_and_double_the_cache():
    line = "--kv-cache-memory-bytes 4G"
    full, small = plan(LARGE, line), plan(LARGE, f"{line} -q int8 --kv-cache-dtype fp8_e5m2")
    assert 0.5 <= small.lines["weights"] / full.lines["weights"] < 0.6
    assert 1.85 < small.kv_tokens / full.kv_tokens <= 2
    assert "fp8_e5m2" in small.notes[0]


def test_a_context_past_the_models_needs_leave_or_scaling(monkeypatch):
    assert "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in refusal(SMALL, "--max-model-len 16K")
    yarn = '{"rope_type":"yarn","factor":2,"original_max_position_embeddings":8192}'
    assert plan(SMALL, f"--rope-scaling '{yarn}'").max_model_len == 16384
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert plan(SMALL, "--max-model-len 16K").max_model_len == 16384


@pytest.mark.parametrize("line", ["--rope-theta 5e5", "--hf-overrides.rope_theta 500000"])
def test_an_override_of_theta_reaches_a_new_style_config(line):
    config = json.loads((CONFIGS / SMALL / "config.json").read_text())
    config |= {"rope_theta": None, "rope_parameters": {"rope_theta": 1e5}}
    options = parse(line)
    recording, _ = build(make_plan(options, config, device.find_device(options)).blueprint)
    [angles] = [op for op in recording.body.ops if isinstance(op, Angles)]
    assert angles.frequencies.values[16] == pytest.approx(5e5**-0.5)


def test_what_a_device_cannot_do_is_said():
    assert "not float32" in refusal(SMALL, "--dtype float32")
    assert "16-bit integer" in plan(SMALL, "--dtype half").notes[0]
    assert plan(SMALL, "--block-size 16").notes == ("--block-size 16 is rounded up to 32.",)
    card = "--device cuda --device-memory 24GiB"
    assert "int10" in refusal(SMALL, f"{card} -q int10")
    assert "VLLM_BATCH_INVARIANT" in refusal(SMALL, f"{card} --batch-invariant")
    assert "--device-memory" in refusal(SMALL, "--device cuda")
    assert "no NVIDIA GPU" in refusal(SMALL, card, serving=True)
    assert "brim plan" in refusal(SMALL, "--device-memory 1T", serving=True)


def test_a_card_is_taken_and_its_neighbours_change_nothing(monkeypatch):
    plans = []
    for free_bytes in (80 * GIB, GIB):
        card = Card("H100", "GPU-0", 80 * GIB, free_bytes, (9, 0))
        monkeypatch.setattr(device, "find_cards", lambda card=card: [card])
        plans.append(plan(SMALL).as_json())
    assert plans[0] == plans[1]
    assert (plans[0]["device"], plans[0]["max_num_seqs"]) == ("cuda", 1024)
    assert plans[0]["budget_bytes"] == int(0.92 * 80 * GIB)
    assert plan(SMALL, "--device cpu").blueprint.device == "cpu"


def test_a_card_that_cannot_be_used_gets_one_line(monkeypatch):
    monkeypatch.setattr(device, "find_cards", lambda: [Card("A10", "", 24 * GIB, 24 * GIB, (8, 6))])
    monkeypatch.setattr(device, "find_spec", lambda name: None)
    assert plan(SMALL).blueprint.device == "cuda"
    assert "[cuda]" in refusal(SMALL, "", serving=True)
    monkeypatch.setattr(device, "find_cards", lambda: [Card("T4", "", 16 * GIB, 16 * GIB, (7, 5))])
    assert "--device cpu" in refusal(SMALL, "")
