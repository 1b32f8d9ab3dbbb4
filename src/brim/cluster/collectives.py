"""Carries out a rank's `Collective` ops. brim.ops.sharding says what each kind means."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from brim.cluster.groups import Group, SharedGroup
from brim.cluster.mesh import Mesh
from brim.ops.opset import Collective
from brim.ops.ranks import Ranks

_NO_EXPERT = -1


class Collectives:
    """A back end's `Communicate`. It must `connect` before the first step."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._groups: dict[str, Group] = {}

    def connect(self, mesh: Mesh) -> None:
        """Returns once the others have connected too, and all that a step will use is set up."""
        me, stages = mesh.me, mesh.me.along("stage")
        circles = {
            "shards": me.along("shard"),
            "replicas": me.along("replica") if me.pools else [me],
            "receive": stages[max(me.stage - 1, 0) : me.stage + 1],
            "send": stages[me.stage : me.stage + 2],
        }
        for name, members in circles.items():
            if len(members) > 1:
                group = self._groups[name] = self._group(mesh, members)
                sample = self._zeros()
                if name in ("receive", "send"):
                    group.hand_over(sample)
                else:
                    group.sum(sample)

    def _group(self, mesh: Mesh, members: list[Ranks]) -> Group:
        index = members.index(mesh.me)
        wires = [mesh.wire(rank, "group") for rank in members if rank != mesh.me]
        if self._device == "cpu" and all(map(mesh.is_near, members)):
            return SharedGroup(index, wires)
        from brim.cluster.distributed import GlooGroup, NcclGroup

        return (GlooGroup if self._device == "cpu" else NcclGroup)(index, wires, mesh.host)

    def _zeros(self) -> Any:
        if self._device == "cpu":
            return np.zeros((1, 1), np.float32)
        import torch

        return torch.zeros((1, 1), device=self._device)

    def __call__(self, op: Collective, views: Sequence[Any]) -> None:
        match op.kind:
            case "sum":
                self._groups["shards"].sum(*views)
            case "join":
                self._groups["shards"].join(*views)
            case "send" | "receive":
                self._groups[op.kind].hand_over(*views)
            case "pool":
                self._pool(views[:3], views[3:])
            case _:
                self._unpool(*views, add=op.kind == "unpool_add")

    def _pool(self, pooled: Sequence[Any], own: Sequence[Any]) -> None:
        group = self._groups["replicas"]
        runs = _, experts, _ = [group.run(each, group.index) for each in pooled]
        experts[:] = _NO_EXPERT
        for run, values in zip(runs, own, strict=False):
            run[: len(values)] = values
        for each in pooled:
            group.gather(each)

    def _unpool(self, pooled: Any, own: Any = None, *, add: bool) -> None:
        group = self._groups["replicas"]
        group.reduce(pooled)
        if own is not None and add:
            own += group.run(pooled, group.index)[: len(own)]
        elif own is not None:
            own[:] = group.run(pooled, group.index)[: len(own)]
