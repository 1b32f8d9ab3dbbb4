"""What a caller may ask for, and the checked request that it becomes."""

from array import array
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from brim.engine.messages import Sampling
from brim.errors import RequestError
from brim.frontend.structured import Constrained


class Common(Protocol):
    """What a request may have, whether it generates or not."""

    priority: int | None
    cache_salt: str | None


class Params(Constrained, kw_only=True):
    """The fields that every protocol and `LLM` share. None stands for the default."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # either way, text is as the tokenizer decodes it
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None


# Fields of vLLM's that would change the answer, and the feature that each needs.
UNSUPPORTED = {
    name: feature
    for feature, fields in {
        "beam search": "use_beam_search",
        "choosing the best of several samples": "best_of",
        "scores for chosen token ids": "logprob_token_ids",
        "this field outside chat and /v1/responses": "thinking_token_budget",
        "repetition detection": "repetition_detection",
        "logits processors": "logits_processors vllm_xargs extra_args",
        "prompt embeddings": "prompt_embeds",
        "filling in the middle": "suffix",
        "the older form of `tools`": "functions",
        "spoken answers": "audio",
        "choosing an adapter but by `model`": "lora_request",
        "templates sent by clients": "chat_template",
    }.items()
    for name in fields.split()
}


def refuse_unsupported(fields: Iterable[tuple[str, Any]]) -> None:
    for name, value in fields:
        if value is not None and name in UNSUPPORTED and _asks_for_something(name, value):
            raise RequestError(f"`{name}`: brim does not support {UNSUPPORTED[name]}.", name)


def _asks_for_something(name: str, value: Any) -> bool:
    """Clients often send these fields with values that mean "off"."""
    if (name, value) == ("best_of", 1):
        return False
    return bool(value) or (name, value) == ("thinking_token_budget", 0)


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: "array[int]"
    text: str | None  # kept only if it will be echoed
    sampling: Sampling  # `max_tokens` depends on the prompt's length
    second: int = 0  # where the second of a pair of texts starts


@dataclass(frozen=True, slots=True)
class Request:
    """Checked, tokenized and priced: nothing in it can fail in the engine."""

    prompts: list[Prompt]
    cost_bytes: int
    n: int = 1
    stop: Sequence[str] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    silent_stop_id: int | None = None  # the main EOS, which is not reported as a `stop_reason`
    priority: int = 0
    salt: bytes = b""
    steps: tuple["Step", ...] = ()  # what it must still wait for, once `cost_bytes` are free
    extras: dict[str, Any] = field(default_factory=dict)  # more of `Submit`'s fields
    # Adds prompts as they become known. It gets the client, the generation and a step's stack.
    feed: Callable[[Any, Any, ExitStack], Awaitable[None]] | None = None
    replica: int | None = None  # which of the engines behind this front end must take it

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)


# Completes a request. What it takes for the request's lifetime, it leaves on the stack.
Step = Callable[[Request, ExitStack], Awaitable[Request]]
