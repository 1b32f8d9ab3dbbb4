"""How another thread hands work to the engine's, and wakes it if it sleeps."""

import socket
import weakref
from collections import deque
from collections.abc import Callable


class Bell:
    """Readable, for `select`, while there are errands. A busy engine pays no system call for it."""

    def __init__(self) -> None:
        self._errands: deque[Callable[[], None]] = deque()
        self._heard, self._rung = socket.socketpair()
        for end in self._heard, self._rung:
            weakref.finalize(self, end.close)

    def fileno(self) -> int:
        return self._heard.fileno()

    def ring(self, errand: Callable[[], None]) -> None:
        """From any thread: have `errand` called before the next step."""
        self._errands.append(errand)
        self._rung.sendall(b"!")

    def answer(self) -> None:
        while self._errands:
            self._heard.recv(1)
            self._errands.popleft()()
