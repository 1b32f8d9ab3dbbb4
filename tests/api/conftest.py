import pytest

from tests.servers import server


@pytest.fixture(scope="package")
def smol(smollm):
    flags = "--memory-budget 900MiB --max-model-len 4096 --served-model-name smol other"
    with server(smollm, *flags.split(), "--enable-prompt-tokens-details") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(smol):
    with smol.client() as official:
        yield official
