"""An engine that leases its prompts' blocks, or pulls them from another's leases.

A sequence to be pulled is scheduled like any other, which reserves its seat and its blocks. It is
only `stalled`: it has nothing to compute until the pull ends. Leases and pulls hold their blocks
in the pool, so aborting or preempting a sequence never frees what a thread is still using.
"""

import socket
import threading
import time
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from msgspec.structs import replace

from brim.engine.core import Engine
from brim.engine.messages import Abort, Handle, Output, Pulled, Report, Start, Submit, Transfers
from brim.engine.runner import Launched
from brim.engine.sequence import Sequence
from brim.ops.backend import Backend
from brim.ops.recorder import Recording
from brim.transfer.bounds import PULLERS, SENDERS
from brim.transfer.cache import Cache
from brim.transfer.identity import model_digest, prompt_digest
from brim.transfer.leases import Lease
from brim.transfer.peers import Consumer, Producer, Side, listen
from brim.transfer.shares import Share


@dataclass(eq=False)
class _Claim:
    source: Handle
    prompt: bytes  # its digest
    sequence: Sequence
    siblings: list[Sequence]  # the other choices, which will find the prompt in the prefix cache
    blocks: list[int] = field(default_factory=list)  # once reserved
    tokens: range = range(0)
    after: Launched | None = None  # the last step that may write to the blocks


class SplitEngine(Engine):
    def __init__(
        self,
        backend: Backend,
        recording: Recording,
        start: Start,
        share: Share,
        followers: Items[socket.socket] = (),
    ) -> None:
        stages = start.blueprint.ranks.stages
        super().__init__(backend, recording, start.blocks, start.prefix_caching, start.seed, stages)
        assert start.transfer
        transfer, cache, direct = start.transfer, Cache(share, followers), None
        if transfer.nixl and cache.whole:
            from brim.transfer.direct import Direct

            direct = Direct(cache)
        side = Side(cache, model_digest(start), transfer.timeout_s, direct)
        self._prefix_caching = start.prefix_caching
        self._port = self._leases = 0
        self._news: Transfers | None = None

        self._wanted: dict[int, tuple[str, bytes]] = {}  # by request: a lease's name and digest
        self._producer = Producer(side, transfer.lease_s, self._ring_end)
        if transfer.host is not None:
            listener = listen(transfer)
            self._port = listener.getsockname()[1]
            self._spawn(1, self._producer.keep_time)
            self._spawn(SENDERS, partial(self._producer.serve, listener))

        self._claims: dict[int, _Claim] = {}  # by request, until the pull ends
        self._reserved: list[_Claim] = []  # and not yet begun
        self._begun: SimpleQueue[tuple[_Claim, float]] = SimpleQueue()
        self._spawn(PULLERS, partial(self._pull, Consumer(side)))

    def _spawn(self, count: int, work: Callable[[], None]) -> None:
        def watched() -> None:
            try:
                work()
            except BaseException as error:
                self.bell.ring(partial(_raise, error))

        for _ in range(count):
            threading.Thread(target=watched, name="brim-transfer", daemon=True).start()

    def submit(self, submit: Submit) -> None:
        if submit.lease:
            self._wanted[submit.request] = submit.lease, prompt_digest(submit)
        if not (source := submit.source):
            return super().submit(submit)
        # A client can name any peer. What one sends is cached only for requests that name it too.
        salt = repr((submit.salt, source.host, source.port)).encode()
        first, *siblings = self._choices(replace(submit, salt=salt))
        first.stalled = self.busy = True
        self._claims[submit.request] = _Claim(source, prompt_digest(submit), first, siblings)
        return self._scheduler.add(first)

    def abort(self, abort: Abort) -> None:
        if claim := self._claims.get(abort.request):
            self._let_in_siblings(claim)
        super().abort(abort)
        if not abort.index:
            self._wanted.pop(abort.request, None)
            self._claims.pop(abort.request, None)

    def step(self) -> Report:
        report = super().step()
        if self._claims:
            for sequence in self._scheduler.running:
                if sequence.stalled and not (claim := self._claims[sequence.request]).blocks:
                    self._reserve(claim)
        for claim in [claim for claim in self._reserved if claim.after not in self._in_flight]:
            self._reserved.remove(claim)
            self._begun.put((claim, time.monotonic()))
        if self._news:
            news, self._news = self._news, None
            return replace(report, transfers=replace(news, leases=self._leases))
        return report

    def _tell(self) -> Transfers:
        self._news = self._news or Transfers(self._port)
        return self._news

    def _commit(self, step: Launched) -> list[Output]:
        for chunk in step.chunks if self._wanted else ():
            sequence = chunk.sequence
            wanted = self._wanted.pop(sequence.request, None) if chunk.samples else None
            if wanted and sequence.seat >= 0:
                step.tokens()  # waits for the device
                self._pool.take(0, sequence.blocks)
                self._leases += 1
                self._tell().granted.append(wanted[0])
                self._producer.leases.grant(wanted[0], Lease(wanted[1], sequence.blocks[:]))
        return super()._commit(step)

    def _forget(self, sequence: Sequence) -> None:
        self._wanted.pop(sequence.request, None)
        super()._forget(sequence)

    def _ring_end(self, lease: Lease, expired: bool) -> None:
        def end() -> None:
            self._pool.release(lease.blocks)
            self._leases -= 1
            self._tell().expired += expired

        self.bell.ring(end)

    def _reserve(self, claim: _Claim) -> None:
        sequence = claim.sequence
        claim.blocks = self._pool.take(0, sequence.blocks) or []
        claim.tokens = range(sequence.scheduled, sequence.reusable)
        if not claim.tokens or self._has_all(sequence):
            self._land(claim, None)
            self.busy = True
        else:
            claim.after = self._in_flight[-1] if self._in_flight else None
            self._reserved.append(claim)

    def _has_all(self, sequence: Sequence) -> bool:
        """A cached prompt's last block is computed again, which beats a pull unless it is seen."""
        size, length = self._recording.limits.block_size, sequence.prompt_length
        if length != sequence.scheduled + size or sequence.pictures_in(length - size, length):
            return False
        return bool(self._pool.find([sequence.key(length // size - 1, size)]))

    def _pull(self, consumer: Consumer) -> None:
        while True:
            claim, asked_s = self._begun.get()
            pulled = consumer.pull(claim.source, claim.prompt, claim.blocks, claim.tokens, asked_s)
            self.bell.ring(partial(self._land, claim, pulled))
            del claim  # with its pictures

    def _land(self, claim: _Claim, pulled: Pulled | None) -> None:
        sequence, size = claim.sequence, self._recording.limits.block_size
        self._tell().pulls.append(pulled or Pulled(claim.source))
        if pulled and not pulled.error:
            for i in range(claim.tokens.start // size, claim.tokens.stop // size):
                if self._prefix_caching:
                    self._pool.publish(claim.blocks[i], sequence.key(i, size))
            sequence.cached_tokens = claim.tokens.stop
            if sequence.blocks.tolist() == claim.blocks:  # or it was preempted meanwhile
                sequence.scheduled = claim.tokens.stop
        self._pool.release(claim.blocks)
        sequence.stalled = False
        self._claims.pop(sequence.request, None)
        self._let_in_siblings(claim)

    def _let_in_siblings(self, claim: _Claim) -> None:
        while claim.siblings:
            self._scheduler.add(claim.siblings.pop())


def _raise(error: BaseException) -> None:
    raise error
