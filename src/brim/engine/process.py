"""Starts, watches and ends a worker: the process of one rank."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

# How a worker answers its watcher. Any other byte is a count of its progress.
LOADING, IDLE = 0, 1
_ASKS = 5  # within the shorter limit


class EngineProcess:
    """Make one early: it does its imports while it waits for a command. It ends with its parent.

    The worker speaks on `link` if that is given, and otherwise to `socket`.
    """

    def __init__(self, link: socket.socket | None = None) -> None:
        self.socket, spare = socket.socketpair()
        self._pulse, stdin = socket.socketpair()
        theirs = link or spare
        with spare, stdin, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "brim.engine.worker", str(theirs.fileno())],
                stdin=stdin.fileno(),
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches only the front end
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's threads are never used
            )
        self._closed = threading.Event()
        self._stall = ""

    def watch(self, silence_s: float, step_s: float) -> None:
        """From now on, end the worker if it is silent, or a step makes no progress, so long."""
        threading.Thread(target=self._watch, args=(silence_s, step_s), daemon=True).start()

    def _watch(self, silence_s: float, step_s: float) -> None:
        """Counts its own turns, not the clock's time, which runs on while a machine is paused."""
        turn_s, state, silent_s, stuck_s = min(silence_s, step_s) / _ASKS, LOADING, 0.0, 0.0
        with contextlib.suppress(OSError):  # it has ended
            while not self._stall:
                self._pulse.send(b"?")
                if self._closed.wait(turn_s):
                    return
                silent_s += turn_s
                with contextlib.suppress(BlockingIOError):
                    answers = self._pulse.recv(4096, socket.MSG_DONTWAIT) or bytes([state])
                    stuck_s = stuck_s + silent_s if IDLE < state == answers[-1] else 0.0
                    state, silent_s = answers[-1], 0.0
                # An import can keep the GIL for a long time.
                if silent_s >= (max(silence_s, step_s) if state == LOADING else silence_s):
                    self._stall = f"stalled, and was silent for {silent_s:g} s (--rank-timeout)"
                elif stuck_s >= step_s:
                    self._stall = (
                        f"stalled, with no progress for {step_s:g} s in one step (--step-timeout)"
                    )
            self._kill()

    def fate(self, wait_s: float | None = 1) -> str:
        """Once its link has closed: what became of it, as in "The engine ..."."""
        try:
            status = self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        return self._stall or f"was ended {how}"

    def _kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._closed.set()
        self._kill()
        with self.socket, self._pulse:
            self._process.wait()
