"""Gives each rank a process, a card or some cores, and a place to meet the others."""

import os
import platform
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from brim.cluster.fleet import Member
from brim.cluster.seat import Seat
from brim.config.options import Options
from brim.config.split import transfer_for
from brim.engine.framing import frame
from brim.engine.messages import Start
from brim.engine.process import EngineProcess
from brim.errors import SetupError
from brim.memory.admission import MIB
from brim.memory.plan import Plan, show_bytes
from brim.ops.cuda.card import Card, find_cards
from brim.ops.ranks import Ranks, deal


@dataclass(frozen=True)
class Placement:
    """Of all the ranks that one command starts. `folder` is None for random weights."""

    options: Options
    plan: Plan
    folder: str | None
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    secret: str = field(default_factory=lambda: secrets.token_hex(16))

    def start(self, replicas: range, spare: EngineProcess | None = None) -> list[Member]:
        """`spare` was spawned early, so that it has been importing meanwhile."""
        options, ranks = self.options, _ranks_of(self.options.ranks, replicas)
        if (options.local_ranks > 1 or options.ranks.pools) and platform.system() != "Linux":
            raise SetupError("Several ranks need Linux.")
        with ExitStack() as on_failure:
            members = []
            placed = self._on_ray(ranks) if options.on_ray else self._here(ranks, spare)
            for rank, (process, seat) in zip(ranks, placed, strict=True):
                on_failure.callback(process.close)
                start = self._start(rank)
                process.watch(options.rank_timeout, options.step_timeout)
                with suppress(OSError):  # if it has died, the fleet will say how
                    process.socket.sendall(frame(seat) + frame(start))
                members.append(Member(process, start))
            on_failure.pop_all()
        if spare and options.on_ray:
            spare.close()
        return members

    def _start(self, rank: Ranks) -> Start:
        options, blueprint = self.options, self.plan.blueprint
        return Start(
            structs.replace(blueprint, ranks=rank),
            self.plan.blocks,
            self.folder,
            seed=options.seed,
            prefix_caching=options.enable_prefix_caching,
            enforce_eager=options.enforce_eager,
            claim_cache=blueprint.device == "cpu" and bool(options.kv_cache_memory_bytes),
            transfer=transfer_for(options, blueprint.device, rank.replica),
        )

    def _seat(self, rank: Ranks, meeting: str | tuple[str, int], **place: Any) -> Seat:
        options = self.options
        if rank.pools and len(options.local_replicas) < rank.replicas:  # other commands come too
            return Seat((options.data_parallel_address, options.data_parallel_rpc_port), **place)
        return Seat(meeting, self.secret, **place)

    def _here(
        self, ranks: list[Ranks], spare: EngineProcess | None
    ) -> Iterator[tuple[EngineProcess, Seat]]:
        everyone = _ranks_of(self.options.ranks, self.options.local_replicas)
        places: list[dict[str, Any]] = [{}] * len(everyone)
        if self.plan.blueprint.device == "cuda":
            cards = self._cards([everyone.index(rank) for rank in ranks])
            places = [{"cards": ",".join(cards[at:] + cards[:at])} for at in range(len(cards))]
        elif len(everyone) > 1:
            shares = _cores(len(everyone))
            if len(shares[-1]) >= self.plan.blueprint.threads:
                places = [{"cores": cores} for cores in shares]
        for rank in ranks:
            meeting = f"\0brim-{self.name}-{_first(rank).number}"
            host, place = self.options.host_ip or "", places[everyone.index(rank)]
            yield spare or EngineProcess(), self._seat(rank, meeting, host=host, **place)
            spare = None

    def _cards(self, wanted: list[int]) -> list[str]:
        cards, ids, count = find_cards(), self.options.device_ids, self.options.local_ranks
        if len(cards) < max(count, max(ids, default=0) + 1):
            raise SetupError(
                f"{count} ranks need a GPU each{' from --device-ids' * bool(ids)}, and "
                f"{len(cards)} are visible. Check CUDA_VISIBLE_DEVICES and the parallel sizes."
            )
        chosen = [cards[at] for at in dict.fromkeys(ids or range(count))]
        for at in wanted:
            _check_free(chosen[at], self.plan.budget_bytes)
        return [card.uuid for card in chosen]

    def _on_ray(self, ranks: list[Ranks]) -> Iterator[tuple[Any, Seat]]:
        from brim.cluster.actors import place

        blueprint = self.plan.blueprint
        needs = {"GPU": 1} if blueprint.device == "cuda" else {"CPU": blueprint.threads}
        processes = dict(zip(ranks, place(len(ranks), needs), strict=True))
        for rank, process in processes.items():
            first = processes.get(_first(rank), process)
            yield process, self._seat(rank, (first.host, first.spare_port), host=process.host)


def _ranks_of(layout: Ranks, replicas: range) -> list[Ranks]:
    return [rank for replica in replicas for rank in replace(layout, replica=replica).team()]


def _first(rank: Ranks) -> Ranks:
    """Of the ranks that must meet this one."""
    return replace(rank, replica=0 if rank.pools else rank.replica, stage=0, shard=0)


def _check_free(card: Card, budget_bytes: int) -> None:
    if card.free_bytes < budget_bytes:
        raise SetupError(
            f"The budget is {show_bytes(budget_bytes)}, but other programs have left "
            f"{show_bytes(card.free_bytes)} of the card free. Stop one, or pass "
            f"--memory-budget {card.free_bytes // MIB}MiB."
        )


def _cores(ranks: int) -> list[tuple[int, ...]]:
    """Neighbours go together, so that a rank's memory is on the node of its cores."""

    def position(core: int) -> tuple[list[str], list[str]]:
        folder = Path(f"/sys/devices/system/cpu/cpu{core}")
        twins = [path.read_text() for path in folder.glob("topology/thread_siblings_list")]
        return [node.name for node in folder.glob("node*")], twins

    cores = sorted(sorted(os.sched_getaffinity(0)), key=position)
    return [tuple(cores[run.start : run.stop]) for run in deal(len(cores), ranks)]
