"""Ranks on a Ray cluster. An actor only starts and watches a worker; no step passes through Ray."""

import logging
import os
import socket
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from brim.cluster.wire import listen, tuned
from brim.engine.process import EngineProcess
from brim.errors import SetupError

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise SetupError(
        "To place ranks with Ray, install brim with its cluster extra on every node (in the "
        "checkout: pip install '.[cluster]')."
    ) from None

_ray: Any = ray
_PATIENCE_S = 60.0  # an autoscaler may have to bring a node up


class _Keeper:
    """The actor."""

    def open(self) -> tuple[str, int, int]:
        """This node's address, the port for the front end, and one kept for a meeting."""
        host = _ray.util.get_node_ip_address()
        self._listener = listen(host)
        # Bound but not listening: Linux gives its port to nobody, and lets the worker bind it too.
        self._spare = socket.socket(self._listener.family)
        self._spare.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._spare.bind((host, 0))
        return host, self._listener.getsockname()[1], self._spare.getsockname()[1]

    def keep(self, front_end: tuple[str, int], silence_s: float, step_s: float) -> str:
        """Run a worker, and in the end say what became of it."""
        with self._listener:
            while (accepted := self._listener.accept())[1][:2] != front_end:
                accepted[0].close()
        process = EngineProcess(tuned(accepted[0]))
        process.watch(silence_s, step_s)
        return process.fate(wait_s=None)


class RemoteProcess:
    """Stands for an `EngineProcess` on some node."""

    def __init__(self, group: Any, actor: Any, host: str, port: int, spare_port: int) -> None:
        self._group, self._actor, self.host, self.spare_port = group, actor, host, spare_port
        self.socket = tuned(socket.create_connection((host, port), _PATIENCE_S))

    def watch(self, silence_s: float, step_s: float) -> None:
        kept = self._actor.keep.remote(self.socket.getsockname()[:2], silence_s, step_s)
        self._fate: Future[str] = kept.future()
        self._fate.add_done_callback(self._hang_up)

    def _hang_up(self, fate: Future[str]) -> None:
        """A node that has vanished closes no connection."""
        with suppress(OSError):
            if fate.exception():
                self.socket.shutdown(socket.SHUT_RDWR)

    def fate(self) -> str:
        with suppress(ray.exceptions.RayError, TimeoutError):
            return f"{self._fate.result(2)} on {self.host}"
        return f"was lost with its Ray actor on {self.host}"

    def close(self) -> None:
        self.socket.close()
        if _ray.is_initialized():  # if not, Ray has ended the actors itself
            _ray.util.remove_placement_group(self._group)


def place(count: int, needs: dict[str, int]) -> list[RemoteProcess]:
    """On as few nodes as can be, and in the nodes' order, so that neighbouring ranks share one."""
    if not _ray.is_initialized():
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            _ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.ERROR)
        except ConnectionError:
            raise SetupError(
                "No Ray cluster answers. Start one with `ray start`, or set RAY_ADDRESS."
            ) from None
    group = _ray.util.placement_group([needs] * count, strategy="PACK")
    try:
        if not group.wait(_PATIENCE_S):
            ((kind, each),) = needs.items()
            raise SetupError(
                f"{count} ranks need {each} {kind} each, and the Ray cluster has "
                f"{_ray.available_resources().get(kind, 0):g} free. Add nodes, or use fewer ranks."
            )
        keeper = _ray.remote(num_cpus=needs.get("CPU", 0), num_gpus=needs.get("GPU", 0))(_Keeper)
        strategies = (PlacementGroupSchedulingStrategy(group, index) for index in range(count))
        actors = [keeper.options(scheduling_strategy=each).remote() for each in strategies]
        addresses = _ray.get([actor.open.remote() for actor in actors], timeout=_PATIENCE_S)
        processes = [RemoteProcess(group, a, *at) for a, at in zip(actors, addresses, strict=True)]
    except BaseException as error:
        _ray.util.remove_placement_group(group)
        if isinstance(error, ray.exceptions.RayError | OSError):
            raise SetupError(f"Ray could not start the ranks: {error}") from None
        raise
    return sorted(processes, key=lambda process: process.host)
