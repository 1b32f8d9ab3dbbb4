"""Starts and ends the engine's process, from the front end's."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from brim.engine.messages import RECEIVE_BYTES, Event, Failed, Loading, Start, Unframer, frame
from brim.errors import EngineError, SetupError


class EngineProcess:
    """Make one early: it does its imports while it waits for `start`. It ends with its parent."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "brim.engine.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches only the front end
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's threads are never used
            )
        self.pid = self._process.pid

    def start(self, start: Start) -> None:
        self.socket.sendall(frame(start))

    def wait_ready(self, progress: Callable[[int, int], None]) -> None:
        unframer: Unframer[Event] = Unframer(Event)
        with contextlib.suppress(ConnectionResetError):
            while data := self.socket.recv(RECEIVE_BYTES):
                for event in unframer.feed(data):
                    if isinstance(event, Failed):
                        raise (SetupError if event.expected else EngineError)(event.message)
                    if not isinstance(event, Loading):
                        return
                    progress(event.done, event.total)
        status = self._process.wait()
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        raise EngineError(f"the engine's process was ended {how} while it loaded the model")

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
                os.killpg(self.pid, signal.SIGKILL)
        with self._process:  # closes its input and waits
            self.socket.close()
