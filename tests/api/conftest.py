import openai
import pytest

from tests.api.parrot import write_parrot
from tests.servers import PATIENT, server

STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="package")
def smol(smollm):
    flags = "--memory-budget 900MiB --max-model-len 4096 --served-model-name smol other"
    with server(smollm, *flags.split(), *PATIENT, "--enable-prompt-tokens-details") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(smol):
    with smol.client() as official:
        yield official


@pytest.fixture(scope="package")
def parrot_model(tmp_path_factory):
    return write_parrot(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="package")
def parrot(parrot_model):
    """It has every switch on, and no flag for tools or reasoning."""
    flags = "--served-model-name parrot --enable-prompt-tokens-details --enable-scale-out"
    switches = dict.fromkeys(("VLLM_SERVER_DEV_MODE", "VLLM_ENABLE_RESPONSES_API_STORE"), "1")
    with server(parrot_model, *flags.split(), "--memory-budget", "600MiB", env=switches) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def strict(parrot):
    """By default the official clients take whatever they are sent. This one checks it."""
    with openai.OpenAI(base_url=f"{parrot.url}/v1", **STRICT) as official:
        yield official


@pytest.fixture
def claude(parrot):
    import anthropic

    with anthropic.Anthropic(base_url=parrot.url, timeout=60, **STRICT) as official:
        yield official
