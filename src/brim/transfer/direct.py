"""Pulls with NIXL, which reads the producer's memory and writes the consumer's with no staging."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from brim.errors import SetupError
from brim.transfer.cache import Map, Stretch, paired
from brim.transfer.shares import Ranges, Share
from brim.transfer.wire import Exposed, Placed, Unfinished

_BATCH_BYTES = 256 << 20  # nothing is copied, so this only bounds the lists of addresses
_POLL_S = 0.0002  # NIXL has no call that waits
_MOST_PEERS = 64


def _placed(stretch: Stretch) -> Placed:
    at = stretch.stream.map
    tables = at.offsets.tolist(), stretch.blocks.tolist()
    return Placed(at.block_bytes, at.block_units, *tables, stretch.units.start)


def _matches(theirs: Placed, ours: Stretch) -> bool:
    held = len(theirs.blocks) * theirs.block_units - theirs.first
    return len(theirs.offsets) == len(ours.stream.map.offsets) and held >= len(ours.units)


class Direct:
    def __init__(self, share: Share) -> None:
        memory, self._torch = share.cache, None if share.on_host else import_module("torch")
        # Each build of NIXL needs one major version of CUDA's runtime, which torch brings.
        build = "nixl_cu" + (self._torch.version.cuda.partition(".")[0] if self._torch else "12")
        try:
            nixl: Any = import_module(build)
        except ImportError as error:
            raise SetupError(f"NIXL does not load: {error}. Install brim[nixl].") from None
        self._kind = "DRAM" if share.on_host else "VRAM"
        self._address = memory.ctypes.data if share.on_host else memory.data_ptr()
        errors = (kind for name, kind in vars(nixl._bindings).items() if name.endswith("Error"))
        self._errors: tuple[type[Exception], ...] = tuple(errors)  # they share no base
        # The public options give a progress thread that spins while idle, or none at all.
        name, config = secrets.token_hex(8), nixl._bindings.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        self._agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
        self._agent.agent = nixl._bindings.nixlAgent(name, config)
        self._agent.create_backend("UCX")
        self._agent.register_memory([(self._address, len(memory), 0, "")], self._kind)
        self._description: bytes = self._agent.get_agent_metadata()
        self._peers: dict[bytes, str] = {}
        self._unfinished: dict[Any, bytes] = {}  # reads that have timed out, and from whom
        self._turn = threading.Lock()

    def expose(self, stretches: Sequence[Stretch]) -> Exposed:
        return Exposed(self._description, self._address, list(map(_placed, stretches)))

    def read(self, lease: Exposed, stretches: Sequence[Stretch], timeout_s: float) -> None:
        if len(lease.stretches) != len(stretches) or not all(
            map(_matches, lease.stretches, stretches)
        ):
            raise ConnectionError("it described its blocks wrongly")
        if self._torch:  # UCX does without NVLink if it connects from a thread with no context.
            self._torch.cuda.set_device(0)
        with self._turn:
            try:
                for sides in self._batches(lease, stretches):
                    self._copy(lease.agent, sides, timeout_s)
            except self._errors as error:
                self._disconnect(lease.agent)
                raise ConnectionError(f"NIXL gave {type(error).__name__}") from None

    def _batches(
        self, lease: Exposed, stretches: Sequence[Stretch]
    ) -> Iterator[tuple[Ranges, Ranges]]:
        """Addresses here, and there."""
        for placed, stretch in zip(lease.stretches, stretches, strict=True):
            ours, shift = stretch.stream.map, placed.first - stretch.units.start
            theirs = Map(placed.block_bytes, placed.block_units, placed.offsets, list(ours.sizes))
            blocks = np.array(placed.blocks, np.int64)
            for batch in stretch.batches(_BATCH_BYTES):
                here = ours.starts(batch.blocks, batch.units)
                there = theirs.starts(
                    blocks, range(batch.units.start + shift, batch.units.stop + shift)
                )
                yield paired(self._address + here, lease.address + there, ours.sizes)

    def _copy(self, source: bytes, sides: Sequence[Ranges], timeout_s: float) -> None:
        agent, deadline_s = self._agent, time.monotonic() + timeout_s
        lists = [agent.get_xfer_descs([(*r, 0) for r in side], self._kind) for side in sides]
        handle = agent.initialize_xfer("READ", *lists, self._peer(source))
        try:
            self._await(handle, source, deadline_s)
        finally:
            if handle not in self._unfinished:
                agent.release_xfer_handle(handle)

    def _await(self, handle: Any, source: bytes, deadline_s: float) -> None:
        state = self._agent.transfer(handle)
        while state == "PROC":
            if time.monotonic() > deadline_s:
                # Neither releasing the handle nor dropping the peer stops its bytes from landing.
                self._unfinished[handle] = source
                raise Unfinished(partial(self._has_ended, handle))
            time.sleep(_POLL_S)
            state = self._agent.check_xfer_state(handle)
        if state != "DONE":
            raise ConnectionError("NIXL could not read the blocks")

    def _has_ended(self, handle: Any) -> bool:
        with self._turn:
            with contextlib.suppress(*self._errors):
                if self._agent.check_xfer_state(handle) == "PROC":
                    return False
            del self._unfinished[handle]
            with contextlib.suppress(*self._errors):
                self._agent.release_xfer_handle(handle)
            return True

    def _peer(self, description: bytes) -> str:
        if description not in self._peers:
            if len(self._peers) >= _MOST_PEERS:
                self._disconnect(next(iter(self._peers)))
            self._peers[description] = self._agent.add_remote_agent(description)
        return self._peers[description]

    def _disconnect(self, description: bytes) -> None:
        awaited = description in self._unfinished.values()
        if not awaited and (name := self._peers.pop(description, None)):
            with contextlib.suppress(*self._errors):  # NIXL may have dropped it already
                self._agent.remove_remote_agent(name)
