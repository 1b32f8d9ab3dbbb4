"""The engine: requests in, a report out after each step."""

import time
from array import array
from collections import deque

import numpy as np

from brim.engine.bell import Bell
from brim.engine.blocks import BlockPool, chain_key
from brim.engine.draws import mix
from brim.engine.grammar import Guide, Guides
from brim.engine.lookup import Lookup
from brim.engine.media import Picture
from brim.engine.messages import (
    Abort,
    Command,
    Media,
    Output,
    Pause,
    Report,
    ResetPrefixCache,
    Speculation,
    Submit,
)
from brim.engine.prediction import Prediction
from brim.engine.rows import heard_rows
from brim.engine.runner import Launched
from brim.engine.scheduler import Chunk, Scheduler, is_causal
from brim.engine.sequence import Sequence
from brim.engine.speculation import Proposer, Speculator
from brim.engine.states import StateStore
from brim.engine.store import Store
from brim.engine.windows import WindowStore
from brim.ops.backend import Backend
from brim.ops.parameters import Array
from brim.ops.recorder import Recording


def _store_for(recording: Recording, pool: BlockPool, prefix_caching: bool) -> Store:
    if recording.batch.states:
        assert not recording.lanes
        return StateStore(recording, pool, prefix_caching)
    if recording.lanes:
        return WindowStore(recording, pool, prefix_caching)
    return Store(recording.limits, pool, prefix_caching)


def _proposer(speculation: Speculation, backend: Backend, recording: Recording) -> Proposer:
    if speculation.method == "mtp":
        return Prediction(backend, recording)
    return Lookup(speculation.lookup_min, speculation.lookup_max)


class Engine:
    def __init__(
        self,
        backend: Backend,
        recording: Recording,
        blocks: int,
        prefix_caching: bool = True,
        seed: int = 0,
        stages: int = 1,
        speculation: Speculation | None = None,
    ) -> None:
        self._backend, self._recording = backend, recording
        self._pool = BlockPool(blocks)
        self._store = _store_for(recording, self._pool, prefix_caching and is_causal(recording))
        self._scheduler = Scheduler(recording, self._store, stages)
        self._seed, self._stages = seed, stages
        self._speculator = None
        if speculation:
            proposer = _proposer(speculation, backend, recording)
            self._speculator = Speculator(
                proposer, speculation.tokens, recording.limits, self._store
            )
        self._requests: dict[int, dict[int, Sequence]] = {}
        self._arrivals = 0
        self._in_flight: deque[Launched] = deque()
        self._paused = False
        self._resets = b""  # a salt for every request, which changes when the cache is reset
        self.bell = Bell()
        self._guides = Guides(recording.limits.vocab_size, self.bell.ring)
        self.busy = False  # if not, a step does nothing until a command comes or the bell rings

    def take(self, command: Command) -> None:
        self.busy = True
        match command:
            case Submit():
                self.submit(command)
            case Abort():
                self.abort(command)
            case Pause():
                self._paused = command.paused
            case ResetPrefixCache():
                self._resets = chain_key(self._resets, b"")
                self._scheduler.forget_media()

    def submit(self, submit: Submit) -> None:
        self.busy = True
        for sequence in self._choices(submit):
            self._scheduler.add(sequence)

    def _choices(self, submit: Submit) -> list[Sequence]:
        sampling, now = submit.sampling, time.monotonic()
        seed = mix(~self._seed, self._arrivals) if sampling.seed is None else sampling.seed
        self._arrivals += 1
        heard, pictures = heard_rows(self._recording), list(map(self._picture, submit.media))
        prompt = array("i", bytes(4 * heard) + submit.prompt)
        next_position = max(array("i", submit.positions), default=len(prompt) - 1) + 1
        choices = self._requests[submit.request] = {}
        for index in range(submit.n):
            sequence = choices[index] = Sequence(
                submit.request,
                index,
                prompt[:],
                sampling,
                rank=(submit.priority, self._arrivals, index),
                seed=mix(seed, index),
                salt=self._resets + submit.salt,
                arrived_s=now,
                pictures=pictures,
                positions=submit.positions,
                position_shift=next_position - len(prompt),
                adapter=submit.adapter,
                second=submit.second,
                pooling=submit.pooling,
                mel=submit.mel,
                heard=heard,
            )
            if sampling.grammar:
                sequence.guide = Guide(self._guides, sampling.grammar, sequence.tokens)
        return list(choices.values())

    def _picture(self, media: Media) -> Picture:
        assert self._recording.encoder
        patching = self._recording.encoder.patching
        tokens = media.height * media.width // (patching.size * patching.merge) ** 2
        return Picture(media, media.start + tokens)

    def abort(self, abort: Abort) -> None:
        choices = self._requests.get(abort.request, {})
        for index in list(choices) if abort.index is None else choices.keys() & {abort.index}:
            self._scheduler.end(choices[index])
            self._forget(choices[index])

    def step(self) -> Report:
        """Launch what can be launched, and wait for the oldest step once enough are in flight."""
        self.bell.answer()
        outputs, scheduler = [], self._scheduler
        # Drafts need a sequence's last token. A pipeline waits for that anyway.
        lockstep = self._speculator and self._speculator.lockstep and self._stages == 1
        depth = 1 if lockstep else self._backend.steps_in_flight
        launched = not self._paused and len(self._in_flight) < depth and self._launch()
        self.busy = bool(self._in_flight or scheduler.tally.preemptions)
        if len(self._in_flight) >= (depth if launched else 1):
            outputs = self._commit(step := self._in_flight.popleft())
            if self._speculator:
                self._speculator.propose(step, len(scheduler.running))
            self.busy = bool(self._in_flight or self._requests)
        if not self.busy:
            self._backend.rest()
        return Report(outputs, scheduler.take_stats())

    def _launch(self) -> bool:
        if chunks := self._scheduler.schedule():
            more = self._store.inputs((c.sequence, c.start, c.stop) for c in chunks)
            self._in_flight.append(Launched(self._backend, self._recording, chunks, more))
        return bool(chunks)

    def _commit(self, step: Launched) -> list[Output]:
        outputs, tokens, row = [], step.tokens(), 0
        for chunk in step.chunks:
            if not chunk.sequence.ended:
                output = self._output(step, chunk, row, tokens)
                if output.finish:
                    self._forget(chunk.sequence)
                if output.tokens or output.finish or output.prompt_logprobs or output.pooled:
                    outputs.append(output)
            row += len(chunk.scored) + chunk.samples
        return outputs

    def _output(self, step: Launched, chunk: Chunk, row: int, tokens: list[int]) -> Output:
        sequence, sampling = chunk.sequence, chunk.sequence.sampling
        output = Output(sequence.request, sequence.index, [])
        output.cached_tokens, output.queued_s = sequence.cached_tokens or 0, sequence.queued_s
        scored = len(chunk.scored)
        if scored and sequence.pooling:
            output.pooled = _pooled(chunk, step.vectors[row : row + scored])
        elif scored:
            output.prompt_logprobs = step.logprobs(row, scored, sampling.prompt_logprobs or 0)
            if output.prompt_logprobs is None:
                self._scheduler.end(sequence)
                output.finish = "error"
                return output
        row += scored
        sampled = tokens[row : row + chunk.samples]
        output.tokens, output.finish = self._scheduler.commit(chunk, sampled)
        if output.tokens and sampling.logprobs is not None:
            output.logprobs = step.logprobs(row, len(output.tokens), sampling.logprobs)
        return output

    def _forget(self, sequence: Sequence) -> None:
        if self._speculator:
            self._speculator.proposer.forget(sequence)
        choices = self._requests[sequence.request]
        del choices[sequence.index]
        if not choices:
            del self._requests[sequence.request]


def _pooled(chunk: Chunk, vectors: Array) -> bytes:
    sequence = chunk.sequence
    if sequence.pooling != "MEAN":
        return vectors.tobytes()
    # Row after row, so that the bits do not depend on where the chunks were cut.
    rows = vectors if sequence.total is None else np.vstack([sequence.total, vectors])
    sequence.total = total = rows.sum(axis=0, dtype=np.float64)
    done = chunk.scored.stop == sequence.prompt_length
    return bytes((total / sequence.prompt_length).astype(np.float32)) if done else b""
