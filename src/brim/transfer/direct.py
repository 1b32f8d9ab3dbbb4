"""Pulls with NIXL, which reads the producer's memory and writes the consumer's with no staging."""

import contextlib
import secrets
import threading
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from brim.transfer.cache import Cache, Map, paired
from brim.transfer.wire import Exposed

_BATCH_BYTES = 256 << 20  # nothing is copied, so this only bounds the lists of addresses
_POLL_S = 0.0002  # NIXL has no call that waits
_MOST_PEERS = 64


class Direct:
    def __init__(self, cache: Cache) -> None:
        nixl: Any = import_module("nixl_cu12")
        self._cache, memory = cache, cache.share.cache
        self._kind = "VRAM" if getattr(memory, "is_cuda", False) else "DRAM"
        self._address = memory.ctypes.data if cache.share.on_host else memory.data_ptr()
        errors = (kind for name, kind in vars(nixl._bindings).items() if name.endswith("Error"))
        self._errors: tuple[type[Exception], ...] = TimeoutError, *errors  # they share no base
        # The public options give a progress thread that spins while idle, or none at all.
        name, config = secrets.token_hex(8), nixl._bindings.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        self._agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
        self._agent.agent = nixl._bindings.nixlAgent(name, config)
        self._agent.create_backend("UCX")
        self._agent.register_memory([(self._address, len(memory), 0, "")], self._kind)
        self._description: bytes = self._agent.get_agent_metadata()
        self._peers: dict[bytes, str] = {}
        self._turn = threading.Lock()

    def expose(self, blocks: Sequence[int]) -> Exposed:
        geometry, offsets = self._cache.share.geometry, self._cache.map.offsets.tolist()
        sizes = geometry.block_bytes, geometry.block_units
        return Exposed(self._description, self._address, *sizes, offsets, list(blocks))

    def read(self, lease: Exposed, blocks: Sequence[int], units: range, timeout_s: float) -> None:
        ours = self._cache.map
        held = len(lease.blocks) * lease.block_units
        if len(lease.offsets) != len(ours.offsets) or held < units.stop:
            raise ConnectionError("it described its blocks wrongly")
        theirs = Map(lease.block_bytes, lease.block_units, lease.offsets, ours.sizes.tolist())
        their_table = np.array(lease.blocks, np.int64)
        with self._turn:
            try:
                for table, batch in self._cache.batches(blocks, units, _BATCH_BYTES):
                    here = self._address + ours.starts(table, batch)
                    there = lease.address + theirs.starts(their_table, batch)
                    self._copy(self._peer(lease.agent), paired(here, there, ours.sizes), timeout_s)
            except self._errors as error:
                self._disconnect(lease.agent)  # so that nothing more lands in the blocks
                raise (
                    error
                    if isinstance(error, TimeoutError)
                    else ConnectionError(f"NIXL gave {type(error).__name__}")
                ) from None

    def _copy(self, peer: str, sides: Sequence[list[tuple[int, int]]], timeout_s: float) -> None:
        agent, deadline_s = self._agent, time.monotonic() + timeout_s
        lists = [agent.get_xfer_descs([(*r, 0) for r in side], self._kind) for side in sides]
        handle = agent.initialize_xfer("READ", *lists, peer)
        try:
            state = agent.transfer(handle)
            while state == "PROC":
                if time.monotonic() > deadline_s:
                    raise TimeoutError("timed out")
                time.sleep(_POLL_S)
                state = agent.check_xfer_state(handle)
        finally:
            agent.release_xfer_handle(handle)
        if state != "DONE":
            raise ConnectionError("NIXL could not read the blocks")

    def _peer(self, description: bytes) -> str:
        if description not in self._peers:
            if len(self._peers) == _MOST_PEERS:
                self._disconnect(next(iter(self._peers)))
            self._peers[description] = self._agent.add_remote_agent(description)
        return self._peers[description]

    def _disconnect(self, description: bytes) -> None:
        if name := self._peers.pop(description, None):
            with contextlib.suppress(*self._errors):  # NIXL may have dropped it already
                self._agent.remove_remote_agent(name)
