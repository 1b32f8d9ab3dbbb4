"""An engine that leases its prompts' blocks, or pulls them from another's leases.

A sequence to be pulled is scheduled like any other, which reserves its seat and its blocks. It is
only `stalled`: it has nothing to compute until the pull ends. Leases and pulls hold their blocks
in the pool, so aborting or preempting a sequence never frees what a thread is still using.
"""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from msgspec.structs import replace

from brim.engine.core import Engine
from brim.engine.messages import Abort, Handle, Output, Pulled, Report, Start, Submit, Transfers
from brim.engine.runner import Launched
from brim.engine.sequence import Sequence
from brim.engine.store import Loan
from brim.ops.backend import Backend
from brim.ops.buffers import ceil_div
from brim.ops.recorder import Recording
from brim.transfer.bounds import PULLERS, SENDERS
from brim.transfer.cache import Cache
from brim.transfer.identity import model_digest, prompt_digest
from brim.transfer.leases import Lease
from brim.transfer.peers import Consumer, Order, Producer, Side, listen_for_pulls
from brim.transfer.shares import Share
from brim.transfer.wire import Unfinished, Units

_LINGER_POLL_S = 0.1


@dataclass(eq=False)
class _Claim:
    source: Handle
    prompt: bytes  # its digest
    sequence: Sequence
    siblings: list[Sequence]  # the other choices, which will find the prompt in the prefix cache
    reserved: bool = False


class SplitEngine(Engine):
    def __init__(
        self,
        backend: Backend,
        recording: Recording,
        start: Start,
        share: Share,
        followers: Items[socket.socket] = (),
    ) -> None:
        stages, speculation = start.blueprint.ranks.stages, start.blueprint.speculation
        super().__init__(
            backend, recording, start.blocks, start.prefix_caching, start.seed, stages, speculation
        )
        assert start.transfer
        assert not recording.batch.states or recording.limits.snapshots > 1
        transfer, cache, direct = start.transfer, Cache(share, followers), None
        if transfer.nixl and cache.whole:
            from brim.transfer.direct import Direct

            direct = Direct(share)
        side = Side(cache, model_digest(start), transfer.timeout_s, direct)
        self._unit, self._port, self._leases = cache.unit, 0, 0
        self._news: Transfers | None = None

        self._wanted: dict[int, tuple[str, bytes]] = {}  # by request: a lease's name and digest
        self._producer = Producer(side, transfer.lease_s, self._ring_end)
        if transfer.host is not None:
            listener = listen_for_pulls(transfer)
            self._port = listener.getsockname()[1]
            self._spawn(1, self._producer.keep_time)
            self._spawn(SENDERS, partial(self._producer.serve, listener))

        self._claims: dict[int, _Claim] = {}  # by request, until the pull ends
        self._untried: dict[int, Submit] = {}  # by request, until what was pulled gives a token
        self._spoilt = 0  # pulls that gave none. It salts later ones, so they find no cached NaN
        # Each waits for the last step that may write to its blocks.
        self._reserved: deque[tuple[Launched | None, _Claim, Order]] = deque()
        self._begun: SimpleQueue[tuple[_Claim, Order]] = SimpleQueue()
        self._spawn(PULLERS, partial(self._pull, Consumer(side, transfer.peers)))
        self._lingering: SimpleQueue[tuple[Unfinished, Loan]] = SimpleQueue()
        self._spawn(bool(direct), self._wait_out)

    def _spawn(self, count: int, work: Callable[[], None]) -> None:
        def watched() -> None:
            try:
                work()
            except BaseException as error:
                self.bell.ring(partial(_raise, error))

        for _ in range(count):
            threading.Thread(target=watched, name="brim-transfer", daemon=True).start()

    def submit(self, submit: Submit) -> None:
        self.busy, salt = True, submit.salt
        if source := submit.source:
            # A client can name any peer. What one sends is cached only for those who name it too.
            salt = repr((salt, source.host, source.port, self._spoilt)).encode()
        first, *siblings = self._choices(replace(submit, salt=salt))
        first.hands_over, first.stalled = bool(source or submit.lease), bool(source)
        if source:
            self._claims[submit.request] = _Claim(source, prompt_digest(submit), first, siblings)
            self._untried[submit.request] = submit
        elif submit.lease:
            self._wanted[submit.request] = submit.lease, prompt_digest(submit)
        for sequence in [first] if source else [first, *siblings]:
            self._scheduler.add(sequence)

    def abort(self, abort: Abort) -> None:
        if claim := self._claims.get(abort.request):
            self._let_in_siblings(claim)
        super().abort(abort)
        self._untried.pop(abort.request, None)
        if not abort.index:
            self._claims.pop(abort.request, None)

    def step(self) -> Report:
        report = super().step()
        if self._claims:
            for sequence in self._scheduler.running[:]:
                if sequence.stalled and not (claim := self._claims[sequence.request]).reserved:
                    self._reserve(claim)
        while self._reserved and self._reserved[0][0] not in self._in_flight:
            _, claim, order = self._reserved.popleft()
            self._begun.put((claim, order))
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
                self._leases += 1
                self._tell().granted.append(wanted[0])
                self._producer.leases.grant(wanted[0], Lease(wanted[1], self._store.lend(sequence)))
        outputs = super()._commit(step)
        for output in outputs if self._untried else ():
            if (submit := self._untried.pop(output.request, None)) and output.finish == "error":
                self._start_over(submit)
                outputs = [each for each in outputs if each.request != submit.request]
        return outputs

    def _start_over(self, submit: Submit) -> None:
        """Without its peer, whose NaNs show only once they are computed with."""
        assert submit.source
        error = "no token could follow what it sent"
        self._tell().pulls.append(Pulled(submit.source, len(submit.prompt) // 4 - 1, error=error))
        self._spoilt += 1
        self.abort(Abort(submit.request))
        self.submit(replace(submit, source=None))

    def _forget(self, sequence: Sequence) -> None:
        self._wanted.pop(sequence.request, None)
        super()._forget(sequence)

    def _ring_end(self, lease: Lease, expired: bool) -> None:
        def end() -> None:
            self._store.take_back(lease.loan)
            self._leases -= 1
            self._tell().expired += expired

        self.bell.ring(end)

    def _reserve(self, claim: _Claim) -> None:
        sequence, claim.reserved = claim.sequence, True
        first, stop = sequence.scheduled, sequence.prompt_length - 1
        first_seen = self._recording.first_seen(stop)  # Windows are pulled whatever is cached.
        units = Units(first // self._unit, first_seen // self._unit, ceil_div(stop, self._unit))
        tokens = stop - min(stop if self._has_all(sequence) else first, first_seen)
        order = Order(claim.source, claim.prompt, self._store.lend(sequence), tokens, units)
        if not tokens or sequence.reusable < stop:
            self._land(claim, order, Pulled(claim.source))
            self.busy = True
        else:
            self._reserved.append((self._in_flight[-1] if self._in_flight else None, claim, order))

    def _has_all(self, sequence: Sequence) -> bool:
        """A cached prompt's last block is computed again, as always, unless it has a picture."""
        size, length = self._recording.limits.block_size, sequence.prompt_length
        if length != sequence.scheduled + size or sequence.pictures_in(length - size, length):
            return False
        return bool(self._pool.find([sequence.key(length // size - 1, size)]))

    def _pull(self, consumer: Consumer) -> None:
        while True:
            claim, order = self._begun.get()
            self.bell.ring(partial(self._land, claim, order, *consumer.pull(order)))
            del claim  # with its pictures

    def _wait_out(self) -> None:
        while True:
            read, loan = self._lingering.get()
            if read.has_ended():
                self.bell.ring(partial(self._store.take_back, loan))
            else:
                self._lingering.put((read, loan))
                time.sleep(_LINGER_POLL_S)

    def _land(
        self, claim: _Claim, order: Order, pulled: Pulled, unfinished: Unfinished | None = None
    ) -> None:
        sequence = claim.sequence
        self._tell().pulls.append(pulled)
        if filled := bool(pulled.tokens and not pulled.error):
            sequence.cached_tokens = sequence.prompt_length - 1
            self._store.resume(sequence, order.loan, sequence.cached_tokens)
        seated_there = sequence.blocks == order.loan.blocks  # or it was preempted meanwhile
        has_empty_windows = self._recording.lanes and not (filled and seated_there)
        if sequence.seat >= 0 and (unfinished or has_empty_windows):
            self._scheduler.requeue(sequence)
            sequence.cached_tokens = None
        if unfinished:
            self._lingering.put((unfinished, order.loan))
        else:
            self._store.take_back(order.loan)
        sequence.stalled = sequence.hands_over = False
        self._claims.pop(sequence.request, None)
        self._let_in_siblings(claim)

    def _let_in_siblings(self, claim: _Claim) -> None:
        while claim.siblings:
            self._scheduler.add(claim.siblings.pop())


def _raise(error: BaseException) -> None:
    raise error
