import random
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.tiny import tiny_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What a test draws must not depend on the machine's load, or on what its process ran before.
untimed = [HealthCheck.too_slow]
settings.register_profile("same", derandomize=True, deadline=None, suppress_health_check=untimed)
settings.load_profile("same")
# Hypothesis mixes in the literals of whichever modules have been imported, and has no switch.
providers._get_local_constants = lambda: providers._local_constants


def pytest_runtest_setup():
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A two-layer Llama with 512 tokens and a context of 2,048. Copy it before changing it."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real chat model, downloaded (270 MB) if it is not in the Hub's cache."""
    from brim.weights.files import ModelFiles

    files = ModelFiles(SMOLLM)
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        files.find(f"{name}.json")
    return files.weights()
