import pytest

from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("mixture"), "deepseek_v2")
