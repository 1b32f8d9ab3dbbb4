import pytest

from tests.tiny import tiny_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
