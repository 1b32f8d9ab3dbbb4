"""A request names its prefill server, so a decode server limits where it will connect."""

from collections.abc import Iterable, Sequence
from ipaddress import ip_address, ip_network
from typing import Any


def is_peer(address: str, networks: Sequence[str]) -> bool:
    """By default any private address is, but no link-local one: clouds keep secrets there."""
    ip = ip_address(address)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if networks:
        return any(ip in ip_network(network, strict=False) for network in networks)
    return not (ip.is_global or ip.is_link_local or ip.is_multicast)


def peers_among(resolved: Iterable[Any], networks: Sequence[str]) -> list[str]:
    """Of what `getaddrinfo` gave. Connect to these, so that a name cannot change meanwhile."""
    addresses = dict.fromkeys(info[4][0] for info in resolved)
    if found := [address for address in addresses if is_peer(address, networks)]:
        return found
    which = "one of" if networks else "private, and would have to be among"
    raise PermissionError(f'its address is not {which} the "peers" in kv_connector_extra_config')
