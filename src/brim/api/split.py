"""A request's part in a split deployment, whichever protocol it is in and whichever proxy sent it.

With `NixlConnector` the proxy says what to do in `kv_transfer_params`. With `P2pNcclConnector` it
names both servers in the request's id, from which each of them derives the lease's name.
"""

import asyncio
import hashlib
import logging
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec

from brim.config.options import Options
from brim.config.split import advertised_host
from brim.engine.framing import MALFORMED
from brim.engine.messages import Handle, Transfers
from brim.errors import RequestError
from brim.frontend.metrics import Histogram, Metrics
from brim.frontend.params import Request
from brim.transfer.keeper import Keeper, read_handle

log = logging.getLogger("brim")

_FIELD = "kv_transfer_params"
_MAX_FIELD_BYTES = 4096
_ROUTED_ID = re.compile(
    r"___prefill_addr_\[?([0-9A-Za-z.:-]{1,253})\]?:(\d{1,5})___decode_addr_[!-~]{1,260}_[0-9a-f]{32}"
)
_HEARTBEAT_S = 3.0
_COUNTERS = {
    "external_prefix_cache_queries": "Prompt tokens asked of a prefill server.",
    "external_prefix_cache_hits": "Prompt tokens pulled from a prefill server.",
    "nixl_num_failed_transfers": "Pulls that failed, over any transport, and were computed here.",
    "nixl_num_kv_expired_reqs": "Leases that nobody pulled or released in time.",
}


class _Fields(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


class Split:
    """Give `told` the engines' news of transfers."""

    def __init__(self, options: Options, metrics: Metrics) -> None:
        assert options.kv_transfer_config
        self.settings = settings = options.kv_transfer_config
        self.host = advertised_host(options) if settings.p2p else options.nixl_side_channel_host
        self.engine_id = settings.engine_id or secrets.token_hex(16)
        extras = settings.kv_connector_extra_config
        self.keeper = Keeper(extras.peers, min(1.0, extras.kv_lease_duration / 4))
        self._metrics = metrics
        self._leasing: dict[str, Ticket] = {}
        self._open_leases: dict[int, int] = {}  # by each engine's port
        for name, help in _COUNTERS.items():
            metrics.add_counter(name, help)
        metrics.histograms |= {
            "nixl_bytes_transferred": Histogram([2.0**power for power in range(11, 35, 2)]),
            "nixl_xfer_time_seconds": Histogram([2.0**power / 1000 for power in range(13)]),
        }
        self.told(Transfers(0))

    @contextmanager
    def ticket(self, headers: Mapping[str, str], local_address: Any) -> Iterator["Ticket"]:
        """Lasts as long as the request. `local_address` is that of its connection."""
        ticket = Ticket(self, local_address)
        if self.settings.p2p:
            ticket.read_id(headers.get("X-Request-Id", ""))
        try:
            yield ticket
        except BaseException:
            if ticket.granted:  # to a proxy that has gone
                self._give_up(ticket.granted)
            raise
        finally:
            self._leasing.pop(ticket.lease, None)
            if ticket.source:
                self.keeper.release(ticket.source)

    def expect(self, ticket: "Ticket") -> None:
        self._leasing[ticket.lease] = ticket

    def _give_up(self, handle: Handle) -> None:
        self.keeper.hold(handle)
        self.keeper.release(handle)

    def told(self, news: Transfers) -> None:
        metrics = self._metrics
        self._open_leases[news.port] = news.leases
        metrics.gauges["kv_leases_open"] = (
            "Prompts kept for a decode server.",
            sum(self._open_leases.values()),
        )
        metrics.count("nixl_num_kv_expired_reqs", news.expired)
        for name in news.granted:
            handle = Handle(self.host, news.port, name)
            if ticket := self._leasing.get(name):
                ticket.granted = handle
            else:
                self._give_up(handle)
        for pull in news.pulls:
            metrics.count("external_prefix_cache_queries", pull.tokens)
            if pull.error:
                metrics.count("nixl_num_failed_transfers", 1)
                log.warning(
                    "Prefilling %d tokens here, since a pull from %s:%d failed: %s.",
                    *(pull.tokens, pull.source.host, pull.source.port, pull.error),
                )
            elif pull.tokens:
                metrics.count("external_prefix_cache_hits", pull.tokens)
                metrics.observe("nixl_bytes_transferred", pull.size_bytes)
                metrics.observe("nixl_xfer_time_seconds", pull.duration_s)
                self.keeper.forget(pull.source)
                continue
            self.keeper.release(pull.source)

    async def register(self, http_port: int) -> None:
        """Tell a `P2pNcclConnector` proxy of this server, again and again until cancelled."""
        if not self.settings.registers:
            return
        import zmq

        extras = self.settings.kv_connector_extra_config
        address = f"{self.host}:{self.settings.kv_port}"
        entry = {
            "http_address": f"{self.host}:{extras.http_port or http_port}",
            "zmq_address": address,
        }
        kinds = {"kv_producer": "P", "kv_consumer": "D"}.get(self.settings.kv_role, "PD")
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.identity, dealer.linger, dealer.sndhwm = address.encode(), 0, len(kinds)
            dealer.connect(f"tcp://{extras.proxy_ip}:{extras.proxy_port}")
            while True:
                for kind in kinds:
                    if dealer.poll(0, zmq.POLLOUT):
                        dealer.send(msgspec.msgpack.encode({"type": kind} | entry))
                await asyncio.sleep(_HEARTBEAT_S)


class Ticket:
    def __init__(self, split: Split, local_address: Any) -> None:
        self.lease = ""  # the name under which this server is to keep the prompt
        self.granted: Handle | None = None
        self.source: Handle | None = None  # or the lease that it is to pull
        self._split, self._local_address = split, local_address

    def read_id(self, request_id: str) -> None:
        split = self._split
        if (found := _ROUTED_ID.search(request_id)) and int(found[2]) < 2**16:
            name = hashlib.blake2b(found[0].encode(), digest_size=16).hexdigest()
            named = found[1], int(found[2])
            both = split.settings.kv_role == "kv_both"
            if split.settings.kv_role == "kv_producer" or (
                both and named == (split.host, split.settings.kv_port)
            ):
                self.lease = name
            else:
                self._claim(Handle(*named, name))

    def read_body(self, body: bytes | bytearray) -> None:
        """As soon as it has come, so that its lease is renewed however long the request waits."""
        role = self._split.settings.kv_role
        if self.lease or self.source or _FIELD.encode() not in body:
            return
        try:
            raw = msgspec.json.decode(body, type=_Fields).kv_transfer_params
        except MALFORMED:
            return  # The route says what is wrong with it.
        try:
            if len(raw) > _MAX_FIELD_BYTES:
                raise msgspec.DecodeError(f"it is over {_MAX_FIELD_BYTES} bytes long")
            params = msgspec.json.decode(raw, type=dict[str, Any] | None) or {}
            if params.get("do_remote_prefill") and role != "kv_producer":
                self._claim(read_handle(params))
            elif params.get("do_remote_decode") and role != "kv_consumer":
                self.lease = secrets.token_hex(16)
        except MALFORMED as error:
            raise RequestError(
                f"`{_FIELD}` must be the object that a brim prefill server answered with: {error}",
                _FIELD,
            ) from None
        finally:
            del raw  # a view of the body, which could not be cleared while it lasted

    def _claim(self, source: Handle) -> None:
        self.source = source
        self._split.keeper.hold(source)

    def apply(self, request: Request) -> Request:
        """A batch of prompts is not split: its first leases could leave its last ones no room."""
        extras = request.extras
        if len(request.prompts) == 1:
            extras = extras | {"lease": self.lease, "source": self.source}
        if self.lease:
            self._split.expect(self)
            # The proxy throws this answer away, but not every proxy asks for a short one.
            prompts = [
                replace(
                    each,
                    sampling=msgspec.structs.replace(
                        each.sampling, max_tokens=min(1, each.sampling.max_tokens), min_tokens=0
                    ),
                )
                for each in request.prompts
            ]
            return replace(request, prompts=prompts, n=1, extras=extras)
        return replace(request, extras=extras)

    @property
    def fields(self) -> dict[str, Any]:
        """What is added to a whole answer."""
        if (handle := self.granted) is None:
            return {}
        everywhere = handle.host in ("0.0.0.0", "::") and isinstance(self._local_address, tuple)
        return {
            _FIELD: {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_engine_id": self._split.engine_id,
                "remote_request_id": handle.lease,
                "remote_host": self._local_address[0] if everywhere else handle.host,
                "remote_port": handle.port,
                "remote_block_ids": [],  # The lease knows them.
            }
        }
