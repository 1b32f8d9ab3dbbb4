import json
from pathlib import Path

import numpy as np
import pytest

from brim.config.declare import flag
from brim.config.foreign import FOREIGN
from brim.config.options import DECLARED, Options
from brim.config.reference import refreshed
from brim.config.resolve import options_from_keywords
from brim.config.values import parse_size
from tests.config.lines import parse, refusal


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"model": "Qwen/Qwen3-0.6B", "host": "127.0.0.1", "port": 8000}),
        ("org/a_b", {"model": "org/a_b"}),
        ("--port 1 org/a_b", {"model": "org/a_b", "port": 1}),
        ("--model=org/a_b", {"model": "org/a_b"}),
        ("--max_model-len=32k", {"max_model_len": 32000}),
        ("--max-model 32K", {"max_model_len": 32768}),
        ("--max-model-len -1", {"max_model_len": None}),
        ("--max-model-len auto", {"max_model_len": None}),
        ("--gpu-mem .5", {"gpu_memory_utilization": 0.5}),
        ("--device-memory-utilization 1", {"gpu_memory_utilization": 1.0}),
        ("--device cuda --device-memory 1.5GiB", {"device": "cuda", "device_memory": 3 << 29}),
        ("--no-enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--enforce-eager m", {"enforce_eager": True, "model": "m"}),
        ("m --served-model-name a b_c", {"served_model_name": ("a", "b_c")}),
        ("""--allowed-origins '["a", "b"]'""", {"allowed_origins": ("a", "b")}),
        ("-q awq_marlin --revision 1.10", {"quantization": "awq_marlin", "revision": "1.10"}),
        ("-q None --revision ''", {"quantization": None, "revision": None}),
        ("--dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("--load-format safetensors --hf-token", {"load_format": "auto", "hf_token": None}),
        ("--chat-template '{{ a_b }}'", {"chat_template": "{{ a_b }}"}),
        ("--seed -3 --max-logprobs -1", {"seed": -3, "max_logprobs": -1}),
        ("""--hf-overrides '{"a":{"b":1}}'""", {"hf_overrides": {"a": {"b": 1}}}),
        (
            "--hf_overrides.a_b.c 1 --hf-overrides.a_b.d=4k --hf-overrides.e yarn",
            {"hf_overrides": {"a_b": {"c": 1, "d": 4000}, "e": "yarn"}},
        ),
        ("--hf-overrides.k+ x,y --hf-overrides.k+ 3", {"hf_overrides": {"k": ["x", "y", 3]}}),
        ("""--hf-overrides.b 2 --hf-overrides '{"a":1}'""", {"hf_overrides": {"b": 2}}),
    ],
)
def test_vllm_spellings(line, expected):
    options = parse(line)
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("7", 7),
        ("25.6k", 25600),
        ("2e9", 2 * 10**9),
        ("1g", 10**9),
        ("1G", 2**30),
        ("1GB", 10**9),
        ("4Gi", 2**32),
        ("1200MiB", 1200 * 2**20),
        ("1200 mib", 1200 * 2**20),
        ("23.68GiB", 25426206392),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_the_last_of_a_repeated_flag_counts_with_a_warning(caplog):
    assert parse("--port 1 --port 2").port == 2
    assert "--port is given more than once" in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "-O3",
        "-O=3",
        "-O 3",
        "-cc.level=3",
        """--compilation-config '{"level":3,"compiler":"vllm-compiler"}'""",
        "--cudagraph-capture-sizes 1 2 4",
        "--no-enable-chunked-prefill",
        "--swap-space 4",
        "--trust-remote-code",
        "--structured-outputs-config.backend xgrammar",
    ],
)
def test_a_flag_that_tunes_vllm_is_accepted_and_noted(line):
    options = parse(f"m {line}")
    assert len(options.unused) == 1
    assert options == Options(model="m", unused=options.unused)


def test_values_that_ask_for_nothing_pass():
    line = "-tp 1 -pp=1 -dp 1 --cpu-offload-gb 0.0 --no-headless --logprobs-mode raw_logprobs"
    assert parse(f"m {line}") == Options(model="m")


def test_every_refusal_is_listed_at_once():
    message = refusal(
        "m -dcp 2 --headless --port 99999 --dtype int3 --max-modle-len 5 -dpn x "
        "--mm-processor-kwargs.crop true"
    )
    first, *lines = message.splitlines()
    assert first == "7 options are refused:"
    assert {line.split()[0].rstrip(":") for line in lines} == {
        *("--decode-context-parallel-size", "--headless", "--port", "--dtype", "--max-modle-len"),
        *("--data-parallel-rank", "--mm-processor-kwargs"),
    }
    assert "is it --max-model-len?" in message


@pytest.mark.parametrize("name", [name for name, each in FOREIGN.items() if each.lack])
def test_a_lacking_feature_is_refused_by_name(name):
    line = flag(name) if FOREIGN[name].switch else f"{flag(name)} 7"
    assert refusal(line).startswith(flag(name))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-num 4", "ambiguous"),
        ("a b", "expected one model"),
        ("m --enforce-eager true", "expected one model"),
        ("--memory-budget 1.5", "needs a unit"),
        ("--memory-budget lots", "1200MiB"),
        ("--device-memory 24", "give a unit"),
        ("--allowed-media-domains https://a.example", "names alone"),
        ("--memory-budget 0", ">= 1"),
        ("--gpu-memory-utilization 90", "<= 1"),
        ("--gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("--hf-overrides {a}", "expected JSON"),
        ("--hf-overrides [1]", "expected `object`"),
        ("--hf-overrides.a", "needs a value"),
        ("--served-model-name caf\udce9", "UTF-8"),  # as Python reads a Latin-1 argument
        ("--uds a\0b", "null character"),
        ("--config missing.yaml", "No such file"),
        ("--config options.json", ".yaml"),
    ],
)
def test_bad_input_is_refused_in_one_line(line, words):
    message = refusal(line)
    assert words in message
    assert "\n" not in message


def test_a_refusal_does_not_repeat_the_value_of_a_misspelt_key():
    assert "secret" not in refusal("m --apikey secret --api-kee=secret")


YAML = """\
# A deployment
model: org/name
port: 9000
max_model_len: 4k
revision: 1.10
api-key: [0123, "two"]
enable-prefix-caching: false
enforce-eager: true
tokenizer:
tensor-parallel-size: 1
allowed-origins: ["https://a.example"]
hf-overrides:
  rope_scaling: {factor: 4.0}
"""


@pytest.mark.parametrize(
    "saved", [YAML.encode(), YAML.replace("\n", "\r\n").encode("utf-8-sig"), YAML.encode("utf-16")]
)
def test_a_yaml_file_gives_options_and_flags_beat_it(tmp_path, saved):
    (tmp_path / "a.yaml").write_bytes(saved)
    assert parse(f"--port 1 --config {tmp_path}/a.yaml") == Options(
        model="org/name",
        port=1,
        max_model_len=4000,
        revision="1.10",
        api_key=("0123", "two"),
        enable_prefix_caching=False,
        enforce_eager=True,
        allowed_origins=("https://a.example",),
        hf_overrides={"rope_scaling": {"factor": 4.0}},
    )
    assert parse(f"other --config {tmp_path}/a.yaml").model == "other"


@pytest.mark.parametrize("text", ["- a", "a: [", "prot: 1", "1: 2", "config: b.yaml", "port: true"])
def test_a_bad_yaml_file_is_named(tmp_path, text):
    (tmp_path / "a.yml").write_text(text)
    assert "a.yml" in refusal(f"--config {tmp_path}/a.yml")


def test_variables_fill_in_for_flags(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    monkeypatch.setenv("VLLM_USE_V1", "1")
    assert parse("m") == Options(
        model="m",
        api_key=("key",),
        logging_level="debug",
        allow_long_max_model_len=True,
        unused=("VLLM_USE_V1",),
    )
    assert parse("m --api-key a b").api_key == ("a", "b")
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "many")
    assert refusal("m").startswith("VLLM_MAX_N_SEQUENCES many")


def test_an_empty_key_does_not_open_the_server():
    assert "--api-key" in refusal("m --api-key ''")


def test_keywords_equal_flags():
    overrides = {"rope_theta": 1e6}
    assert options_from_keywords(
        Path("a/b"),
        memory_budget="1GiB",
        max_model_len=np.int64(512),
        kv_cache_memory_bytes=2e9,
        served_model_name="x",
        hf_overrides=overrides,
        tensor_parallel_size=1,
        quantization=None,
    ) == parse(
        "a/b --memory-budget 1G --max-model-len 512 --kv-cache-memory-bytes 2g "
        f"--served-model-name x --hf-overrides '{json.dumps(overrides)}'"
    )
    with pytest.raises(ValueError, match="--cpu-offload-gb 2"):
        options_from_keywords("m", cpu_offload_gb=2)
    with pytest.raises(ValueError, match="--hf-overrides"):
        options_from_keywords("m", hf_overrides={"a": object()})


def test_no_flag_is_both_declared_and_foreign():
    assert not DECLARED.keys() & FOREIGN.keys()


def test_the_page_of_options_is_current():
    page = (Path(__file__).parents[2] / "docs/options.md").read_text("utf-8")
    assert page == refreshed(page), "run: python -m brim.config.reference docs/options.md"
