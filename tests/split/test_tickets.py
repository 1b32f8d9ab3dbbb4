"""The front end's part, told what its engine did by hand."""

import asyncio
from contextlib import AsyncExitStack
from unittest.mock import Mock

import pytest

from brim.api.split import Split
from brim.config.resolve import resolve
from brim.config.split import http_host
from brim.engine.messages import Handle, Transfers
from brim.transfer.keeper import Keeper
from brim.transfer.networks import is_peer
from brim.transfer.wire import Release
from tests.split.test_router import StandIn, looped


def options(**extras):
    settings = {"kv_connector": "P2pNcclConnector", "kv_role": "kv_both", "kv_port": 21001}
    given = settings | {"kv_connector_extra_config": extras}
    return resolve({"model": "any", "kv_transfer_config": given, "host_ip": "127.0.0.2"})


def split():
    return Split(options(), Mock(histograms={}, gauges={}))


def named(prefill):
    return {"X-Request-Id": f"___prefill_addr_{prefill}___decode_addr_127.0.0.3:22001_{'a' * 32}"}


@looped
async def test_a_server_of_both_kinds_takes_its_part_from_the_request_id():
    async with AsyncExitStack() as stack:
        await (peer := StandIn(None)).start(stack)
        ours, theirs, plain = named("127.0.0.2:21001"), named(f"127.0.0.1:{peer.side_port}"), {}
        parts = []
        for headers in ours, theirs, plain, named("127.0.0.1:99999"):
            with split().ticket(headers, None) as ticket:
                parts.append((bool(ticket.lease), ticket.source and ticket.source.port))

        assert parts == [(True, None), (False, peer.side_port), (False, None), (False, None)]
        assert isinstance(await peer.told.get(), Release)  # since it ended without a pull


@pytest.mark.parametrize("granted_first", [True, False])
@looped
async def test_a_lease_whose_client_has_left_is_released(granted_first):
    async with AsyncExitStack() as stack, asyncio.timeout(30):
        await (engine := StandIn(None)).start(stack)
        (front := split()).host = "127.0.0.1"
        with pytest.raises(ConnectionError), front.ticket(named("127.0.0.1:21001"), None) as ticket:
            front.expect(ticket)
            news = Transfers(engine.side_port, granted=[ticket.lease])
            if granted_first:
                front.told(news)
            raise ConnectionError
        if not granted_first:
            front.told(news)

        assert await engine.told.get() == Release([ticket.lease])


def test_by_default_a_peer_is_any_private_address_that_is_not_link_local():
    private = "127.0.0.1", "10.1.2.3", "100.64.0.1", "192.168.0.1", "::1", "fd00::1"
    others = "169.254.1.1", "::ffff:169.254.1.1", "fe80::1%lo", "1.2.3.4", "2600::1", "224.0.0.1"

    assert tuple(each for each in private + others if is_peer(each, ())) == private
    assert [each for each in private + others if is_peer(each, ["1.2.0.0/16"])] == ["1.2.3.4"]


@looped
async def test_a_lease_outside_the_peers_is_neither_renewed_nor_released():
    async with AsyncExitStack() as stack:
        await (other := StandIn(None)).start(stack)
        for networks, name in (["127.0.0.2"], "barred"), (["127.0.0.1"], "allowed"):
            keeper, handle = Keeper(networks, 0.01), Handle("127.0.0.1", other.side_port, name)
            keeper.hold(handle)
            keeper.release(handle)
            await keeper._task

        assert await other.told.get() == Release(["allowed"])


def test_only_a_server_that_registers_listens_on_the_address_that_it_advertises():
    assert http_host(options()) == "127.0.0.1"
    assert http_host(options(proxy_ip="127.0.0.1", proxy_port=30001)) == "127.0.0.2"
