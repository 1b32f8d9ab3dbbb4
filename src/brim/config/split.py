"""What `--kv-transfer-config` and its variables come to: where to listen, and how to move bytes."""

import socket
from importlib.util import find_spec

from brim.config.options import Options
from brim.engine.messages import Transfer
from brim.errors import SetupError


def advertised_host(options: Options) -> str:
    """With `P2pNcclConnector`: VLLM_HOST_IP, or else the address from which the proxy is seen."""
    settings = options.kv_transfer_config
    if options.host_ip or not (settings and settings.registers):
        return options.host_ip or options.host
    extras = settings.kv_connector_extra_config
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((extras.proxy_ip, extras.proxy_port))  # picks a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise SetupError(
            f"There is no route to proxy_ip {extras.proxy_ip}: {error}. Check it, or set "
            "VLLM_HOST_IP to this machine's address."
        ) from None


def http_host(options: Options) -> str:
    """A server that registers with a proxy must listen where it tells the proxy that it does."""
    registers = options.kv_transfer_config and options.kv_transfer_config.registers
    return advertised_host(options) if registers and "host" not in options.stated else options.host


def transfer_for(options: Options, device: str, replica: int = 0) -> Transfer | None:
    if (settings := options.kv_transfer_config) is None:
        return None
    host, port = options.nixl_side_channel_host, options.nixl_side_channel_port
    if settings.p2p:
        host, port = advertised_host(options), settings.kv_port
    extras, installed = settings.kv_connector_extra_config, bool(find_spec("nixl_cu12"))
    if extras.transport == "nixl" and not installed:
        raise SetupError('The "transport" of --kv-transfer-config needs `pip install brim[nixl]`.')
    return Transfer(
        host=None if settings.kv_role == "kv_consumer" else host,
        port=port and port + replica,
        lease_s=extras.kv_lease_duration,
        timeout_s=extras.peer_timeout,
        peers=extras.peers,
        nixl=extras.transport == "nixl"
        or (extras.transport == "auto" and installed and device == "cuda"),
    )
