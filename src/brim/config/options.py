"""Every option that brim acts on, declared once.

Flags, `--config` files, `LLM()` keywords, environment variables and docs/options.md all derive
from these fields. A field's type says how its text is read; see `values.py`.
"""

from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from msgspec import Meta, Struct

from brim.config.declare import About, Json, Period, Port, Positive, Seconds, option
from brim.config.media import MediaOptions
from brim.config.parallel import ParallelOptions
from brim.config.speculation import SpeculationOptions
from brim.config.tasks import TaskOptions
from brim.config.transfer import TransferOptions


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model"""

    model: str = option("Qwen/Qwen3-0.6B", "A folder, or a name on the Hugging Face Hub.")
    revision: str | None = option(None, "The Hub branch, tag or commit.")
    tokenizer: str | None = option(None, "Where the tokenizer is, if not with the model.")
    tokenizer_revision: str | None = option(None, "The tokenizer's branch, tag or commit.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids go in and come out.")
    hf_token: str | None = option(None, "A Hub token. `HF_TOKEN` and a saved login work too.")
    download_dir: str | None = option(None, "Where downloads go, in place of the Hub's cache.")
    load_format: Literal["auto", "dummy"] = option(
        "auto",
        "`dummy` gives random weights. vLLM's names for safetensors readers mean `auto`.",
        means=dict.fromkeys(("hf", "safetensors", "fastsafetensors", "runai_streamer"), "auto"),
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto",
        "A GPU's float type; `auto` is the checkpoint's, or 16 bits for a float32 one. A CPU "
        "always holds 16-bit integer weights and float32 activations, and refuses `float32`.",
        means={"half": "float16", "float": "float32"},
    )
    quantization: str | None = option(
        None,
        "Round a 16-bit checkpoint while loading: `int8`, `fp8`, or on a CPU `int10`. A quantized "
        "checkpoint needs no flag, and vLLM's names for its format are accepted.",
        "-q",
    )
    hf_overrides: Json = option({}, "Entries that replace those of `config.json`.")
    rope_scaling: Json = option({}, "The old spelling of that entry in `--hf-overrides`.")
    rope_theta: float | None = option(None, "The old spelling of that entry in `--hf-overrides`.")
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = option(
        0, "Seeds dummy weights, and requests that bring no seed."
    )


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """Device and memory"""

    device: Literal["auto", "cpu", "cuda"] = option("auto", "`auto` takes a GPU if there is one.")
    device_memory: Positive | None = option(
        None, "Plan as if the device had this much in all, such as `23.68GiB`.", size=True
    )
    memory_budget: Positive | None = option(
        None, "All that each rank may use, such as `1200MiB`. It overrides a share.", size=True
    )
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = option(
        None,
        "The budget as a share of the card's total (0.92 if nothing else is given), or on a CPU "
        "of the machine's memory or the cgroup's limit.",
        "--device-memory-utilization",
    )
    kv_cache_memory_bytes: Positive | None = option(
        None,
        "The size of the KV cache, all taken at the start. It overrides a share; the budget "
        "follows.",
        size=True,
    )
    num_gpu_blocks_override: Positive | None = option(None, "The size of the KV cache in blocks.")
    cpu_kvcache_space: Annotated[float, Meta(ge=0, le=1e9)] = option(
        0.0, "On a CPU, the size of the KV cache in GiB, unless 0.", env="VLLM_CPU_KVCACHE_SPACE"
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8", "fp8_e5m2"] = option(
        "auto",
        "`auto` is 16 bits, and 8 about double the cache. On a GPU every `fp8` is e4m3, and on a "
        "CPU it is scaled integers; the log says when one stands in for another.",
        means={"fp8_e4m3": "fp8", "bfloat16": "auto", "float16": "auto"},
    )
    max_model_len: Positive | None = option(
        None,
        "The most tokens in a prompt and its output. Left out, `auto` or `-1`: the longest that "
        "the model allows and that fits.",
        size=True,
        means={"auto": None, "-1": None},
    )
    allow_long_max_model_len: bool = option(
        False, "Allow a context longer than the model's.", env="VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    )
    max_num_seqs: Positive | None = option(
        None, "The most sequences that run at once: 128 on a CPU, 256 on a GPU, 1024 from 70 GiB."
    )
    max_num_batched_tokens: Positive | None = option(
        None, "The most tokens in one step. The default suits the device.", size=True
    )
    max_logprobs: Annotated[int, Meta(ge=-1)] = option(
        20, "The most alternatives that a request may ask for; `-1` is the whole vocabulary."
    )
    block_size: Positive | None = option(
        None, "Tokens in a cache block, rounded up to what the device's kernels need."
    )
    enable_prefix_caching: bool = option(True, "Reuse the cached blocks of a repeated prefix.")
    enforce_eager: bool = option(False, "On a GPU, capture no CUDA graphs.")
    batch_invariant: bool = option(
        False,
        "Insist on the same bits alone and in a crowd. A CPU always gives them; a GPU refuses.",
        env="VLLM_BATCH_INVARIANT",
    )
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = option(
        None, "CPU threads. The default follows the affinity mask and the cgroup's quota."
    )


ToolParser = Literal[
    "hermes", "qwen3_json", "qwen3_coder", "qwen3_xml", "llama3_json", "llama4_json",
    "mistral", "deepseek_v3", "deepseek_v31", "granite", "granite4", "glm45", "glm47", "gemma4",
    "openai",
]  # fmt: skip
ReasoningParser = Literal[
    "none", "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3", "mistral",
    "gemma4", "openai_gptoss",
]  # fmt: skip


class GrammarSettings(Struct, frozen=True, forbid_unknown_fields=True):
    disable_any_whitespace: bool = False
    reasoning_parser: ReasoningParser | None = None


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """Requests and answers"""

    served_model_name: tuple[str, ...] = option(
        (), "The names that requests may use; the first labels answers. The default is MODEL."
    )
    skip_model_name_validation: bool = option(
        False, "Accept any `model` in a request.", env="VLLM_SKIP_MODEL_NAME_VALIDATION"
    )
    generation_config: str = option(
        "auto", "Sampling defaults: the checkpoint's (`auto`), none (`vllm`), or a folder's."
    )
    override_generation_config: Json = option({}, "Entries that replace those defaults.")
    chat_template: str | None = option(None, "A Jinja template, as a file or as text.")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "Whether the template gets a message's content as text or as a list of parts."
    )
    default_chat_template_kwargs: Json = option({}, "Variables for the template.")
    response_role: str = option("assistant", "The role of a chat answer.")
    enable_auto_tool_choice: bool = option(True, "Let the model choose whether to call a tool.")
    tool_call_parser: ToolParser | None = option(
        None, "How the model writes tool calls. The default follows the chat template."
    )
    reasoning_parser: ReasoningParser | None = option(
        None, "How it marks its reasoning, likewise; `none` leaves that in the answer."
    )
    structured_outputs_config: GrammarSettings = option(
        GrammarSettings(),
        "`disable_any_whitespace` and `reasoning_parser`. Any `backend` means llguidance.",
        spare=("backend", "disable_fallback"),
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "With `priority`, a request with a lower `priority` runs first."
    )
    max_num_queued_reqs: Positive | None = option(
        None, "Past this many unfinished requests, answer 503. The default follows the budget."
    )
    max_num_queued_tokens: Positive | None = option(
        None, "Past this many prompt tokens not yet prefilled, answer 503.", size=True
    )
    max_completion_prompts: Positive = option(
        1024, "The most prompts in one request.", env="VLLM_MAX_COMPLETION_PROMPTS"
    )
    max_n_sequences: Positive = option(16384, "The largest `n`.", env="VLLM_MAX_N_SEQUENCES")
    max_stop_strings: Positive = option(
        256, "The most stop strings in one request.", env="VLLM_MAX_STOP_STRINGS"
    )
    enable_prompt_tokens_details: bool = option(False, "Report `cached_tokens` in `usage`.")
    enable_force_include_usage: bool = option(False, "Report `usage` in every stream.")
    return_tokens_as_token_ids: bool = option(False, "Name tokens `token_id:N` in logprobs.")
    enable_request_id_headers: bool = option(False, "Send `X-Request-Id` with every answer.")
    enable_tokenizer_info_endpoint: bool = option(False, "Serve `GET /tokenizer_info`.")
    enable_responses_api_store: bool = option(
        False,
        "Keep recent answers of `/v1/responses`, for `previous_response_id` and `background`.",
        env="VLLM_ENABLE_RESPONSES_API_STORE",
    )
    enable_scale_out: bool = option(False, "Serve `/inference/v1/generate`.")
    tokens_only: bool = option(False, "Serve `/inference/v1/generate`, and load no tokenizer.")
    server_dev_mode: bool = option(
        False,
        "Serve `/pause`, `/resume`, `/is_paused` and `/reset_prefix_cache`.",
        env="VLLM_SERVER_DEV_MODE",
    )
    disable_fastapi_docs: bool = option(False, "Do not serve `GET /openapi.json`.")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The server"""

    host: str = option("127.0.0.1", "The address to listen on; `0.0.0.0` is every interface.")
    port: Port = option(8000, "The port; 0 takes a free one.")
    uds: str | None = option(None, "Listen on this Unix socket, not on a port.")
    root_path: str | None = option(None, "The path prefix behind a proxy.")
    api_key: tuple[str, ...] = option(
        (), "Keys for every route but the health probes and `/metrics`.", env="VLLM_API_KEY"
    )
    ssl_keyfile: str | None = option(None, "The private key for TLS.")
    ssl_certfile: str | None = option(None, "The certificate for TLS.")
    ssl_ca_certs: str | None = option(None, "The authorities that client certificates come from.")
    ssl_cert_reqs: Annotated[int, Meta(ge=0, le=2)] = option(
        0, "Client certificates: 0 not asked for, 1 optional, 2 required."
    )
    allowed_origins: tuple[str, ...] = option((), "CORS origins, as a JSON array.", json=True)
    allowed_methods: tuple[str, ...] = option(("*",), "CORS methods, likewise.", json=True)
    allowed_headers: tuple[str, ...] = option(("*",), "CORS headers, likewise.", json=True)
    allow_credentials: bool = option(False, "Allow credentials in CORS requests.")
    http_timeout_keep_alive: Seconds = option(
        30.0, "Seconds for which an idle connection is kept.", env="VLLM_HTTP_TIMEOUT_KEEP_ALIVE"
    )
    shutdown_timeout: Seconds = option(
        30.0, "Seconds that requests get to finish after SIGTERM or SIGINT; 0 aborts them."
    )
    rank_timeout: Period = option(10.0, "Seconds for which a rank's process may be silent.")
    step_timeout: Period = option(
        300.0, "Seconds that one step may take.", env="VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
    )
    logging_level: Literal["debug", "info", "warning", "error", "critical"] = option(
        "info", "How much is logged.", "--log-level", env="VLLM_LOGGING_LEVEL"
    )
    disable_log_stats: bool = option(False, "Log no throughput lines, and drop engine metrics.")
    log_stats_interval: Period = option(
        10.0, "Seconds between throughput lines while busy.", env="VLLM_LOG_STATS_INTERVAL"
    )
    enable_log_requests: bool = option(False, "Log a line for each request, without its text.")


@dataclass(frozen=True, kw_only=True)
class Options(
    TransferOptions,
    ParallelOptions,
    SpeculationOptions,
    TaskOptions,
    MediaOptions,
    ServerOptions,
    RequestOptions,
    MemoryOptions,
    ModelOptions,
):
    """What the user asked for. What follows from it, like the context's length, is the plan's."""

    unused: tuple[str, ...] = ()  # the given flags and variables that mean nothing to brim
    stated: frozenset[str] = field(default=frozenset(), compare=False)  # the others, by name


SECTIONS = (
    ModelOptions,
    MemoryOptions,
    RequestOptions,
    ServerOptions,
    MediaOptions,
    TaskOptions,
    SpeculationOptions,
    ParallelOptions,
    TransferOptions,
)
DECLARED = {each.name: each for section in SECTIONS for each in fields(section)}


def about(name: str) -> About:
    found: About = DECLARED[name].metadata["about"]
    return found
