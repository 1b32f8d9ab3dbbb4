"""The proxy of a split deployment: each request goes to a prefill server, then to a decode server.

Only the decode server's answer counts. Whatever goes wrong with prefill, the request goes on
without a lease, and the decode server computes the prompt or says what is wrong with it.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout, TCPConnector, web

from brim.api.bodies import PEER_DEADLINE_S, HttpError, decoded, read_body, read_up_to, too_large
from brim.engine.framing import MALFORMED
from brim.engine.messages import Handle
from brim.frontend.pool import Pool
from brim.transfer.balance import Server, Starts, choose, prefixes
from brim.transfer.keeper import Keeper, read_handle

log = logging.getLogger("brim")

_SPLIT = re.compile(
    r"/v1/(completions|chat/completions|responses|messages)|/inference/v1/generate|/invocations"
)
_PASSED = re.compile(
    r"/v1/(models|responses/.+|messages/count_tokens)|/(de)?tokenize|/version|/openapi.json"
)
_PROMPT_FIELDS = "model cache_salt tools system instructions messages input prompt token_ids"
_ANSWER_FIELDS = {  # They change nothing in the prompt, and would make the discarded answer dearer.
    *("stream", "stream_options", "background", "echo", "return_token_ids"),
    *("logprobs", "top_logprobs", "prompt_logprobs"),
}
_HOP_HEADERS = {
    *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding"),
    *("upgrade", "host", "content-length", "expect", "date", "server"),
}
_ERROR_EVENTS = b'data: {"error"', b"event: error"
_REQUEST_BYTES = 128 << 10  # three connections and their buffers
_MAX_REPLY_BYTES = 64 << 10  # of a prefill server
_REMEDY = " Raise the router's --memory-budget."
_PROBE_PERIOD_S = 0.5
_FAILURES = ClientError, OSError


class _Reply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


def _error(status: int, message: str) -> web.Response:
    body = {"error": {"message": message, "type": "RouterError", "param": None, "code": status}}
    return web.json_response(
        body, status=status, headers={"Retry-After": "1"} if status == 503 else {}
    )


def _forwarded(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Not a request id that would tell a `P2pNcclConnector` server whom to pull from."""
    kept = ((name, value) for name, value in headers.items() if "___prefill_addr_" not in value)
    return [(name, value) for name, value in kept if name.lower() not in _HOP_HEADERS]


class Router:
    """Make one on its loop. A server that says nothing for `silence_s` loses its requests."""

    def __init__(
        self, prefill: Iterable[str], decode: Iterable[str], budget_bytes: int, silence_s: float
    ) -> None:
        self.prefill, self.decode = list(map(Server, prefill)), list(map(Server, decode))
        self.ready = asyncio.Event()  # set once every server has been healthy
        self.session = ClientSession(
            connector=TCPConnector(limit=0, keepalive_timeout=4),
            timeout=ClientTimeout(sock_connect=silence_s),
            auto_decompress=False,
            read_bufsize=16 << 10,
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
        )
        self._memory, self._silence_s = Pool(budget_bytes), silence_s
        self._max_body_bytes = (budget_bytes - _REQUEST_BYTES) // 8
        self._keeper = Keeper(["0.0.0.0/0", "::/0"])  # only its own servers name leases

    async def watch(self) -> None:
        await asyncio.gather(*map(self._watch, self.prefill + self.decode))

    async def _watch(self, server: Server) -> None:
        while True:
            try:
                async with (
                    asyncio.timeout(self._silence_s),
                    self.session.get(server.url + "/health", allow_redirects=False) as answer,
                ):
                    self._mark(server, answer.status == 200)
            except TimeoutError:  # A server that is only full still answers its requests.
                if monotonic() - server.heard_s > self._silence_s:
                    self._mark(server, False)
                    server.give_up()
            except _FAILURES:
                self._mark(server, False)
            await asyncio.sleep(_PROBE_PERIOD_S)

    def _mark(self, server: Server, healthy: bool) -> None:
        if healthy != server.healthy:
            server.healthy = healthy
            server.seen.clear()
            level, state = (logging.INFO, "up") if healthy else (logging.WARNING, "down")
            log.log(level, "%s is %s.", server.url, state)
            if all(each.healthy for each in self.prefill + self.decode):
                self.ready.set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path in ("/health", "/ping"):
            prefill, decode = (sum(s.healthy for s in each) for each in (self.prefill, self.decode))
            counts = {"prefill": prefill, "decode": decode}
            return web.json_response(counts, status=200 if decode else 503)
        split = _SPLIT.fullmatch(request.path)
        if not (split or _PASSED.fullmatch(request.path)) or ".." in request.path:
            return _error(404, "The router has no such route. Call a server itself.")
        try:
            return await self._forward(request, bool(split) and request.method == "POST")
        except HttpError as error:
            return _error(error.status, str(error))

    async def _forward(self, request: web.BaseRequest, split: bool) -> web.StreamResponse:
        most = self._max_body_bytes
        length = request.content_length or (most if request.body_exists else 0)
        if length > most:
            raise too_large(most, _REMEDY)
        # As it came, as it is sent on, and its prompt while that is compared with others.
        with await self._memory.charge(_REQUEST_BYTES + 3 * length) as charge:
            body = await read_body(request, most, _REMEDY)
            charge.lower_to(_REQUEST_BYTES + 3 * len(body))
            if not split:
                return await self._decode(request, body, [], lambda: None)
            fields = decoded(body, dict[str, msgspec.Raw])
            del body
            return await self._split(request, fields)

    async def _split(self, request: web.BaseRequest, fields: dict[str, Any]) -> web.StreamResponse:
        fields.pop("kv_transfer_params", None)  # A client may not choose whom a server pulls from.
        starts = prefixes(b"".join(fields.get(name, b"") for name in _PROMPT_FIELDS.split()))
        params, handle = await self._prefill(request, fields, starts) or (None, None)
        if handle is None:
            return await self._decode(request, msgspec.json.encode(fields), starts, lambda: None)
        self._keeper.hold(handle)
        try:
            body = msgspec.json.encode(fields | {"kv_transfer_params": params})
            return await self._decode(request, body, starts, lambda: self._keeper.forget(handle))
        finally:
            self._keeper.release(handle)

    async def _prefill(
        self, request: web.BaseRequest, fields: dict[str, Any], starts: Starts
    ) -> tuple[dict[str, Any], Handle] | None:
        asked = {name: value for name, value in fields.items() if name not in _ANSWER_FIELDS}
        asked |= {"store": False, "kv_transfer_params": {"do_remote_decode": True}}
        body, tried = msgspec.json.encode(asked), set[Server]()
        while server := choose(self.prefill, starts, tried):
            tried.add(server)
            try:
                async with (
                    server.serving(starts),
                    await self._send(server, request, body) as answer,
                ):
                    if answer.status >= 500:
                        continue
                    reply = await read_up_to(answer.content, _MAX_REPLY_BYTES)
            except _FAILURES:
                self._mark(server, False)
                continue
            with suppress(*MALFORMED):
                if params := msgspec.json.decode(reply, type=_Reply).kv_transfer_params:
                    return params, read_handle(params)
            break
        return None

    async def _decode(
        self,
        request: web.BaseRequest,
        body: bytes | bytearray,
        starts: Starts,
        accepted: Callable[[], None],
    ) -> web.StreamResponse:
        tried: set[Server] = set()
        while server := choose(self.decode, starts, tried):
            tried.add(server)
            response = None
            try:
                async with (
                    server.serving(starts),
                    await self._send(server, request, body) as answer,
                ):
                    first = await answer.content.readany()
                    # A stored response is known only to the server that made it.
                    missing = answer.status == 404 and request.path.startswith("/v1/responses")
                    failed = missing or answer.status >= 500 or first.startswith(_ERROR_EVENTS)
                    if failed and choose(self.decode, starts, tried):
                        continue
                    if answer.status == 200 and not failed:
                        accepted()
                    response = web.StreamResponse(
                        status=answer.status, headers=_forwarded(answer.headers)
                    )
                    response.content_length = answer.content_length
                    await _relay(server, first, answer, request, response)
                    return response
            except _FAILURES:
                if response is not None:  # A cut answer must not pass for a whole one.
                    if request.transport:
                        request.transport.abort()
                    raise asyncio.CancelledError from None
                self._mark(server, False)
        return _error(503, "No decode server is answering. Try again shortly.")

    async def _send(
        self, server: Server, request: web.BaseRequest, body: bytes | bytearray
    ) -> ClientResponse:
        answer = await self.session.request(
            request.method,
            server.url + request.rel_url.raw_path_qs,
            data=_pieces(body) if body else None,
            headers=[*_forwarded(request.headers), ("Content-Length", str(len(body)))],
            allow_redirects=False,
        )
        server.heard_s = monotonic()
        return answer


async def _pieces(body: bytes | bytearray) -> Any:
    for at in range(0, len(body), _REQUEST_BYTES // 2):
        yield body[at : at + _REQUEST_BYTES // 2]


async def _relay(
    server: Server,
    piece: bytes,
    answer: ClientResponse,
    request: web.BaseRequest,
    response: web.StreamResponse,
) -> None:
    await response.prepare(request)
    while piece:
        server.heard_s = monotonic()
        async with asyncio.timeout(PEER_DEADLINE_S):
            await response.write(piece)
        piece = await answer.content.readany()
