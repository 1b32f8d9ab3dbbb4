"""All the ranks behind one front end, be they one or many, as the front end sees them."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from brim.cluster.balancer import Balancer
from brim.cluster.wire import readable
from brim.engine.framing import RECEIVE_BYTES, Unframer, frame
from brim.engine.messages import (
    Abort,
    AdapterLoaded,
    Command,
    Event,
    Failed,
    LoadAdapter,
    Loading,
    Pause,
    Report,
    Start,
    Submit,
)
from brim.errors import EngineError, SetupError
from brim.ops.backend import Progress


class Process(Protocol):
    """An `EngineProcess`, here or on another machine."""

    socket: socket.socket

    def fate(self) -> str: ...

    def close(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Member:
    """A rank that has been sent its `start`."""

    process: Process
    start: Start

    def fileno(self) -> int:
        return self.process.socket.fileno()

    @property
    def leads(self) -> bool:
        return self.start.blueprint.ranks == self.start.blueprint.ranks.leader

    def obituary(self, failure: Failed | None = None) -> str:
        ranks = self.start.blueprint.ranks
        who = "The engine" if ranks.alone and ranks.replicas == 1 else ranks.name.capitalize()
        what = f"failed: {failure.message}" if failure else self.process.fate()
        return f"{who} {what.rstrip('.')}."


@dataclass
class _Slot:
    """An adapter that every replica has been told to load."""

    command: LoadAdapter
    awaited: bool = True  # by the front end, which has not asked when new ranks load it again
    due: set[int] = field(default_factory=set)  # the replicas that have yet to answer
    error: str = ""


class _Link(asyncio.Protocol):
    def __init__(self, hear: Callable[[Event | None], None]) -> None:
        self._hear = hear
        self._unframer: Unframer[Event] = Unframer(Event)

    def data_received(self, data: bytes) -> None:
        for event in self._unframer.feed(data):
            self._hear(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._hear(None)


class Fleet:
    """Replicas are counted from 0 here; `replicas` has their data-parallel ranks.

    `linger_s` is for how long, on closing, ranks may go on lending their experts to other servers.
    """

    def __init__(self, members: Sequence[Member], linger_s: float = 0.0) -> None:
        self._linger_s = linger_s
        self._transports: dict[Member, asyncio.Transport] = {}
        self._pause, self._slots = Pause(False), dict[int, _Slot]()  # new ranks are told of these
        self._enlist(members)

    def _enlist(self, members: Sequence[Member]) -> None:
        self._members, self._sound = members, False
        self._leaders = [member for member in members if member.leads]
        start = self._leaders[0].start
        first, self.blocks = start.blueprint.ranks.replica, start.blocks
        self.replicas = range(first, first + len(self._leaders))
        cache_tokens = self.blocks * start.blueprint.limits.block_size * start.prefix_caching
        self._balancer = Balancer(len(self.replicas), cache_tokens) if self.replicas[1:] else None

    def wait_ready(self, progress: Progress) -> None:
        unframers = {member: Unframer[Event](Event) for member in self._members}
        loading, amounts = set(self._members), {}
        while loading:
            for member in readable(self._members):
                data = b""
                with suppress(OSError):
                    data = member.process.socket.recv(RECEIVE_BYTES)
                if not data:
                    raise EngineError(f"The model did not load. {member.obituary()}")
                for event in unframers[member].feed(data):
                    if isinstance(event, Failed) and event.expected:
                        raise SetupError(event.message)
                    if isinstance(event, Failed):
                        raise EngineError(member.obituary(event))
                    if isinstance(event, Loading):
                        amounts[member] = event.done, event.total
                        progress(*map(sum, zip(*amounts.values(), strict=True)))
                    else:
                        loading.discard(member)
        self._sound = True

    async def connect(self, deliver: Callable[[Event, int], None]) -> None:
        """`deliver` gets each event and its replica; if any rank is lost, a last one: `Failed`."""
        self._deliver, loop = deliver, asyncio.get_running_loop()
        self._heard = self._members
        for member in self._members:
            replica = member.start.blueprint.ranks.replica - self.replicas.start
            link = partial(_Link, partial(self._hear, member, replica))
            transport, _ = await loop.create_connection(link, sock=member.process.socket.dup())
            self._transports[member] = transport

    def _hear(self, member: Member, replica: int, event: Event | None) -> None:
        if member not in self._heard:
            return
        if event is None or isinstance(event, Failed):
            self.fail(member.obituary(event))
            return
        if self._balancer and isinstance(event, Report):
            for output in event.outputs:
                self._balancer.note(output)
        if isinstance(event, AdapterLoaded):
            self._loaded(event, replica)
        else:
            self._deliver(event, replica)

    def _loaded(self, event: AdapterLoaded, replica: int) -> None:
        slot = self._slots[event.slot]
        slot.due.discard(replica)
        slot.error = slot.error or event.error
        if event.error and not slot.awaited:
            self.fail(f"An adapter could not be loaded again. {event.error}")
        elif slot.awaited and not slot.due:
            slot.awaited = False
            self._deliver(AdapterLoaded(event.slot, slot.error), replica)

    def fail(self, message: str) -> None:
        self._sound = False
        self.disconnect()
        self._deliver(Failed(message), 0)

    def send(self, command: Command, replica: int | None = None) -> None:
        """A request goes to one replica, the one given if any. Other commands go to them all."""
        if replica is not None and replica >= len(self.replicas):  # scaling took it meanwhile
            replica = None
        if self._balancer and isinstance(command, Submit):
            replica = self._balancer.place(command, replica)
        elif self._balancer and isinstance(command, Abort):
            if (replica := self._balancer.replica_of(command.request)) is not None:
                self._balancer.end(command.request, command.index)
        elif isinstance(command, Pause):
            self._pause = command
        elif isinstance(command, LoadAdapter):
            self._slots[command.slot] = _Slot(command, due=set(range(len(self.replicas))))
        self._write(command, replica)

    def _write(self, command: Command, replica: int | None = None) -> None:
        data = frame(command)
        for leader in self._leaders if replica is None else self._leaders[replica : replica + 1]:
            if transport := self._transports.get(leader):
                transport.write(data)

    def disconnect(self) -> None:
        self._heard = ()
        while self._transports:
            self._transports.popitem()[1].abort()

    async def restart(self, start: Callable[[], Sequence[Member]]) -> None:
        """End the ranks, which must have no requests, and take those that `start` then makes."""

        def swap() -> None:
            self.close()
            self._enlist(start())
            self.wait_ready(lambda done, total: None)

        self.disconnect()
        await asyncio.to_thread(swap)
        await self.connect(self._deliver)
        self._write(self._pause)
        for slot in self._slots.values():
            if slot.awaited or not slot.error:
                slot.due = set(range(len(self.replicas)))
                self._write(slot.command)

    def close(self) -> None:
        try:
            if self._sound and self._linger_s:
                self._linger()
        finally:
            self._sound = False
            for member in self._members:
                member.process.close()

    def _linger(self) -> None:
        """A leader that has lost its front end ends by itself once all of its peers have too."""
        deadline_s = time.monotonic() + self._linger_s
        with suppress(OSError):
            for leader in self._leaders:
                leader.process.socket.shutdown(socket.SHUT_WR)
            while ready := readable(self._leaders, deadline_s - time.monotonic()):
                if not ready[0].process.socket.recv(RECEIVE_BYTES):
                    return
