"""Prompts whose blocks wait for a decode server."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic

from brim.engine.store import Loan
from brim.transfer.bounds import LEASES_BYTES


@dataclass(eq=False, slots=True)
class Lease:
    prompt: bytes  # its digest
    loan: Loan
    deadline_s: float = 0.0

    @property
    def size_bytes(self) -> int:
        return 512 + sum(4 * len(blocks) for blocks in (self.loan.blocks, *self.loan.windows))


class Leases:
    """Each lease leaves once: through `take`, or else through `end`, which is told if it expired.

    Any thread may call any method.
    """

    def __init__(self, duration_s: float, end: Callable[[Lease, bool], None]) -> None:
        self._duration_s, self._end = duration_s, end
        self._open: OrderedDict[str, Lease] = OrderedDict()  # earliest deadline first
        self._size_bytes = 0
        self._lock = threading.RLock()

    def grant(self, name: str, lease: Lease) -> None:
        with self._lock:
            self.release([name])
            self._open[name] = lease
            self._size_bytes += lease.size_bytes
            self.renew([name])
            self.expire()

    def take(self, name: str) -> Lease | None:
        with self._lock:
            lease = self._open.pop(name, None)
            self._size_bytes -= lease.size_bytes if lease else 0
            return lease

    def renew(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in filter(self._open.__contains__, names):
                self._open[name].deadline_s = monotonic() + self._duration_s
                self._open.move_to_end(name)

    def release(self, names: Iterable[str], expired: bool = False) -> None:
        for lease in filter(None, map(self.take, names)):
            self._end(lease, expired)

    def expire(self) -> float:
        """End those that are due. No other can be, for as many seconds as this returns."""
        with self._lock:
            while self._open:
                name, lease = next(iter(self._open.items()))
                left_s = lease.deadline_s - monotonic()
                if left_s > 0 and self._size_bytes <= LEASES_BYTES:
                    return left_s
                self.release([name], expired=True)
        return self._duration_s
