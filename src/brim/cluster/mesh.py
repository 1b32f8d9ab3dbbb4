"""Ranks meet at the first one's address, learn each other's, and then connect in pairs.

Two ranks on one machine use an abstract Unix socket, so nothing is left behind however they end.
"""

import hashlib
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from brim.cluster.seat import Seat
from brim.cluster.wire import RankLost, Wire, listen, readable, tuned
from brim.engine.messages import Blueprint
from brim.errors import SetupError
from brim.ops.ranks import Ranks

_MEETING_S = 600.0  # separate commands may start far apart
_GREETING_S, _GREETING_BYTES = 5.0, 1024  # from each rank
_RETRY_S = 0.02


class _Hello(Struct, frozen=True):
    secret: str
    digest: str  # of all that ranks must agree on
    number: int
    host: str
    port: int
    name: str  # of its Unix socket
    key: str  # that those who connect to it must show


class _Roll(Struct, frozen=True):
    ranks: list[_Hello]
    refusal: str = ""


class _Knock(Struct, frozen=True):
    secret: str
    number: int
    purpose: str


class Mesh:
    """Listens only until it is closed. The wires outlive it."""

    def __init__(self, blueprint: Blueprint, seat: Seat) -> None:
        self.me = me = blueprint.ranks
        replicas = me.along("replica") if me.pools else [me]
        members = [rank.number for replica in replicas for rank in replica.team()]
        self._seat, self._deadline_s = seat, time.monotonic() + _MEETING_S
        self._knocked: dict[tuple[int, str], socket.socket] = {}
        with _open(seat.meeting) if me.number == members[0] else self._dial() as meeting:
            name = f"\0brim-{secrets.token_hex(8)}"
            self._listeners, self.host, port = [_open(name)], "127.0.0.1", 0
            if me.remote:
                self.host = seat.host or meeting.getsockname()[0]
                self._listeners.append(listen(self.host))
                port = self._listeners[1].getsockname()[1]
            key = secrets.token_hex(16)
            hello = _Hello(seat.secret, _digest(blueprint), me.number, self.host, port, name, key)
            if me.number == members[0]:
                roll = self._call_roll(meeting, hello, members)
            else:
                roll = self._answer_roll(meeting, hello, members)
        if roll.refusal:
            raise SetupError(roll.refusal)
        self._hellos = {hello.number: hello for hello in roll.ranks}

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()

    def is_near(self, rank: Ranks) -> bool:
        return self._hellos[rank.number].host == self.host

    def wire(self, rank: Ranks, purpose: str) -> Wire:
        """Both ends must ask for it. The one with the higher number waits for the other."""
        me, peer = self._hellos[self.me.number], self._hellos[rank.number]
        if me.number < peer.number:
            try:
                connection = _connect(peer.name if self.is_near(rank) else (peer.host, peer.port))
            except OSError as error:
                raise RankLost(f"it could not reach {rank.name} at {peer.host}: {error}") from None
            wire = Wire(connection, rank.name)
            wire.send(_Knock(peer.key, me.number, purpose))
            return wire
        while (peer.number, purpose) not in self._knocked:
            connection, knock = self._accept(self._listeners, _Knock, me.key, rank.name)
            self._knocked[knock.number, knock.purpose] = connection
        return Wire(self._knocked.pop((peer.number, purpose)), rank.name)

    def _dial(self) -> socket.socket:
        while True:
            try:
                return _connect(self._seat.meeting)
            except OSError as error:
                if isinstance(error, socket.gaierror) or time.monotonic() > self._deadline_s:
                    raise SetupError(
                        f"{self.me.name} could not reach the first rank: {error}. Check "
                        "--data-parallel-address and --data-parallel-rpc-port."
                    ) from None
            time.sleep(_RETRY_S)

    def _call_roll(self, meeting: socket.socket, own: _Hello, members: list[int]) -> _Roll:
        hellos, wires, refusal = {own.number: own}, [], ""
        with ExitStack() as connections:
            while not refusal and (missing := [n for n in members if n not in hellos]):
                connection, hello = self._accept(
                    [meeting], _Hello, own.secret, f"rank {missing[0]}"
                )
                wires.append(Wire(connections.enter_context(connection), f"rank {hello.number}"))
                hellos[hello.number] = hello
                if hello.digest != own.digest:
                    refusal = (
                        f"Ranks {own.number} and {hello.number} share experts, but differ in their "
                        "model, parallel sizes, types or --max-num-batched-tokens."
                    )
                elif hello.number not in missing:
                    refusal = f"Two commands start rank {hello.number}. Check --data-parallel-rank."
            roll = _Roll(list(hellos.values()), refusal)
            for wire in wires:
                wire.send(roll)
        return roll

    def _answer_roll(self, meeting: socket.socket, own: _Hello, members: list[int]) -> _Roll:
        wire = Wire(meeting, f"rank {members[0]}")
        meeting.settimeout(_MEETING_S)
        with suppress(RankLost):
            wire.send(own)
            roll: _Roll = wire.receive(_Roll, _GREETING_BYTES * len(members))
            if roll.refusal or {hello.number for hello in roll.ranks} == set(members):
                return roll
        if self._seat.secret:  # so this command started the first rank, and will hear why
            raise wire.lost()
        raise SetupError(
            f"{self.me.name} got no answer from the first rank, which has ended or is not at "
            "--data-parallel-address and --data-parallel-rpc-port."
        )

    def _accept(
        self, listeners: Sequence[socket.socket], kind: type, secret: str, awaited: str
    ) -> tuple[socket.socket, Any]:
        """The next connection that starts with a message of that kind, which has the secret."""
        while ready := readable(listeners, self._deadline_s - time.monotonic()):
            connection, _ = ready[0].accept()
            connection.settimeout(_GREETING_S)
            with suppress(RankLost):
                message = Wire(connection, "").receive(kind, _GREETING_BYTES)
                if secrets.compare_digest(message.secret.encode(), secret.encode()):
                    return tuned(connection), message
            connection.close()
        raise SetupError(f"{self.me.name} waited {_MEETING_S:.0f} s for {awaited}, in vain.")


def _open(address: str | tuple[str, int]) -> socket.socket:
    if isinstance(address, str):
        return socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    try:
        return listen(*address)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise SetupError(
            "The ranks cannot meet at {}:{}: ".format(*address)
            + f"{reason}. Check --data-parallel-address and --data-parallel-rpc-port."
        ) from None


def _connect(address: str | tuple[str, int]) -> socket.socket:
    if not isinstance(address, str):
        return tuned(socket.create_connection(address, _GREETING_S))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        return connection.dup()


def _digest(blueprint: Blueprint) -> str:
    layout = replace(blueprint.ranks, replica=0, stage=0, shard=0, remote=False)
    types = blueprint.device, blueprint.dtype, blueprint.quantization
    agreed = blueprint.config, layout, types, blueprint.limits.max_num_batched_tokens
    return hashlib.sha256(msgspec.json.encode(agreed, order="sorted")).hexdigest()
