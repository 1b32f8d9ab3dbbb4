"""Whatever is typed, the outcome is options or a refusal, and then a plan or a refusal."""

import json
import shlex

from hypothesis import given, settings
from hypothesis import strategies as st

from brim.config.declare import flag
from brim.config.foreign import FOREIGN
from brim.config.options import DECLARED
from brim.config.resolve import options_from_keywords
from brim.config.values import choices, is_json
from brim.errors import SetupError, UsageError
from brim.memory.device import Device
from brim.memory.planner import make_plan
from brim.weights.files import ModelFiles
from tests.config.lines import parse
from tests.memory.plans import CONFIGS, PUBLISHED

QUICK = settings(max_examples=120, derandomize=True, deadline=None)
KEYS = st.sampled_from(
    "image video count size longest_edge max_pixels fps kv_connector kv_role kv_port backend "  # noqa: SIM905
    "kv_connector_extra_config send_type text_config vision_config rope_theta factor "
    "method num_speculative_tokens prompt_lookup_max peers max_soft_tokens".split()
)
SCALARS = st.sampled_from(
    [
        *(None, True, False, -1, 0, 1, 2, 3, 64, 2**60, 2**64, 0.5, 1e300),
        *("", "4k", "kv_both", "a=1", "int8", "fp8", "ngram", "mtp", "\0", "\udcff"),
    ]
)
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=2) | st.dictionaries(KEYS, x, max_size=3), max_leaves=5
)
WORDS = st.one_of(
    st.sampled_from([flag(name) for name in DECLARED | FOREIGN]),
    st.builds("{}.{}".format, st.sampled_from([flag(x) for x in DECLARED if is_json(x)]), KEYS),
    st.sampled_from(["1e99", "None", "--", "--hf-overrides.a.+", "=" + "[" * 5000]),
    VALUES.map(json.dumps),
    st.text(st.characters(exclude_characters="h"), max_size=6),
)


@QUICK
@given(st.lists(WORDS, max_size=6))
def test_any_command_line_gives_options_or_a_refusal(words):
    try:
        outcome = parse(shlex.join(words))
    except UsageError as error:
        outcome = str(error)
    assert outcome


PLANNED = """
    max_model_len max_num_seqs max_num_batched_tokens block_size max_logprobs memory_budget threads
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override kv_cache_dtype dtype task
    tensor_parallel_size pipeline_parallel_size data_parallel_size enable_expert_parallel
    enable_lora max_lora_rank language_model_only mm_processor_kwargs limit_mm_per_prompt
    hf_overrides rope_scaling rope_theta allow_long_max_model_len distributed_executor_backend
    quantization max_loras skip_tokenizer_init runner convert max_audio_clip_filesize_mb"""
SPECULATION = st.fixed_dictionaries(
    {"method": st.sampled_from(["ngram", "mtp"])}, optional={"num_speculative_tokens": SCALARS}
)


def shallow(config):
    """Quicker to plan: six layers, which include each kind, and few experts."""
    few = {"num_hidden_layers": 6, "num_kv_shared_layers": 0}
    few |= dict.fromkeys(("num_experts", "n_routed_experts"), 8)
    changed = {key: value for key, value in few.items() if config.get(key)}
    if "layer_types" in config:
        changed["layer_types"] = config["layer_types"][:6]
    if "text_config" in config:
        changed["text_config"] = shallow(config["text_config"])
    return config | changed


def keyword(name):
    values = (
        st.sampled_from(choices(name)) if choices(name) else VALUES if is_json(name) else SCALARS
    )
    return st.tuples(st.just(name), values)


@QUICK
@given(
    st.sampled_from(sorted([*CONFIGS.iterdir(), *PUBLISHED.iterdir()])),
    st.sampled_from(["cpu", "cuda"]),
    st.lists(st.sampled_from(PLANNED.split()).flatmap(keyword), max_size=4),
    st.none() | SPECULATION,
)
def test_any_keywords_give_a_plan_within_its_budget_or_a_refusal(
    model, kind, keywords, speculation
):
    read = ModelFiles(model).json
    config = shallow(read("config.json"))
    try:
        options = options_from_keywords(model, **dict(keywords), speculative_config=speculation)
        plan = make_plan(options, config, Device(kind, "the device", 24 << 30), read)
    except SetupError as error:
        assert str(error)
    else:
        assert sum(plan.lines.values()) <= plan.budget_bytes
        assert plan.table()
