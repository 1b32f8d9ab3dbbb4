"""The options for several ranks, and the rules for combining them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from brim.config.declare import Period, Port, Positive, option
from brim.ops.ranks import Ranks

_Ranks = Annotated[int, Meta(ge=1, le=1024)]
_Rank = Annotated[int, Meta(ge=0, le=1023)]


def _ids(value: Any) -> Any:
    words = value if isinstance(value, list | tuple) else [value]
    return [each.strip() for word in words for each in str(word).split(",")]


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """Several devices"""

    tensor_parallel_size: _Ranks = option(1, "Ranks that each hold a part of every layer.", "-tp")
    pipeline_parallel_size: _Ranks = option(1, "Stages that each hold some of the layers.", "-pp")
    data_parallel_size: _Ranks = option(1, "Replicas, each with its own requests.", "-dp")
    enable_expert_parallel: bool = option(
        False, "Deal whole experts out among the tensor- and data-parallel ranks.", "-ep"
    )
    device_ids: tuple[_Rank, ...] = option(
        (), "The visible GPUs to use, in the ranks' order, as in `2,3`.", respell=_ids
    )
    distributed_executor_backend: Literal["mp", "ray"] = option(
        "mp", "`ray` places the ranks on a running Ray cluster.", means={"uni": "mp"}
    )
    data_parallel_backend: Literal["mp", "ray"] = option("mp", "Likewise, the replicas.", "-dpb")
    data_parallel_size_local: _Ranks | None = option(
        None, "The replicas that this command starts.", "-dpl"
    )
    data_parallel_start_rank: _Rank | None = option(None, "The first one's number.", "-dpr")
    data_parallel_rank: _Rank | None = option(
        None, "Start only this replica, behind a balancer of your own.", "-dpn"
    )
    data_parallel_external_lb: bool = option(False, "Implied by `--data-parallel-rank`.", "-dpe")
    data_parallel_hybrid_lb: bool = option(
        False, "Balance over this command's replicas. Implied by a start rank.", "-dph"
    )
    data_parallel_multi_port_external_lb: bool = option(
        False, "Serve local replica i on `--port` + i.", "-dpm"
    )
    data_parallel_supervisor_port: Port = option(9256, "In that mode, the port of `/health`.")
    dp_supervisor_probe_interval_s: Period = option(5.0, "Seconds between the supervisor's probes.")
    dp_supervisor_probe_timeout_s: Period = option(5.0, "Seconds that a probe may take.")
    dp_supervisor_probe_failure_threshold: Positive = option(
        3, "The failed probes in a row that end the server."
    )
    data_parallel_address: str = option(
        "127.0.0.1", "Where replica 0 is, for separate commands that share experts.", "-dpa"
    )
    data_parallel_rpc_port: Port = option(29550, "The port at which they meet.", "-dpp")

    @property
    def data_parallel_mode(self) -> Literal["internal", "hybrid", "external", "multi_port"]:
        if self.data_parallel_multi_port_external_lb:
            return "multi_port"
        if self.data_parallel_external_lb or self.data_parallel_rank is not None:
            return "external"
        partial = len(self.local_replicas) < self.data_parallel_size
        return "hybrid" if partial and self.data_parallel_backend == "mp" else "internal"

    @property
    def local_replicas(self) -> range:
        """The data-parallel ranks that this command starts."""
        if self.data_parallel_rank is not None:
            return range(self.data_parallel_rank, self.data_parallel_rank + 1)
        if self.data_parallel_backend == "ray":
            return range(self.data_parallel_size)
        first = self.data_parallel_start_rank or 0
        return range(first, first + (self.data_parallel_size_local or self.data_parallel_size))

    @property
    def on_ray(self) -> bool:
        return "ray" in (self.distributed_executor_backend, self.data_parallel_backend)

    @property
    def ranks(self) -> Ranks:
        replicas, whole_experts = self.data_parallel_size, self.enable_expert_parallel
        here = self.data_parallel_address.startswith(("127.", "localhost", "::1"))
        return Ranks(
            replicas=replicas,
            stages=self.pipeline_parallel_size,
            shards=self.tensor_parallel_size,
            whole_experts=whole_experts,
            remote=self.on_ray
            or (whole_experts and replicas > len(self.local_replicas) and not here),
        )

    @property
    def local_ranks(self) -> int:
        """The devices, or processes on a CPU, that this command starts."""
        return len(self.local_replicas) * self.tensor_parallel_size * self.pipeline_parallel_size


def conflicts(options: ParallelOptions, port: int, uds: str | None) -> Iterator[str]:
    size, local = options.data_parallel_size, options.data_parallel_size_local
    replicas, mode = options.local_replicas, options.data_parallel_mode
    first, rank = options.data_parallel_start_rank, options.data_parallel_rank
    if replicas.stop > size:
        yield (
            f"--data-parallel-size {size}: this command would start replica {replicas[-1]}, "
            "counting from 0; check --data-parallel-rank, -start-rank and -size-local"
        )
    if options.device_ids and len(set(options.device_ids)) < options.local_ranks:
        yield f"--device-ids: {options.local_ranks} ranks need as many different devices"
    if options.data_parallel_external_lb and rank is None:
        yield "--data-parallel-external-lb: it needs --data-parallel-rank"
    if rank is not None and (options.data_parallel_hybrid_lb or first or (local or 1) > 1):
        yield "--data-parallel-rank: it starts one replica, so it cannot go with several local ones"
    if options.data_parallel_hybrid_lb and not local:
        yield "--data-parallel-hybrid-lb: it needs --data-parallel-size-local"
    if mode == "hybrid" and first is None and not options.data_parallel_hybrid_lb:
        yield (
            f"--data-parallel-size-local {local}: one port reaches other machines' replicas with "
            "--data-parallel-backend ray; for a port on each, add --data-parallel-hybrid-lb"
        )
    if mode != "multi_port":
        return
    name = "--data-parallel-multi-port-external-lb"
    if not local or local < 2 or size % local:
        yield f"{name}: --data-parallel-size-local must be at least 2 and divide the size, {size}"
    if uds or rank is not None or options.data_parallel_hybrid_lb:
        yield f"{name}: it cannot go with --uds, --data-parallel-rank or another balancing mode"
    if port and options.data_parallel_supervisor_port in range(port, port + len(replicas)):
        yield f"--data-parallel-supervisor-port: {port} to {port + len(replicas) - 1} are replicas'"
    if port + len(replicas) > 65536:
        yield f"--port {port}: {len(replicas)} replicas need as many ports, up to 65535"
