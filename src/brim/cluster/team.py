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
from brim.cluster.wire import RankLost, Wire, readable
from brim.engine.messages import LoadAdapter, frame
from brim.errors import SetupError
from brim.ops.backend import Arrays, Backend, Progress
from brim.ops.parameters import Source, Stack
from brim.ops.program import Program
from brim.ops.recorder import Recording
from brim.ops.sharding import Shard

_REST = -1
_LEAVING, _ENCODING = 2**32 - 1, 2**32 - 2  # what a peer may say in place of a count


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
    peers: Sequence[Wire] = ()  # to the leaders of the replicas that share experts with this one

    @classmethod
    def connect(cls, mesh: Mesh, pooled: bool, caches: bool) -> "Wires":
        me = mesh.me
        leads = me == me.leader
        team = me.team() if leads else [me.leader]
        circles = {
            "runs": team,
            "caches": team if caches else [],
            "peers": me.along("replica") if pooled and leads else [],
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
    """`followers` are the other ranks of its replica.

    `peers` lead the replicas that share its experts. They all take each step together: each says
    how many tokens it has, and one that has none still runs its experts on those of the others.
    """

    def __init__(
        self,
        backend: Backend,
        shard: Shard,
        stages: int,
        followers: Sequence[Wire],
        peers: Sequence[Wire],
        progressed: Callable[[], None] = lambda: None,
    ) -> None:
        self._progressed = progressed
        self._backend, self._shard, self._followers, self.peers = backend, shard, followers, peers
        self._numbers = {program: number for number, program in enumerate(shard.programs)}
        # This is the last stage. It puts its runs off so as to keep the earlier ones fed, unless
        # a peer would be left waiting for them.
        self._lag = 0 if peers else stages - 1
        self._deferred: deque[tuple[Program, Callable[[], None]]] = deque()
        self._leaving: set[Wire] = set()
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
        if self.peers and program is self._shard.body:
            inputs = {**inputs, **self._agree(len(inputs[self._shard.batch.tokens]))}
        elif program not in (self._shard.head, self._shard.idle):
            self._is_asked()  # or two that both encode would fill each other's wires
            self._say(_ENCODING)  # so that peers do not take a large picture for a stall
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
        self._stepped, most = True, tokens
        self._say(tokens)
        for wire in self.peers:
            while (count := self._hear(wire)) is None:
                self._progressed()
            most = max(most, count)
        return {self._shard.pooled: np.zeros(most * (1 + len(self.peers)), np.int32)}

    def _hear(self, wire: Wire) -> int | None:
        word = int.from_bytes(wire.read(4))
        if word == _LEAVING:
            self._leaving.add(wire)
        return word if word < _ENCODING else None

    def _say(self, count: int) -> None:
        for wire in self.peers:
            wire.write(count.to_bytes(4))

    def lend(self) -> None:
        """Call after each of the engine's steps. If that ran nothing, join any step of a peer's."""
        stepped, self._stepped = self._stepped, False
        if not stepped and self._is_asked():
            self.run(self._shard.idle, self._agree(0))
            self._stepped = False
            self.rest()

    def _is_asked(self) -> bool:
        """Whether a peer waits to take a step. All else that the peers have said is taken in."""
        asked = False
        for wire in self.peers:
            while readable([wire], 0):
                if int.from_bytes(wire.peek(4)) < _ENCODING:
                    asked = True
                    break
                self._hear(wire)
        return asked

    def leave(self) -> None:
        """Keep lending the experts until every peer is leaving too."""
        with suppress(RankLost):
            self._say(_LEAVING)
            while len(self._leaving) < len(self.peers):
                readable(self.peers)
                self.lend()
