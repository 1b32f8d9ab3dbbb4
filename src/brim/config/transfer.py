"""The options for prefill and decode on separate servers."""

from dataclasses import dataclass
from ipaddress import ip_network
from typing import Literal

from msgspec import Struct

from brim.config.declare import Period, Port, option


class TransferExtras(Struct, frozen=True, forbid_unknown_fields=True):
    kv_lease_duration: Period = 30.0
    peer_timeout: Period = 10.0  # seconds for which a peer may be silent in a pull
    transport: Literal["auto", "tcp", "nixl"] = "auto"
    proxy_ip: str = ""
    proxy_port: Port = 0
    http_port: Port = 0
    peers: tuple[str, ...] = ()  # the networks that a decode server may pull from

    def __post_init__(self) -> None:
        for network in self.peers:
            ip_network(network, strict=False)  # its ValueError names the mistake


class TransferSettings(Struct, frozen=True, forbid_unknown_fields=True):
    kv_connector: str
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"]
    engine_id: str | None = None
    kv_port: Port = 14579
    kv_connector_extra_config: TransferExtras = TransferExtras()

    def __post_init__(self) -> None:
        if self.kv_connector not in ("NixlConnector", "NixlPullConnector", "P2pNcclConnector"):
            raise ValueError("kv_connector must be NixlConnector or P2pNcclConnector")

    @property
    def p2p(self) -> bool:
        """Whether servers find each other through the request id."""
        return self.kv_connector == "P2pNcclConnector"

    @property
    def registers(self) -> bool:
        extras = self.kv_connector_extra_config
        return self.p2p and bool(extras.proxy_ip and extras.proxy_port)


_SPARE_EXTRAS = """
    send_type mem_pool_size_gb nccl_num_channels backends num_threads enforce_handshake_compat
    bidirectional_kv_xfer"""


@dataclass(frozen=True, kw_only=True)
class TransferOptions:
    """Prefill and decode on separate servers"""

    kv_transfer_config: TransferSettings | None = option(
        None,
        "`kv_connector` (`NixlConnector` or `P2pNcclConnector`), `kv_role` (`kv_producer`, "
        "`kv_consumer` or `kv_both`) and their settings. Buffers and ranks need none.",
        spare=(
            *("kv_rank", "kv_parallel_size", "kv_ip", "kv_buffer_size", "kv_buffer_device"),
            "kv_load_failure_policy",  # a failure always costs a local prefill, and nothing more
            *(f"kv_connector_extra_config.{key}" for key in _SPARE_EXTRAS.split()),
        ),
    )
    nixl_side_channel_host: str = option(
        "localhost",
        "With `NixlConnector`, the address that decode servers pull from.",
        env="VLLM_NIXL_SIDE_CHANNEL_HOST",
    )
    nixl_side_channel_port: Port = option(
        5600, "Its port, plus the replica's number.", env="VLLM_NIXL_SIDE_CHANNEL_PORT"
    )
    host_ip: str | None = option(
        None, "This machine's address, as told to a proxy and to other ranks.", env="VLLM_HOST_IP"
    )
