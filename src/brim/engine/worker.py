"""A rank's own process: it loads its share of the model, then steps while there is work."""

import gc
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import cycle
from typing import Any

from msgspec.structs import replace

from brim.cluster.collectives import Collectives
from brim.cluster.mesh import Mesh
from brim.cluster.seat import Seat
from brim.cluster.team import Leader, Wires, follow, try_adapter
from brim.cluster.wire import RankLost, Wire, readable
from brim.engine.build import build
from brim.engine.core import Engine
from brim.engine.draws import mix
from brim.engine.framing import RECEIVE_BYTES, Unframer, frame
from brim.engine.messages import (
    AdapterLoaded,
    Command,
    Event,
    Failed,
    LoadAdapter,
    Loading,
    Ready,
    Start,
)
from brim.engine.process import IDLE, LOADING
from brim.errors import EngineError, SetupError
from brim.ops.arena import Arena
from brim.ops.backend import Arrays, Backend, Communicate
from brim.ops.program import Program
from brim.ops.recorder import Recording
from brim.ops.sharding import Shard
from brim.weights.source import open_source

_DEFERENCE_S = 0.5  # a rank that has lost another lets the other's own error be heard first


class _Link:
    """To the front end."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.state = LOADING
        self._counts = cycle(range(IDLE + 1, 256))
        self._unframer: Unframer[Command] = Unframer(Command)

    def send(self, event: Event) -> None:
        self.connection.sendall(frame(event))

    def progressed(self) -> None:
        self.state = next(self._counts)

    def ready(self) -> None:
        gc.freeze()
        self.state = IDLE
        os.write(0, bytes([IDLE]))  # unasked, so that the shorter limit on silence holds at once
        self.send(Ready())

    def receive(self) -> list[Command]:
        """All commands that have arrived."""
        commands: list[Command] = []
        with suppress(BlockingIOError):
            while data := self.connection.recv(RECEIVE_BYTES, socket.MSG_DONTWAIT):
                commands += self._unframer.feed(data)
            raise ConnectionResetError
        return commands

    def answer_parent(self) -> None:
        """It holds the other end of standard input, however it ends. A compiler goes too."""
        with suppress(OSError):
            while os.read(0, 4096):
                os.write(0, bytes([self.state]))
        os.killpg(os.getpid(), signal.SIGKILL)


class _Watched:
    """A back end whose every run counts as progress: a large picture is one step of many runs."""

    def __init__(self, backend: Backend, link: _Link) -> None:
        self._backend, self._link = backend, link

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def run(self, program: Program, inputs: Arrays) -> Callable[[], Arrays]:
        self._link.progressed()
        return self._backend.run(program, inputs)


def _backend(start: Start, recording: Recording, arena: Arena, talk: Communicate) -> Backend:
    if start.blueprint.device == "cuda":
        from brim.ops.cuda.backend import CudaBackend

        return CudaBackend(recording, arena, start.blocks, start.enforce_eager, communicate=talk)
    from brim.ops.cpu.backend import CpuBackend

    return CpuBackend(recording, arena, start.blocks, talk)


def _work(link: _Link) -> None:
    wire = Wire(link.connection, "the front end")
    seat: Seat = wire.receive(Seat)
    start: Start = wire.receive(Start)
    if seat.cores:
        os.sched_setaffinity(0, seat.cores)
    if seat.cards:
        os.environ["CUDA_VISIBLE_DEVICES"] = seat.cards
    blueprint, me = start.blueprint, start.blueprint.ranks
    recording, arena = build(blueprint)
    source = open_source(start.folder, blueprint.config, start.seed)
    collectives = Collectives(blueprint.device)
    backend = _backend(start, recording, arena, collectives)
    backend.load(source, lambda done, total: link.send(Loading(done, total)))
    if start.claim_cache:
        backend.cache[arena.size_bytes(0) :: mmap.PAGESIZE] = 0

    shard = recording if isinstance(recording, Shard) else None
    share = None
    if start.transfer:
        from brim.transfer.engine import SplitEngine
        from brim.transfer.shares import Share, offer

        share = Share(recording, arena, backend.cache)

    leader, wires = None, Wires()
    if shard:
        with closing(Mesh(blueprint, seat)) as mesh:
            collectives.connect(mesh)
            wires = Wires.connect(mesh, pooled=bool(shard.pooled), caches=bool(share))
        if me != me.leader:
            if share:
                offer(share, wires.caches[0].socket)
            link.ready()
            return follow(backend, shard, wires.runs[0])
        backend = leader = Leader(
            backend, shard, me.stages, wires.runs, wires.partners, link.progressed
        )
    backend = _Watched(backend, link)

    if me.replica:  # or requests that bring no seed would get the same one on every replica
        start = replace(start, seed=mix(start.seed, me.replica))
    engine: Engine
    if share:
        engine = SplitEngine(backend, recording, start, share, [w.socket for w in wires.caches])
    else:
        engine = Engine(
            backend,
            recording,
            start.blocks,
            start.prefix_caching,
            start.seed,
            me.stages,
            blueprint.speculation,
        )
    link.ready()
    try:
        _lead(link, engine, leader, partial(try_adapter, backend, recording))
    except (BrokenPipeError, ConnectionResetError):
        link.state = IDLE
        if leader:
            leader.leave()


def _lead(
    link: _Link, engine: Engine, leader: Leader | None, load: Callable[[LoadAdapter], str]
) -> None:
    wakers: list[Any] = [link.connection, engine.bell, *(leader.partners.wires if leader else ())]
    while True:
        link.state = IDLE
        woken = [] if engine.busy else readable(wakers)
        link.progressed()
        for command in link.receive():
            if isinstance(command, LoadAdapter):
                error = load(command) or (leader.share_adapter(command) if leader else "")
                link.send(AdapterLoaded(command.slot, error))
                engine.busy = True  # so that it puts the back end to rest
            else:
                engine.take(command)
        if engine.busy or engine.bell in woken:
            report = engine.step()
            link.state = IDLE  # a front end that is slow to read is no stall
            link.send(report)
        if leader:
            link.progressed()
            leader.lend_experts()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front end drains, then ends this process
    link = _Link(socket.socket(fileno=int(sys.argv[1])))
    threading.Thread(target=link.answer_parent, daemon=True).start()
    with suppress(BrokenPipeError, ConnectionResetError):
        try:
            _work(link)
        except (SetupError, EngineError) as error:
            time.sleep(_DEFERENCE_S * isinstance(error, RankLost))
            link.send(Failed(str(error), expected=isinstance(error, SetupError)))
        except Exception as error:
            if not isinstance(error, ConnectionError):
                traceback.print_exc()
            link.send(Failed(repr(error)))
    os._exit(1)  # compute threads may still be running native code


if __name__ == "__main__":
    main()
