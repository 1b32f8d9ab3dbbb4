"""Weights stay in memory in the form, and at the size, that the plan gives."""

import json
import sys
from pathlib import Path

import pytest

from tests.memory.load import complete_all, peaks
from tests.servers import server

CONFIG = Path(__file__).parent / "configs/smollm2-135m"
GROUPED = {"group_size": 64, "desc_act": False, "sym": True}


def stored(**settings):
    return "--hf-overrides", json.dumps({"quantization_config": settings})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has PSS")
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(("-q", "int10"), id="int10"),
        pytest.param(("-q", "int8", "--kv-cache-dtype", "int8"), id="int8"),
        pytest.param(("-q", "fp8"), id="fp8"),
        pytest.param(stored(quant_method="awq", bits=4, group_size=64, zero_point=True), id="awq"),
        pytest.param(stored(quant_method="gptq", bits=8, **GROUPED), id="gptq"),
    ],
)
def test_real_memory_agrees_with_the_plan(flags):
    common = "--device=cpu", "--load-format=dummy", "--skip-tokenizer-init", "--max-model-len=64"

    with peaks() as most, server(CONFIG, *common, "--num-gpu-blocks-override=2", *flags) as running:
        complete_all(running, [{"prompt": [5, 6, 7], "max_tokens": 2}])
        memory = running.json("/memory")

    lines = memory["lines"]
    beside_weights = memory["used"]["bytes"] - lines["weights"]
    assert 0.5 * lines["runtime"] <= beside_weights <= lines["runtime"] + lines["workspace"]
    assert most[running.process.pid] <= memory["budget_bytes"]
