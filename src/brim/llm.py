"""`LLM`: vLLM's offline interface, on the server's request path."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import Any, TypeVar

import msgspec
import uvloop
from tqdm import tqdm

from brim.config import options_from_keywords
from brim.engine.messages import ResetPrefixCache
from brim.errors import EngineError, RequestError
from brim.frontend.client import EngineClient
from brim.frontend.door import Door, refuse_unsupported
from brim.frontend.generation import Choice, Generation, Reader
from brim.frontend.params import Params, Request
from brim.frontend.structured import StructuredOutputsParams as StructuredOutputsParams
from brim.inputs.attachments import Attachment, Rendered, from_data
from brim.inputs.chat import Conversation
from brim.inputs.tokenizer import Tokenizer
from brim.outputs.scores import ScoreTable
from brim.startup import Launch, launch

T = TypeVar("T")
Json = dict[str, Any]
PromptInput = str | list[int] | Json


class SamplingParams(Params, kw_only=True):
    """The HTTP API's sampling fields. Passing one sets the checkpoint's defaults aside."""

    n: int = 1
    max_tokens: int | None = 16  # None is the rest of the context
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logprobs: int | None = None
    detokenize: bool = True
    logits_processors: Any = None  # here to be refused by name


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class _Job:
    request_id: str
    text: str | None
    request: Request
    detokenize: bool


class LLM:
    """Keywords are `brim serve`'s flags, with underscores. Calls may come from any thread."""

    def __init__(self, model: str, **keywords: Any) -> None:
        started = launch(
            options_from_keywords(str(model), **{"trust_request_mm_kwargs": True} | keywords)
        )
        try:
            self._door = door = Door(started)
            started.wait_ready()
        except BaseException:
            started.engine.close()
            raise
        self._ids = count()
        self._engine = EngineClient(door, started.engine)
        # A loop of its own, because the caller's thread may already run one, as a notebook's does.
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=_serve, args=(self._loop, started), daemon=True)
        thread.start()
        self._finalizer = weakref.finalize(self, _stop, self._loop, self._engine, thread)
        self._run(self._engine.connect())

    def close(self) -> None:
        """End the engine and free its memory. Dropping the object does the same."""
        self._finalizer()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_default_sampling_params(self) -> SamplingParams:
        defaults = self._door.defaults
        max_tokens = min(defaults.max_tokens or 16, self._door.limits.max_model_len)
        return SamplingParams(**defaults.sampling, max_tokens=max_tokens)

    def reset_prefix_cache(self) -> bool:
        self._loop.call_soon_threadsafe(self._engine.send, ResetPrefixCache())
        return True

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many: text, `{"prompt"}`, `{"prompt_token_ids"}` or bare ids."""
        refuse_unsupported([("lora_request", lora_request)])
        several: Any = prompts
        if isinstance(prompts, str | dict) or (len(prompts) and isinstance(prompts[0], int)):
            several = [prompts]
        return self._complete(several, sampling_params, priority, use_tqdm, special_tokens=True)

    def chat(
        self,
        messages: list[Json] | list[list[Json]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Json] | None = None,
        chat_template_kwargs: Json | None = None,
        mm_processor_kwargs: Json | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        refuse_unsupported([("lora_request", lora_request)])
        several: Any = messages if messages and isinstance(messages[0], list) else [messages]
        render = self._door.template(chat_template).render if chat_template else self._door.render
        how = add_generation_prompt, continue_final_message, tools, None, chat_template_kwargs or {}
        prompts = [
            {"prompt": render(Conversation(each, *how)), "mm_processor_kwargs": mm_processor_kwargs}
            for each in several
        ]
        return self._complete(prompts, sampling_params, None, use_tqdm, special_tokens=False)

    def _complete(
        self,
        prompts: Sequence[PromptInput],
        params: SamplingParams | Sequence[SamplingParams] | None,
        priorities: Sequence[int] | None,
        use_tqdm: bool,
        special_tokens: bool,
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        for name, given in (("sampling_params", each), ("priority", priorities)):
            if given is not None and len(given) != len(prompts):
                raise RequestError(f"`{name}` has {len(given)} entries for {len(prompts)} prompts.")
        jobs = [  # All are checked before any runs.
            self._job(prompt, each[at], priorities[at] if priorities else None, special_tokens)
            for at, prompt in enumerate(prompts)
        ]
        with tqdm(total=len(jobs), desc="Generating", unit="prompt", disable=not use_tqdm) as bar:
            return self._run(_run_jobs(self._engine, jobs, bar.update))

    def _job(
        self, prompt: PromptInput, params: SamplingParams, priority: int | None, special: bool
    ) -> _Job:
        fields = msgspec.structs.asdict(params)
        given: Any = prompt
        attachments: tuple[Attachment, ...] = ()
        if isinstance(prompt, dict):
            refuse_unsupported(prompt.items())
            given = prompt.get("prompt_token_ids", prompt.get("prompt"))
            attachments = from_data(prompt.get("multi_modal_data") or {})
            fields |= {
                key: prompt[key]
                for key in ("cache_salt", "mm_processor_kwargs")
                if prompt.get(key) is not None
            }
        if isinstance(given, Rendered):
            given, attachments = given.text, given.attachments
        if priority is not None:
            fields["priority"] = priority
        if params.max_tokens is None:
            fields["max_tokens"] = self._door.limits.max_model_len
        refuse_unsupported(fields.items())
        params = _checked(fields, SamplingParams, "SamplingParams")
        given = _checked(given, str | list[int], "A prompt")
        if params.stop and not params.detokenize:
            raise RequestError("`stop` needs `detokenize` to be true.", "stop")
        logprobs = self._door.check_logprobs("logprobs", params.logprobs)
        if attachments and not isinstance(given, str):
            raise RequestError("`multi_modal_data` needs a `prompt` of text.", "prompt")
        whole = Rendered(given, attachments) if attachments else given
        request = self._door.prepare([whole], params, add_special_tokens=special, logprobs=logprobs)
        text = given if isinstance(given, str) else None
        return _Job(str(next(self._ids)), text, request, params.detokenize)

    def _run(self, work: Coroutine[None, None, T]) -> T:
        if not self._finalizer.alive:
            work.close()
            raise EngineError("This LLM has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C, so that the engine drops the work


def _checked(value: Any, kind: Any, name: str) -> Any:
    """`value` as the type `kind`, with NumPy's and PyTorch's numbers and arrays made plain."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=lambda it: it.tolist()), kind)
    except (msgspec.ValidationError, AttributeError) as error:
        raise RequestError(f"{name}: {error}") from None


def _serve(loop: asyncio.AbstractEventLoop, started: Launch) -> None:
    try:
        with asyncio.Runner(loop_factory=lambda: loop):  # which cancels what is left at the end
            loop.run_forever()
    finally:
        started.engine.close()


def _stop(loop: asyncio.AbstractEventLoop, engine: EngineClient, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(engine.stop, "This LLM has been closed.")
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join()


async def _run_jobs(
    engine: EngineClient, jobs: list[_Job], advance: Callable[[], object]
) -> list[RequestOutput]:
    """Submit each job as memory allows, and gather the results in order."""
    results: dict[int, RequestOutput] = {}

    async def collect(at: int, generation: Generation) -> None:
        await generation.finished()
        results[at] = _result(jobs[at], generation)
        advance()

    try:
        async with asyncio.TaskGroup() as tasks:
            for at, job in enumerate(jobs):
                generation = await engine.start(job.request, monotonic())
                # A task that is cancelled before it begins runs no `finally` of its own.
                task = tasks.create_task(collect(at, generation))
                task.add_done_callback(lambda _, it=generation: engine.release(it))  # type: ignore[misc]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[at] for at in range(len(jobs))]


def _result(job: _Job, generation: Generation) -> RequestOutput:
    [group] = generation.groups
    sampling, prompt_scores = group.prompt.sampling, None
    tokenizer = group.tokenizer if job.detokenize else None
    if group.scores is not None:
        rows = _rows(group.scores, len(group.scores), sampling.prompt_logprobs or 0, tokenizer)
        prompt_scores = [None, *rows]

    def output(choice: Choice) -> CompletionOutput:
        ids, scores, total = choice.tokens.tolist(), None, None
        if choice.scores is not None:
            scores = _rows(choice.scores, len(ids), sampling.logprobs or 0, tokenizer)
            total = sum(row[token].logprob for token, row in zip(ids, scores, strict=True))
        text = "".join(Reader(choice).rest()) if job.detokenize else ""
        ending = choice.finish_reason, choice.stop_reason
        return CompletionOutput(choice.index, text, ids, total, scores, *ending)

    outputs = list(map(output, generation.choices))
    ids = group.prompt.ids.tolist()
    return RequestOutput(job.request_id, job.text, ids, prompt_scores, outputs, group.cached_tokens)


def _rows(
    table: ScoreTable, length: int, top: int, tokenizer: Tokenizer | None
) -> list[dict[int, Logprob]]:
    return [
        {
            token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
            for token, logprob, rank in table.row(at, top)
        }
        for at in range(length)
    ]
