"""How another thread hands work to the engine's, and wakes it if it sleeps."""

import os
import threading
import weakref
from collections.abc import Callable


class Bell:
    """Readable, for `select`, while there are errands. A busy engine pays no system call for it."""

    def __init__(self) -> None:
        self._errands: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self._heard, self._rung = os.pipe()
        for end in self._heard, self._rung:
            weakref.finalize(self, os.close, end).atexit = False

    def fileno(self) -> int:
        return self._heard

    def ring(self, errand: Callable[[], None] = lambda: None) -> None:
        """From any thread: have `errand` called before the next step."""
        with self._lock:
            self._errands.append(errand)
            if len(self._errands) == 1:
                os.write(self._rung, b"!")

    def answer(self) -> None:
        if self._errands:
            with self._lock:
                errands, self._errands = self._errands, []
                os.read(self._heard, 1)
            for errand in errands:
                errand()
