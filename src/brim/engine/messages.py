"""Everything that passes between the front end and the engine, as plain data."""

from typing import Literal

from msgspec import Struct

from brim.ops.buffers import Limits
from brim.ops.ranks import Ranks
from brim.weights.fields import Json

Pooling = Literal["CLS", "LAST", "MEAN", "ALL"]


class Speculation(Struct, frozen=True):
    method: Literal["ngram", "mtp"]
    tokens: int  # the most in one draft
    lookup_min: int = 1  # how many of a sequence's last tokens must be found earlier in it,
    lookup_max: int = 16  # and how many are compared


class Blueprint(Struct, frozen=True):
    """All that decides the size of the weights, the workspace and a cache block."""

    config: Json  # config.json, after overrides
    limits: Limits
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"  # a GPU's floats
    quantization: str | None = None
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = "auto"
    threads: int = 1
    ranks: Ranks = Ranks()
    task: Literal["generate", "embed", "classify", "transcribe"] = "generate"
    max_loras: int = 0
    max_lora_rank: int = 0
    speculation: Speculation | None = None


class Transfer(Struct, frozen=True):
    """How this engine passes prompts' caches to and from those of other servers."""

    host: str | None  # where it listens, if it gives leases
    port: int = 0
    lease_s: float = 30.0
    timeout_s: float = 10.0
    nixl: bool = False
    peers: tuple[str, ...] = ()  # the networks that it may pull from; by default, private ones


class Handle(Struct, frozen=True):
    """A lease on another server."""

    host: str
    port: int
    lease: str


class Start(Struct, frozen=True, tag=True):
    """The first command. The engine answers `Loading` some times, then `Ready` or `Failed`."""

    blueprint: Blueprint
    blocks: int
    folder: str | None  # where the safetensors files are; None for random weights
    seed: int = 0
    prefix_caching: bool = True
    enforce_eager: bool = False
    transfer: Transfer | None = None
    claim_cache: bool = False  # whether a CPU's cache gets its pages now, not as they are needed


class Grammar(Struct, frozen=True):
    """In llguidance's form, and known to compile. The other fields are the same for all."""

    text: str
    tokenizer: str  # the path of tokenizer.json
    eos_ids: tuple[int, ...]  # what may follow a complete output
    pool_bytes: int  # the plan's memory for all matchers


class ThinkingBudget(Struct, frozen=True):
    """Output token number `at` is `closing`, if the reasoning is open then."""

    at: int
    closing: int
    opening: list[int] | None  # that start among the output's first three; None if in the prompt
    call: int | None = None  # starts a tool call, and so ends reasoning that was never closed


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Already checked: values are in range, ids in the vocabulary, and the request fits."""

    max_tokens: int  # zero only scores the prompt
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None  # fits in 64 bits, signed or not
    stop_token_ids: frozenset[int] = frozenset()  # with the EOS ids, unless those are ignored
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] | None = None
    grammar: Grammar | None = None  # never with `allowed_token_ids`
    bad_words: list[list[int]] = []  # the last id is forbidden after the others, in the output
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    thinking: ThinkingBudget | None = None


class Media(Struct, frozen=True):
    """What the encoder takes whole: a picture, a tile of one, or a pair of a video's frames."""

    start: int  # its first placeholder in the prompt; the rest follow, a token's square at a time
    key: bytes  # a digest of all the fields below
    height: int  # in pixels, a whole number of tokens
    width: int
    frames: list[bytes]  # RGB, row by row
    mean: tuple[float, float, float]  # the encoder sees (byte - mean) / deviation
    deviation: tuple[float, float, float]


class Submit(Struct, frozen=True, tag=True):
    request: int  # never used twice
    prompt: bytes  # int32 ids; at least one
    sampling: Sampling
    n: int = 1
    priority: int = 0  # lower runs first; equals run in order of arrival
    salt: bytes = b""  # requests share cached blocks only if this is equal
    media: list[Media] = []  # in the prompt's order
    positions: bytes = b""  # int32 [prompt, axes], if not 0, 1, 2...; output follows the largest
    mel: bytes = b""  # float32 [frames, bins] of one window of speech, which `salt` must name
    pooling: Pooling | None = None  # with no `max_tokens`: which rows are wanted, or their mean
    second: int = 0  # where the second of a pair of texts starts, if there is one
    adapter: int = 0  # a slot, from 1. `salt` must name what is in it
    lease: str = ""  # keep the prompt's blocks for another server, under this name
    source: Handle | None = None  # pull the prompt's blocks from there


class Abort(Struct, frozen=True, tag=True):
    """Drop a request, or one of its choices. Outputs already on their way still arrive."""

    request: int
    index: int | None = None


class Pause(Struct, frozen=True, tag=True):
    """While paused, the engine keeps its requests and computes nothing."""

    paused: bool


class ResetPrefixCache(Struct, frozen=True, tag=True):
    """Later requests reuse nothing that earlier ones have computed, or will."""


class LoadAdapter(Struct, frozen=True, tag=True):
    """Into a slot that no request is using. Every rank does this itself, not the engine."""

    slot: int  # from 1
    folder: str


class Loading(Struct, frozen=True, tag=True):
    done: int
    total: int


class Ready(Struct, frozen=True, tag=True):
    pass


class AdapterLoaded(Struct, frozen=True, tag=True):
    slot: int
    error: str = ""  # why it was not, for the user


class Failed(Struct, frozen=True, tag=True):
    """The engine's last words."""

    message: str
    expected: bool = False  # a fault of the options, the checkpoint or the machine


class Logprobs(Struct, frozen=True, array_like=True):
    """Rows of 1 + k scores: the actual token's, then the k likeliest tokens', best first."""

    tokens: bytes  # int32 [rows, 1 + k]
    logprobs: bytes  # float32 [rows, 1 + k]
    ranks: bytes  # int32 [rows], of the actual token, from 1


class Output(Struct, array_like=True, gc=False):
    """What one step added to one choice. `finish` is set on its last output alone."""

    request: int
    index: int
    tokens: list[int]
    finish: Literal["stop", "length", "error"] | None = None  # "error": no token was possible
    logprobs: Logprobs | None = None
    prompt_logprobs: Logprobs | None = None  # choice 0 only: the next rows, from token 1 on
    cached_tokens: int = 0  # how much of the prompt came from the prefix cache
    queued_s: float = 0.0  # from arrival at the engine until first scheduled
    pooled: bytes = b""  # float32: the one row, or for "ALL" the next ones


class Stats(Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    step_tokens: int = 0  # this and the rest count from the last report
    preemptions: int = 0
    prefix_queries: int = 0  # tokens
    prefix_hits: int = 0
    media_queries: int = 0  # pictures whose tokens the prefix cache did not cover
    media_hits: int = 0  # those of them that were not encoded again
    draft_tokens: int = 0  # that were checked
    accepted: list[int] = []  # for each draft that was checked, how many of its tokens were right


class Pulled(Struct, frozen=True):
    source: Handle
    tokens: int = 0  # that this engine lacked. If none, the lease was not touched
    size_bytes: int = 0
    duration_s: float = 0.0
    error: str = ""  # why they were computed here after all


class Transfers(Struct):
    port: int  # where this engine's leases are
    leases: int = 0  # open now. The rest is since the last report
    granted: list[str] = []
    expired: int = 0
    pulls: list[Pulled] = []


class Report(Struct, frozen=True, tag=True):
    """Sent after every step, and after commands that leave nothing to run."""

    outputs: list[Output]
    stats: Stats
    transfers: Transfers | None = None


Command = Start | Submit | Abort | Pause | ResetPrefixCache | LoadAdapter
Event = Loading | Ready | Failed | Report | AdapterLoaded
