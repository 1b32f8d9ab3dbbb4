from functools import cache

import pytest

from tests.models.test_transformers import VARIANTS
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @cache
    def made(variant):
        family, config = VARIANTS[variant]
        return tiny_checkpoint(tmp_path_factory.mktemp(variant), family, **config)

    return made


@pytest.fixture(scope="session")
def mixture(checkpoint):
    return checkpoint("deepseek-v2-grouped")
