"""Threads that replay tables of kernel calls, with no Python and no GIL between the calls."""

import threading
from collections.abc import Sequence

import numpy as np

from brim.ops.cpu.calls import AWAKE, CLAIM_PITCH, CLAIMED, Call, Work
from brim.ops.cpu.library import Library, words_of

_NO_TABLE = np.zeros(0, np.int64)
ANY_WORK = Work(_NO_TABLE, _NO_TABLE, 0)  # stands for the loop's kernel when compiling


class Table:
    """Pairs of addresses, a kernel's and its record's. It keeps alive all that they point to."""

    def __init__(self, library: Library, calls: Sequence[Call]) -> None:
        self.calls = calls
        self._records = [np.frombuffer(words_of(call), np.int64) for call in calls]
        records = [record.ctypes.data for record in self._records]
        self.rows = np.array([library.addresses(calls), records], np.int64).T.copy()


class Pool:
    """The caller is thread 0. The others spin from the first `run` until `rest`, then sleep."""

    def __init__(self, library: Library, threads: int) -> None:
        self._threads = threads
        self._control = np.zeros(CLAIMED + threads * CLAIM_PITCH, np.int64)
        self._work = library.function(ANY_WORK)
        self._wake = threading.Event()
        for thread in range(1, threads):
            threading.Thread(target=self._follow, args=(thread,), daemon=True).start()

    def _follow(self, thread: int) -> None:
        record = words_of(Work(self._control, _NO_TABLE, 0))
        while self._wake.wait():
            self._work(record, thread, self._threads)

    def run(self, table: Table) -> None:
        if not self._wake.is_set():
            self._control[AWAKE] = 1
            self._wake.set()
        self._work(words_of(Work(self._control, table.rows, len(table.rows))), 0, self._threads)

    def rest(self) -> None:
        self._wake.clear()
        self._control[AWAKE] = 0
