"""The engine's own process: it loads the model, then steps for as long as there is work."""

import gc
import os
import signal
import socket
import sys
import threading
import traceback

from brim.engine.build import build
from brim.engine.core import Engine
from brim.engine.messages import (
    RECEIVE_BYTES,
    Abort,
    Command,
    Event,
    Failed,
    Loading,
    Ready,
    Start,
    Submit,
    Unframer,
    frame,
)
from brim.errors import EngineError, SetupError
from brim.ops.backend import Backend
from brim.weights.source import open_source


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unframer: Unframer[Command] = Unframer(Command)

    def send(self, event: Event) -> None:
        self._connection.sendall(frame(event))

    def receive(self, wait: bool) -> list[Command]:
        """All commands that have arrived, after sleeping until there is one if told to wait."""
        commands: list[Command] = []
        while True:
            flags = 0 if wait and not commands else socket.MSG_DONTWAIT
            try:
                data = self._connection.recv(RECEIVE_BYTES, flags)
            except BlockingIOError:
                return commands
            if not data:
                raise ConnectionResetError
            commands += self._unframer.feed(data)


def _start(start: Start, link: _Link) -> Engine:
    recording, arena = build(start.blueprint)
    source = open_source(start.folder, start.blueprint.config, start.seed)
    backend: Backend
    if start.blueprint.device == "cuda":
        from brim.ops.cuda.backend import CudaBackend

        backend = CudaBackend(recording, arena, start.blocks, start.enforce_eager)
    else:
        from brim.ops.cpu.backend import CpuBackend

        backend = CpuBackend(recording, arena, start.blocks)
    backend.load(source, lambda done, total: link.send(Loading(done, total)))
    return Engine(backend, recording, start.blocks, start.prefix_caching, start.seed)


def _serve(link: _Link) -> None:
    (start,) = link.receive(wait=True)
    assert isinstance(start, Start)
    engine = _start(start, link)
    gc.freeze()
    link.send(Ready())
    while True:
        for command in link.receive(wait=not engine.busy):
            if isinstance(command, Submit):
                engine.submit(command)
            elif isinstance(command, Abort):
                engine.abort(command)
        link.send(engine.step())


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, however it ends. A compiler goes too."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front end drains, then ends this process
    threading.Thread(target=_end_with_parent, daemon=True).start()
    link = _Link(socket.socket(fileno=int(sys.argv[1])))
    try:
        _serve(link)
    except (BrokenPipeError, ConnectionResetError):
        pass
    except (SetupError, EngineError) as error:
        link.send(Failed(str(error), expected=isinstance(error, SetupError)))
    except Exception as error:
        traceback.print_exc()
        link.send(Failed(f"the engine failed: {error!r}"))
    os._exit(1)  # compute threads may still be running native code


if __name__ == "__main__":
    main()
