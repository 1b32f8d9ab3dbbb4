"""How many ranks there are, which one this is, and how things are dealt out among them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from brim.ops.buffers import ceil_div

Axis: TypeAlias = Literal["replica", "stage", "shard"]


@dataclass(frozen=True)
class Ranks:
    """Replicas of a pipeline of stages, each stage cut into shards. A rank is one shard."""

    replicas: int = 1
    stages: int = 1
    shards: int = 1
    whole_experts: bool = False  # whether experts are dealt out, over the replicas too
    remote: bool = False  # whether some ranks may be on other machines
    replica: int = 0
    stage: int = 0
    shard: int = 0

    @property
    def number(self) -> int:
        return (self.replica * self.stages + self.stage) * self.shards + self.shard

    @property
    def name(self) -> str:
        return f"rank {self.number}"

    @property
    def leader(self) -> "Ranks":
        """The rank that schedules for this replica. It is one of those that sample."""
        return replace(self, stage=self.stages - 1, shard=0)

    @property
    def pools(self) -> bool:
        """Whether replicas send their tokens to each other's experts."""
        return self.whole_experts and self.replicas > 1

    @property
    def alone(self) -> bool:
        """Whether this rank holds the whole model."""
        return self.stages == self.shards == 1 and not self.pools

    def along(self, axis: Axis) -> list["Ranks"]:
        """This rank and those that differ from it on that axis alone, in order."""
        count: int = getattr(self, f"{axis}s")
        places: list[dict[str, Any]] = [{axis: index} for index in range(count)]
        return [replace(self, **place) for place in places]

    def team(self) -> list["Ranks"]:
        """All the ranks of this replica."""
        return [rank for stage in self.along("stage") for rank in stage.along("shard")]


def deal(count: int, hands: int, unit: int = 1) -> list[range]:
    """Runs of whole units that are as equal as can be. The first is never shorter than another."""
    each, spare = divmod(ceil_div(count, unit), hands)
    cuts = [min((each * hand + min(hand, spare)) * unit, count) for hand in range(hands + 1)]
    return list(map(range, cuts, cuts[1:]))


def deal_columns(width: int, hands: int, unit: int = 64, least: int = 1) -> list[range]:
    """Kernels like wide units, but they are halved while a rank would get over 9/8 of its due."""
    while True:
        runs = deal(width, hands, unit)
        if (runs[-1] and 8 * hands * len(runs[0]) <= 9 * width) or unit % (2 * least):
            return runs
        unit //= 2
