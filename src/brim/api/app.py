"""Takes each HTTP request to its route, through the pools that bound the front end's memory."""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web

from brim.api.access import cors_headers, has_key
from brim.api.bodies import HttpError, decoded
from brim.api.exchange import Exchange, describe
from brim.api.gate import Gate
from brim.api.intake import Intake
from brim.api.routes import Call, Headers, Post, Reply, Route, Site
from brim.api.valve import Valve
from brim.errors import EngineError, RequestError
from brim.frontend.client import EngineClient
from brim.frontend.tasks import Headcount

if TYPE_CHECKING:
    from brim.api.split import Split

log = logging.getLogger("brim")

_METHODS = {"GET", "HEAD", "POST", "DELETE", "OPTIONS"}
_SMALL_BODY_BYTES = 4096


class App:
    def __init__(self, site: Site, engine: EngineClient, gate: Gate) -> None:
        self.site = site
        self.engine = engine
        self.gate = gate
        self.valve = Valve(engine)
        self.intake = Intake(site, self.valve.start)
        self.split: Split | None = None
        self.draining = False
        self.unfinished = Headcount()  # requests to generate, from their head to their last byte
        self.routes: list[Route] = []
        self._paths: dict[str, dict[str, Route]] = {}  # then by method
        self._with_ids: list[str] = []  # those of the paths that have "{id}", the longest first

    def add(self, routes: Iterable[Route]) -> None:
        """Each answers with --root-path and without, since a proxy may have removed it."""
        root = (self.site.options.root_path or "").strip("/")
        for route in routes:
            self.routes.append(route)
            if isinstance(route, Post) and route.generates:
                route = replace(route, handle=partial(self._pinned, route))
            for path in (route.path, f"/{root}{route.path}", f"/{root}{route.path}".rstrip("/")):
                self._paths.setdefault(path, {})[route.method] = route
        self._with_ids = sorted((it for it in self._paths if "{id}" in it), key=len, reverse=True)

    def _pinned(self, route: Post, site: Site, body: Any, headers: Headers) -> Reply:
        reply: Reply = route.handle(site, body, headers)
        if (rank := headers.get("X-data-parallel-rank")) is not None:
            ranks = list(map(str, range(len(self.engine.metrics.replicas))))
            if rank not in ranks:
                raise RequestError(f"X-data-parallel-rank must be from 0 to {ranks[-1]}.")
            reply.request = replace(reply.request, replica=int(rank))
        return reply

    def _find(self, path: str) -> tuple[dict[str, Route], str]:
        """The path's routes, and its id if it has one. A model's id may have slashes."""
        if path in self._paths and "{id}" not in path:
            return self._paths[path], ""
        for pattern in self._with_ids:
            before, _, after = pattern.partition("{id}")
            name = path.removeprefix(before).removesuffix(after)
            if name and path == before + name + after:
                return self._paths[pattern], name
        return {}, ""

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        arrival_s = monotonic()
        exchange = Exchange(request, self.gate)
        routes, name = self._find(request.path)
        route = routes.get("GET" if request.method == "HEAD" else request.method)
        try:
            response = self._refusal(exchange, route, routes)
            if response is None:
                assert route is not None
                response = await self._answer(exchange, route, name, arrival_s)
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            status, body = describe(_expected(error))
            if exchange.response is not None:  # A cut answer must not pass for a whole one.
                exchange.connection.transport.abort()
                raise asyncio.CancelledError from None
            if status == 503:
                exchange.headers["Retry-After"] = "1"
            body = route.errors(body) if isinstance(route, Post) else body
            response = exchange.small_json(msgspec.json.encode(body), status)
        finally:
            exchange.connection.rest(discard=not request.content.is_eof())
        method = request.method if request.method in _METHODS else "other"
        path, duration_s = route.path if route else "none", monotonic() - arrival_s
        self.engine.metrics.answered(path, method, response.status, duration_s)
        if self.site.options.enable_log_requests:
            log.info("%s %s %d in %.3f s", method, path, response.status, duration_s)
        return response

    def _refusal(
        self, exchange: Exchange, route: Route | None, others: Mapping[str, Route]
    ) -> web.StreamResponse | None:
        """The answer, if the request's head settles it."""
        options, request = self.site.options, exchange.request
        headers, method = request.headers, request.method
        if options.enable_request_id_headers:
            given = headers.get("X-Request-Id", "")
            usable = given and given.isprintable()
            exchange.headers["X-Request-Id"] = given if usable else os.urandom(16).hex()
        if options.allowed_origins:
            exchange.headers |= cors_headers(options, headers, preflight=method == "OPTIONS")
            if method == "OPTIONS":
                return exchange.finish(web.Response())
        guarded = method != "OPTIONS" and not (route and route.open)
        if options.api_key and guarded and not has_key(options.api_key, headers):
            return exchange.small_json(b'{"error":"Unauthorized"}', 401)
        if not others:
            raise HttpError("Not Found", None, 404)
        if route is None:
            exchange.headers["Allow"] = ", ".join(others)
            raise HttpError("Method Not Allowed", None, 405)
        return None

    async def _answer(
        self, exchange: Exchange, route: Route, name: str, arrival_s: float
    ) -> web.StreamResponse:
        if isinstance(route, Post):
            self._check_room(exchange, route)
            if route.generates:
                return await self._generate(exchange, route, arrival_s)
            return await self.intake.convert(exchange, route)
        body = await exchange.read(_SMALL_BODY_BYTES)  # it fits in what its connection was charged
        fields = route.body and decoded(body, route.body)
        answer = await route.handle(Call(fields, exchange.request.query, name))
        if isinstance(answer, web.Response):
            return exchange.finish(answer)
        return await exchange.json(answer)

    async def _generate(
        self, exchange: Exchange, route: Post, arrival_s: float
    ) -> web.StreamResponse:
        request = exchange.request
        with ExitStack() as held:
            held.enter_context(self.unfinished)
            if self.split:
                ticket = self.split.ticket(request.headers, request.get_extra_info("sockname"))
                exchange.ticket = held.enter_context(ticket)
            with self.engine.metrics.at_door:
                reply, generation = await self.intake.admit(exchange, route, arrival_s)
            held.enter_context(generation.held)
            if reply.detach:
                return await exchange.json(reply.detach(generation, held.pop_all()))
            if reply.stream:
                return await exchange.stream(reply, generation)
            await generation.finished()
            exchange.headers |= self._load_report(request.headers)
            answer = reply.whole(generation)
            return await exchange.json(
                answer | exchange.ticket.fields if exchange.ticket else answer
            )

    def _check_room(self, exchange: Exchange, route: Post) -> None:
        options, why = self.site.options, None
        requests, tokens = options.max_num_queued_reqs, options.max_num_queued_tokens
        if self.draining:
            why = "The server is shutting down."
        elif exchange.connection.refused:
            clients = self.gate.slots + self.gate.most_parked
            why = f"The server is at its limit of {clients:,} clients (--memory-budget)."
        elif route.generates and requests and self.unfinished.count >= requests:
            why = f"{requests:,} requests are unfinished (--max-num-queued-reqs)."
        elif route.generates and tokens and self.engine.unprefilled_tokens >= tokens:
            why = f"{tokens:,} prompt tokens are queued (--max-num-queued-tokens)."
        if why:
            raise RequestError(f"{why} Try again shortly.", None, 503)

    def _load_report(self, headers: Headers) -> dict[str, str]:
        """The ORCA header, for load balancers that ask for it."""
        form = headers.get("endpoint-load-metrics-format", "").upper()
        if form not in ("TEXT", "JSON"):
            return {}
        metrics = self.engine.metrics
        load = {
            "num_requests_waiting": float(metrics.waiting),
            "kv_cache_usage_perc": metrics.cache_usage,
        }
        if form == "JSON":
            report = msgspec.json.encode({"named_metrics": load}).decode()
        else:
            report = ", ".join(f"named_metrics.{name}={value}" for name, value in load.items())
        return {"endpoint-load-metrics": f"{form} {report}"}


def _expected(error: Exception) -> Exception:
    if isinstance(error, RequestError | EngineError):
        return error
    log.error("A request failed", exc_info=error)
    return EngineError("The request failed. The server's log has the cause.")
