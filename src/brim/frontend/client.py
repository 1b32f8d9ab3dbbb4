"""The front end's half of the conversation with the engine."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from time import monotonic

from brim.cluster.fleet import Fleet
from brim.engine.messages import (
    Abort,
    AdapterLoaded,
    Command,
    Event,
    Failed,
    LoadAdapter,
    Logprobs,
    Output,
    Report,
    Submit,
    Transfers,
)
from brim.errors import EngineError, RequestError
from brim.frontend.door import Door
from brim.frontend.generation import Choice, Generation, Group
from brim.frontend.metrics import Metrics
from brim.frontend.params import Prompt, Request
from brim.frontend.pool import Pool

log = logging.getLogger("brim")


@dataclass(slots=True)
class _Submitted:
    generation: Generation
    group: Group
    choices: list[Choice]
    unfinished: int
    submitted_s: float
    ended: Callable[[], None]


class EngineClient:
    """Submits requests once their memory is free, and hands each output to its generation."""

    def __init__(self, door: Door, fleet: Fleet) -> None:
        self.work = Pool(door.shares.work)
        self.metrics = Metrics(door.context, fleet, door.adapters, door.draft_tokens)
        self._fleet = fleet
        self.unprefilled_tokens = 0
        self.error: EngineError | None = None  # once set, nothing more is taken
        self.lost = asyncio.Event()
        self.on_transfers: Callable[[Transfers], None] = lambda news: None
        self._tokenizer = door.tokenizer
        self._submitted: dict[int, _Submitted] = {}
        self._ids = count()
        self._adapters = door.adapters
        self._loading: asyncio.Future[str] | None = None  # an adapter's, one at a time

    async def connect(self) -> None:
        await self._fleet.connect(self._event)
        await self._adapters.start(self._load_adapter)

    async def _load_adapter(self, slot: int, folder: str) -> str:
        self._check_alive()
        self._loading = asyncio.get_running_loop().create_future()
        self.send(LoadAdapter(slot, folder))
        why = await self._loading
        self._check_alive()
        return why

    def _loaded(self, why: str) -> None:
        if self._loading and not self._loading.done():
            self._loading.set_result(why)

    def _check_alive(self) -> None:
        if self.error is not None:
            raise EngineError(*self.error.args)

    def stop(self, why: str) -> None:
        """Fail every request, present and future."""
        self.error = self.error or EngineError(why)
        for submitted in self._submitted.values():
            submitted.generation.fail(EngineError(*self.error.args))
            submitted.ended()
        self._loaded(why)
        self._fleet.disconnect()

    def send(self, command: Command) -> None:
        if self.error is None:
            self._fleet.send(command)

    async def start(
        self, request: Request, arrival_s: float, charged: Callable[[], None] = lambda: None
    ) -> Generation:
        """Wait for the request's memory, and submit it. The caller must close the result's `held`.

        `charged` is called once its tokens have their memory, and before its `steps` are taken.
        """
        with ExitStack() as held:
            held.enter_context(await self.work.charge(request.cost_bytes))
            charged()
            for step in request.steps:
                request = await step(request, held)
            kept = request
            if request.steps or request.feed:  # which hold pixels and files
                kept = replace(request, steps=(), extras={}, feed=None)
            generation = Generation(kept, self._tokenizer, arrival_s)
            held.callback(self._abort_each, generation.engine_ids)
            for prompt in request.prompts:
                self.submit(generation, prompt, request)
            if request.feed:
                await request.feed(self, generation, held)
            generation.held = held.pop_all()
        return generation

    def submit(
        self,
        generation: Generation,
        prompt: Prompt,
        request: Request,
        ended: Callable[[], None] = lambda: None,
    ) -> None:
        """Add a prompt to a generation. `ended` is called when the engine has done with it."""
        if self.error is not None:
            ended()
        self._check_alive()
        key, choices = next(self._ids), generation.add(prompt)
        generation.engine_ids.append(key)
        own = key, prompt.ids.tobytes(), prompt.sampling, request.n, request.priority, request.salt
        self._fleet.send(Submit(*own, second=prompt.second, **request.extras), request.replica)
        group = choices[0].group
        self._submitted[key] = _Submitted(generation, group, choices, request.n, monotonic(), ended)
        self.unprefilled_tokens += len(prompt.ids)

    def _abort_each(self, keys: list[int]) -> None:
        for key in keys:
            self._abort(key)

    def abort_all(self) -> None:
        """End every choice that the engine has with the reason "abort", and what it has so far."""
        for key, submitted in list(self._submitted.items()):
            self._abort(key)
            submitted.group.scores = None
            for choice in submitted.choices:
                if choice.finish_reason is None:
                    choice.finish_reason = "abort"
                    submitted.generation.unfinished -= 1
                    submitted.generation.notify(choice)

    def _abort(self, key: int) -> None:
        if submitted := self._submitted.pop(key, None):
            self.metrics.finishes["abort"] += submitted.unfinished
            if not submitted.group.started:
                self.unprefilled_tokens -= len(submitted.group.prompt.ids)
            self.send(Abort(key))
            submitted.ended()

    def _event(self, event: Event, replica: int) -> None:
        if isinstance(event, Report):
            self._report(event, replica)
        elif isinstance(event, AdapterLoaded):
            self._loaded(event.error)
        elif isinstance(event, Failed):
            self.stop(event.message)
            self.lost.set()

    def _report(self, report: Report, replica: int) -> None:
        if report.transfers:
            self.on_transfers(report.transfers)
        now, new_tokens = monotonic(), 0
        previous: dict[float, int] = {}  # most choices had their last token at the same moment
        for output in report.outputs:
            submitted = self._submitted.get(output.request)
            if submitted is None or (choice := submitted.choices[output.index]).finish_reason:
                continue
            try:
                if output.prompt_logprobs:
                    self._scored(submitted, output.prompt_logprobs)
                if output.pooled:
                    choice.pooled += output.pooled
                if not (output.tokens or output.finish):
                    continue
                if then := choice.last_token_s:
                    previous[then] = previous.get(then, 0) + 1
                else:
                    self._started(submitted, choice, output, now, replica)
                new_tokens += len(output.tokens)
                choice.last_token_s = now
                choice.add(output)
                if choice.finish_reason:
                    self._finished(submitted, choice, output)
                submitted.generation.notify(choice)
            except Exception:
                log.exception("A request's output could not be read")
                submitted.generation.fail(EngineError("The output could not be read."))
        for then, times in previous.items():
            self.metrics.observe("inter_token_latency_seconds", now - then, times)
        self.metrics.stepped(report.stats, new_tokens, replica)

    def _scored(self, submitted: _Submitted, rows: Logprobs) -> None:
        if (table := submitted.group.scores) is not None:
            table.extend(rows)
            if submitted.group.scored:  # Readers of the choices have been waiting for these rows.
                for choice in submitted.choices:
                    if choice.first_token_s:
                        submitted.generation.notify(choice)

    def _started(
        self, submitted: _Submitted, choice: Choice, output: Output, now: float, replica: int
    ) -> None:
        choice.first_token_s = now
        self.metrics.observe("time_to_first_token_seconds", now - submitted.generation.arrival_s)
        if not (group := submitted.group).started:
            group.started = True
            group.cached_tokens, group.queued_s = output.cached_tokens, output.queued_s
            self.unprefilled_tokens -= len(group.prompt.ids)
            self.metrics.started(len(group.prompt.ids), group.cached_tokens, replica)

    def _finished(self, submitted: _Submitted, choice: Choice, output: Output) -> None:
        generation = submitted.generation
        if output.finish is None:  # a stop string, which the engine knows nothing of
            self.send(Abort(output.request, output.index))
        elif output.finish == "error":
            generation.fail(_no_token(submitted.group))
        self.metrics.finished(choice, generation.arrival_s, submitted.submitted_s)
        generation.unfinished -= 1
        submitted.unfinished -= 1
        if not submitted.unfinished:
            self._submitted.pop(output.request).ended()
            longest = max(len(each.tokens) for each in submitted.choices)
            self.metrics.observe("request_max_num_generation_tokens", longest)
            self.metrics.observe("request_params_n", len(submitted.choices))


def _no_token(group: Group) -> Exception:
    sampling = group.prompt.sampling
    if sampling.grammar:
        return RequestError(
            "No token can follow: the grammar has outgrown its memory or time, or `min_tokens` or "
            "`bad_words` forbid all that it allows."
        )
    if sampling.allowed_token_ids and sampling.bad_words:
        return RequestError(
            "`bad_words` forbids every one of `allowed_token_ids`.", "allowed_token_ids"
        )
    return EngineError("No token could be chosen: the model's output is not a number.")
