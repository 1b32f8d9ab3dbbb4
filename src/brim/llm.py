"""`LLM`: vLLM's offline interface, on the server's request path."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from brim.config.declare import Json
from brim.config.resolve import options_from_keywords
from brim.engine.messages import ResetPrefixCache
from brim.errors import RequestError
from brim.frontend.adapters import Adapter
from brim.frontend.background import Background, Errand
from brim.frontend.door import Door
from brim.frontend.generation import Generation
from brim.frontend.params import refuse_unsupported
from brim.frontend.pooling import Job, Pooler, PoolingParams, Task, Vector
from brim.inputs.attachments import Rendered, from_data
from brim.inputs.chat import Conversation
from brim.results import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    completion,
)
from brim.sampling_params import SamplingParams
from brim.startup import launch

T = TypeVar("T")
PromptInput = str | list[int] | Json

_PROMPT_FIELDS = "cache_salt", "mm_processor_kwargs"  # of `SamplingParams`, which a prompt may set
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", *_PROMPT_FIELDS}
_PAIRS = 64  # in one request, which embeds a shared query once


@dataclass(frozen=True)
class LoRARequest:
    """The adapter at `lora_path`. After changing its files, give it another id."""

    lora_name: str
    lora_int_id: int
    lora_path: str


Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Keywords are `brim serve`'s flags, with underscores. Calls may come from any thread."""

    def __init__(self, model: str, **keywords: Any) -> None:
        started = launch(
            options_from_keywords(str(model), **{"trust_request_mm_kwargs": True} | keywords)
        )
        try:
            self._door = door = Door(started)
            self._pooler = Pooler(started, door) if door.task in ("embed", "classify") else None
            started.wait_ready()
        except BaseException:
            started.engine.close()
            raise
        self._options, self._ids = started.options, count()
        self._engine = Background(door, started)

    def close(self) -> None:
        """End the engine and free its memory. Dropping the object does the same."""
        self._engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_default_sampling_params(self) -> SamplingParams:
        defaults = self._door.defaults
        max_tokens = min(defaults.max_tokens or 16, self._door.context)
        return SamplingParams(**defaults.sampling, max_tokens=max_tokens)

    def get_tokenizer(self) -> Any:
        """transformers' own, which brim does not need: install that library to use this."""
        from transformers import AutoTokenizer

        options = self._options
        revision = None if options.tokenizer else options.revision
        return AutoTokenizer.from_pretrained(
            options.tokenizer or options.model,
            revision=options.tokenizer_revision or revision,
            token=options.hf_token,
            cache_dir=options.download_dir,
        )

    def reset_prefix_cache(self) -> bool:
        self._engine.send(ResetPrefixCache())
        return True

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many: text, `{"prompt"}`, `{"prompt_token_ids"}` or bare ids."""
        several = _several(prompts)
        return self._complete(several, sampling_params, priority, lora_request, use_tqdm, True)

    def chat(
        self,
        messages: list[Json] | list[list[Json]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Json] | None = None,
        chat_template_kwargs: Json | None = None,
        mm_processor_kwargs: Json | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        several: Any = messages if messages and isinstance(messages[0], list) else [messages]
        render = self._door.template(chat_template).render if chat_template else self._door.render
        how = add_generation_prompt, continue_final_message, tools, None, chat_template_kwargs or {}
        prompts = [
            {"prompt": render(Conversation(each, *how)), "mm_processor_kwargs": mm_processor_kwargs}
            for each in several
        ]
        return self._complete(prompts, sampling_params, priority, lora_request, use_tqdm, False)

    def embed(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        jobs = self._text_jobs(prompts, "embed", pooling_params, truncate_prompt_tokens)
        return self._pool(jobs, lambda vector: EmbeddingOutput(vector.tolist()), use_tqdm)

    def classify(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        jobs = self._text_jobs(prompts, "classify", pooling_params, truncate_prompt_tokens)
        return self._pool(jobs, lambda vector: ClassificationOutput(vector.tolist()), use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """One query against every document, or each against its own."""
        pooler, params = self._pooling(pooling_params, truncate_prompt_tokens)
        documents = _checked(_several(documents), list[str], "`documents`")
        queries = _checked(_several(queries), list[str], "`queries`")
        each = _each("queries", queries[0] if len(queries) == 1 else queries, len(documents))
        jobs = [
            pooler.score(
                each[at : at + (1 if len(queries) == 1 else _PAIRS)],
                documents[at : at + _PAIRS],
                params,
            )
            for at in range(0, len(documents), _PAIRS)
        ]
        return self._pool(jobs, lambda vector: ScoringOutput(vector.item()), use_tqdm)

    def _pooling(
        self, params: PoolingParams | None, truncate: int | None
    ) -> tuple[Pooler, PoolingParams]:
        if self._pooler is None:
            raise RequestError('This model does not pool. To embed with it, pass convert="embed".')
        fields = asdict(params or PoolingParams())
        fields |= {} if truncate is None else {"truncate_prompt_tokens": truncate}
        return self._pooler, _checked(fields, PoolingParams, "PoolingParams")

    def _text_jobs(
        self, prompts: Any, task: Task, params: PoolingParams | None, truncate: int | None
    ) -> list[Job]:
        pooler, params = self._pooling(params, truncate)
        jobs = []
        for given, fields in map(_read_prompt, _several(prompts)):
            if isinstance(given, Rendered) or "mm_processor_kwargs" in fields:
                raise RequestError("Only text can be pooled.", "multi_modal_data")
            own = self._pooling(replace(params, **fields), None)[1] if fields else params
            jobs.append(pooler.pool([given], own, task))
        return jobs

    def _pool(
        self, jobs: list[Job], wrap: Callable[[Vector], T], use_tqdm: bool
    ) -> list[PoolingRequestOutput[T]]:
        def results(job: Job, generation: Generation) -> list[PoolingRequestOutput[T]]:
            return [
                PoolingRequestOutput(
                    str(next(self._ids)),
                    wrap(job.result(generation, at)),
                    group.prompt.ids.tolist(),
                    group.cached_tokens,
                )
                for at, group in enumerate(generation.groups[-job.count :])
            ]

        done = self._engine.run([Errand(it.request, partial(results, it)) for it in jobs], use_tqdm)
        return [result for some in done for result in some]

    def _complete(
        self,
        prompts: Sequence[PromptInput],
        params: SamplingParams | Sequence[SamplingParams] | None,
        priorities: int | Sequence[int] | None,
        adapters: Adapters,
        use_tqdm: bool,
        special_tokens: bool,
    ) -> list[RequestOutput]:
        rows = zip(
            prompts,
            _each("sampling_params", params or self.get_default_sampling_params(), len(prompts)),
            _each("priority", priorities, len(prompts)),
            _each("lora_request", adapters, len(prompts)),
            strict=True,
        )
        # All are checked before any runs.
        return self._engine.run([self._job(*row, special_tokens) for row in rows], use_tqdm)

    def _job(
        self,
        prompt: PromptInput,
        params: SamplingParams,
        priority: int | None,
        lora: LoRARequest | None,
        special: bool,
    ) -> Errand[RequestOutput]:
        if not isinstance(params, SamplingParams):
            raise RequestError(
                "`sampling_params` must be a SamplingParams, or one for each prompt."
            )
        given, own_fields = _read_prompt(prompt)
        fields = asdict(params) | own_fields
        if priority is not None:
            fields["priority"] = priority
        if params.max_tokens is None or isinstance(params.max_tokens, Integral):
            most = self._door.context  # scripts write a huge number to mean no limit
            fields["max_tokens"] = (
                most if params.max_tokens is None else min(params.max_tokens, most)
            )
        refuse_unsupported(fields.items())
        params = _checked(fields, SamplingParams, "SamplingParams")
        if params.stop and not params.detokenize:
            raise RequestError("`stop` needs `detokenize` to be true.", "stop")
        logprobs = self._door.check_logprobs("logprobs", params.logprobs)
        adapter = Adapter(lora.lora_name, str(lora.lora_path), lora.lora_int_id) if lora else None
        request = self._door.prepare(
            [given], params, add_special_tokens=special, logprobs=logprobs, adapter=adapter
        )
        text = given if isinstance(given, str) else None
        if isinstance(given, Rendered):
            text = self._door.tokenizer.decode(given.ids) if given.ids else given.text
        return Errand(request, partial(completion, str(next(self._ids)), text, params.detokenize))


def _several(prompts: Any) -> Any:
    one = isinstance(prompts, str | dict) or (len(prompts) and isinstance(prompts[0], Integral))
    return [prompts] if one else list(prompts)


def _each(name: str, given: Any, count: int) -> Any:
    """One for each of `count` prompts, from one for all or as many."""
    if isinstance(given, str | dict) or not isinstance(given, Sized):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"`{name}` has {len(given)} entries for {count} prompts.")
    return given


def _read_prompt(prompt: PromptInput) -> tuple[str | list[int] | Rendered, Json]:
    """What it holds, and the options that it sets for itself."""
    if not isinstance(prompt, dict):
        return _checked(prompt, str | list[int], "A prompt"), {}
    stated = {key: value for key, value in prompt.items() if value is not None}
    if others := stated.keys() - _PROMPT_KEYS:
        raise RequestError(f"A prompt may have {sorted(_PROMPT_KEYS)}, not {others}.")
    given: Any = stated.get("prompt_token_ids", stated.get("prompt"))
    if not isinstance(given, Rendered):
        given = _checked(given, str | list[int], "A prompt")
    if attachments := from_data(stated.get("multi_modal_data", {})):
        if not isinstance(given, str):
            raise RequestError("`multi_modal_data` needs a `prompt` of text.", "prompt")
        given = Rendered(given, attachments)
    return given, {key: stated[key] for key in _PROMPT_FIELDS if key in stated}


def _checked(value: Any, kind: Any, name: str) -> Any:
    """`value` as the type `kind`, with NumPy's and PyTorch's numbers and arrays made plain."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=lambda it: it.tolist()), kind)
    except (msgspec.ValidationError, AttributeError) as error:
        raise RequestError(f"{name}: {error}") from None
