"""The ranks of one replica, as one `Backend`: the leader has the others run whatever it runs."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct

from brim.cluster.mesh import Mesh
from brim.cluster.partners import Partners
from brim.cluster.wire import RankLost, Wire, readable
from brim.engine.framing import frame
from brim.engine.messages import LoadAdapter
from brim.errors import SetupError
from brim.ops.backend import Arrays, Backend, Progress
from brim.ops.parameters import Source, Stack
from brim.ops.program import Program
from brim.ops.recorder import Recording
from brim.ops.sharding import Shard

_REST = -1


class _Run(Struct, tag=True):
    program: int  # its place among the recording's, or _REST
    inputs: list[tuple[int, str, int, bytes]] = []  # its place, type, rows and values


class _Loaded(Struct):
    error: str


@dataclass(frozen=True)
class Wires:
    """A leader's to each of the other ranks of its replica, or one of those's to the leader."""

    runs: Sequence[Wire] = ()
    caches: Sequence[Wire] = ()  # for transfers to and from other servers
    partners: Sequence[Wire] = ()  # to the leaders of the replicas that share experts with this one

    @classmethod
    def connect(cls, mesh: Mesh, pooled: bool, caches: bool) -> "Wires":
        me = mesh.me
        leads = me == me.leader
        team = me.team() if leads else [me.leader]
        circles = {
            "runs": team,
            "caches": team if caches else [],
            "partners": me.along("replica") if pooled and leads else [],
        }
        return cls(
            **{
                purpose: [mesh.wire(rank, purpose) for rank in ranks if rank != me]
                for purpose, ranks in circles.items()
            }
        )


def try_adapter(backend: Backend, recording: Recording, command: LoadAdapter) -> str:
    """Load this rank's share of it, or say why not."""
    from brim.engine.adapters import load_adapter

    try:
        load_adapter(backend, recording, command.slot - 1, command.folder)
    except SetupError as error:
        return str(error)
    return ""


def follow(backend: Backend, shard: Shard, leader: Wire) -> None:
    programs = shard.programs
    while True:
        run: _Run | LoadAdapter = leader.receive(_Run | LoadAdapter)
        if isinstance(run, LoadAdapter):
            leader.send(_Loaded(try_adapter(backend, shard, run)))
            backend.rest()
        elif run.program == _REST:
            backend.rest()
        elif (program := programs[run.program]).ops:
            inputs = {
                program.inputs[at]: np.frombuffer(data, dtype).reshape(rows, -1 if rows else 0)
                for at, dtype, rows, data in run.inputs
            }
            backend.run(program, inputs)


class Leader:
    """`followers` are its replica's other ranks. `partners` lead those that share its experts."""

    def __init__(
        self,
        backend: Backend,
        shard: Shard,
        stages: int,
        followers: Sequence[Wire],
        partners: Sequence[Wire],
        progressed: Callable[[], None] = lambda: None,
    ) -> None:
        self._backend, self._shard, self._followers = backend, shard, followers
        self.partners = Partners(partners, progressed)
        self._numbers = {program: number for number, program in enumerate(shard.programs)}
        # This is the last stage. It puts its runs off so as to keep the earlier ones fed, unless
        # a partner would be left waiting for them.
        self._lag = 0 if partners else stages - 1
        self._deferred: deque[tuple[Program, Callable[[], None]]] = deque()
        self._stepped = False
        self.steps_in_flight = backend.steps_in_flight if stages == 1 else self._lag + 1

    @property
    def cache(self) -> Any:
        return self._backend.cache

    def load(self, source: Source, progress: Progress) -> None:
        self._backend.load(source, progress)

    def reload(self, stack: Stack, index: int, source: Source) -> None:
        self._catch_up()
        self._backend.reload(stack, index, source)

    def share_adapter(self, command: LoadAdapter) -> str:
        """Have the followers load theirs, and give the first reason why one could not."""
        self._catch_up()
        for wire in self._followers:
            wire.send(command)
        return max((wire.receive(_Loaded).error for wire in self._followers), default="", key=bool)

    def run(self, program: Program, inputs: Arrays) -> Callable[[], Arrays]:
        if self.partners.wires and program is self._shard.body:
            inputs = {**inputs, **self._agree(len(inputs[self._shard.batch.tokens]))}
        elif program not in (self._shard.head, self._shard.idle):
            self.partners.say_busy()
        if self._followers:
            packed = [
                (program.inputs.index(buffer), values.dtype.str, len(values), values.tobytes())
                for buffer, values in inputs.items()
            ]
            self._tell(_Run(self._numbers[program], packed))
        if not program.ops:
            return dict
        if not self._lag:
            return self._backend.run(program, inputs)

        started: list[Callable[[], Arrays]] = []
        self._deferred.append((program, partial(self._start, program, inputs, started)))
        while sum(each is self._shard.body for each, _ in self._deferred) > self.steps_in_flight:
            self._deferred.popleft()[1]()
        return partial(self._finish, started)

    def _start(self, program: Program, inputs: Arrays, started: list[Callable[[], Arrays]]) -> None:
        started.append(self._backend.run(program, inputs))

    def _finish(self, started: list[Callable[[], Arrays]]) -> Arrays:
        while not started:
            self._deferred.popleft()[1]()
        return started[0]()

    def _catch_up(self) -> None:
        while self._deferred:
            self._deferred.popleft()[1]()

    def _tell(self, run: _Run) -> None:
        message = frame(run)
        for wire in self._followers:
            if rest := wire.offer(message):
                self._catch_up()  # the follower may be waiting for just that
                wire.write(rest)

    def rest(self) -> None:
        self._catch_up()
        self._tell(_Run(_REST))
        self._backend.rest()

    def _agree(self, tokens: int) -> Arrays:
        assert self._shard.pooled
        self._stepped, rows = True, self.partners.agree(tokens) * (1 + len(self.partners.wires))
        return {self._shard.pooled: np.zeros(rows, np.int32)}

    def lend_experts(self) -> None:
        """Call after each of the engine's steps. If that ran nothing, join any partner's step."""
        stepped, self._stepped = self._stepped, False
        if not stepped and self.partners.want_a_step():
            self.run(self._shard.idle, self._agree(0))
            self._stepped = False
            self.rest()

    def leave(self) -> None:
        """Keep lending the experts until every partner is leaving too."""
        with suppress(RankLost):
            self.partners.say_leaving()
            while not self.partners.all_leaving:
                readable(self.partners.wires)
                self.lend_experts()
