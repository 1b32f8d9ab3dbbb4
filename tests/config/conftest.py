import os

import pytest


@pytest.fixture(autouse=True)
def no_vllm_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
