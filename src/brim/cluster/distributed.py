"""Groups on torch.distributed: Gloo between machines' CPUs, and NCCL between GPUs.

Each group stands alone, with a store of its own, so there is no default group to set up.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from msgspec import Struct

from brim.cluster.groups import Group
from brim.cluster.sizes import GPU_SLOT_BYTES
from brim.cluster.wire import RankLost, Wire, listen

_dist: Any = torch.distributed  # its annotations lack the back ends
_PATIENCE = timedelta(days=1)  # the parent watches for stalls, with the user's limits


class _Store(Struct):
    host: str
    port: int


def _store(index: int, wires: Sequence[Wire], host: str) -> Any:
    if index:
        address = wires[0].receive(_Store)
        return _dist.TCPStore(address.host, address.port)
    listener = listen(host)  # by itself, a store would listen on every interface
    port = listener.getsockname()[1]
    store = _dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    for wire in wires:
        wire.send(_Store(host, port))
    return store


class GlooGroup(Group):
    device = "cpu"

    def __init__(self, index: int, wires: Sequence[Wire], host: str) -> None:
        super().__init__(len(wires) + 1, index)
        self._peers = " or ".join(wire.peer for wire in wires)
        self._backend = self._connect(_store(index, wires, host), host)
        self._slots: torch.Tensor | None = None  # this rank's, then everyone's

    def _connect(self, store: Any, host: str) -> Any:
        torch.set_num_threads(1)
        options = _dist.ProcessGroupGloo._Options()
        options._devices = [_dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = _PATIENCE
        return _dist.ProcessGroupGloo(store, self.index, self.size, options)

    def _wait(self, work: Any) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            raise RankLost(f"it lost {self._peers}: {error}") from None

    def exchange(self, own: Any, width: int) -> Any:
        tensor, shape = torch.as_tensor(own), (1 + self.size, len(own), width)
        if self._slots is None:
            size = shape[0] * self.slot_bytes
            self._slots = torch.empty(size, dtype=torch.uint8, device=self.device)
        slots = self._slots.view(tensor.dtype)[: shape[0] * len(own) * width].view(shape)
        slots[0, :, : own.shape[1]] = tensor
        self._wait(self._backend._allgather_base(slots[1:], slots[:1]))
        return slots[1:] if tensor is own else slots[1:].numpy()


class NcclGroup(GlooGroup):
    """Its calls are queued on the current stream, and the order of its sums is NCCL's."""

    device, slot_bytes = "cuda", GPU_SLOT_BYTES

    def _connect(self, store: Any, host: str) -> Any:
        # By default NCCL takes an algorithm's buffers at its first use, in the middle of serving,
        # and on machines with NVSwitch takes more for multicast than the plan allows.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        if host == "127.0.0.1":  # By itself NCCL listens on an interface that others can reach.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = _dist.ProcessGroupNCCL.Options()
        options._timeout = _PATIENCE
        return _dist.ProcessGroupNCCL(store, self.index, self.size, options)

    def sum(self, x: Any) -> None:
        self._wait(self._backend.allreduce([x]))

    def gather(self, pooled: Any) -> None:
        self._wait(self._backend._allgather_base(pooled, self.run(pooled, self.index)))

    def reduce(self, pooled: Any) -> None:
        self._wait(self._backend._reduce_scatter_base(self.run(pooled, self.index), pooled))

    def hand_over(self, x: Any) -> None:
        self._wait(self._backend.recv([x], 0, 0) if self.index else self._backend.send([x], 1, 0))
