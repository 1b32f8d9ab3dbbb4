"""Takes each HTTP request to its route, through the pools that bound the front end's memory."""

import asyncio
import logging
import os
from collections.abc import Iterable
from itertools import chain
from time import monotonic

import msgspec
from aiohttp import web

from brim.api.access import cors_headers, has_key
from brim.api.exchange import Exchange, HttpError, describe
from brim.api.gate import Gate
from brim.api.intake import Intake
from brim.api.routes import Get, Headers, Post, Reply, Site
from brim.errors import EngineError, RequestError
from brim.frontend.client import EngineClient
from brim.frontend.generation import Generation

log = logging.getLogger("brim")

_METHODS = {"GET", "HEAD", "POST", "OPTIONS"}


class App:
    def __init__(self, site: Site, engine: EngineClient, gate: Gate) -> None:
        self.site = site
        self.engine = engine
        self.gate = gate
        self.intake = Intake(site, engine.start)
        self.bodies = self.intake.bodies
        self.draining = False
        self.unfinished = 0  # requests to generate, from their head until their last byte
        self.quiet = asyncio.Event()  # set while there are none
        self.quiet.set()
        self._routes: dict[str, Get | Post] = {}

    def add(self, routes: Iterable[Get | Post]) -> None:
        root = (self.site.options.root_path or "").strip("/")
        for route in routes:  # A proxy may or may not have removed the prefix.
            self._routes[route.path] = self._routes[f"/{root}{route.path}"] = route

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        arrival_s = monotonic()
        exchange = Exchange(request, self.gate)
        route = self._routes.get(request.path)
        try:
            response = await self._answer(exchange, route, arrival_s)
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            status, body = describe(_expected(error))
            if exchange.response is not None:  # A cut answer must not pass for a whole one.
                exchange.connection.transport.abort()
                raise asyncio.CancelledError from None
            if status == 503:
                exchange.headers["Retry-After"] = "1"
            response = exchange.small_json(msgspec.json.encode(body), status)
        finally:
            exchange.connection.rest(discard=not request.content.is_eof())
        method = request.method if request.method in _METHODS else "other"
        path, duration_s = route.path if route else "none", monotonic() - arrival_s
        self.engine.metrics.answered(path, method, response.status, duration_s)
        if self.site.options.enable_log_requests:
            log.info("%s %s %d in %.3f s", method, path, response.status, duration_s)
        return response

    async def _answer(
        self, exchange: Exchange, route: Get | Post | None, arrival_s: float
    ) -> web.StreamResponse:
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
        guarded = method != "OPTIONS" and not (isinstance(route, Get) and route.open)
        if options.api_key and guarded and not has_key(options.api_key, headers):
            return exchange.small_json(b'{"error":"Unauthorized"}', 401)
        if route is None:
            raise HttpError("Not Found", None, 404)
        allowed = ("GET", "HEAD") if isinstance(route, Get) else ("POST",)
        if method not in allowed:
            exchange.headers["Allow"] = ", ".join(allowed)
            raise HttpError("Method Not Allowed", None, 405)
        if isinstance(route, Get):
            answer = await route.handle()
            if isinstance(answer, web.Response):
                return exchange.finish(answer)
            return exchange.small_json(msgspec.json.encode(answer))

        self._check_room(exchange, route)
        if not route.generates:
            return await self.intake.convert(exchange, route)
        self.unfinished += 1
        self.quiet.clear()
        try:
            reply, generation = await self._admit(exchange, route, arrival_s)
            try:
                if reply.stream:
                    return await _stream(exchange, reply, generation)
                await generation.finished()
                exchange.headers |= self._load_report(headers)
                return await exchange.json(reply.whole(generation))
            finally:
                self.engine.release(generation)
        finally:
            self.unfinished -= 1
            if not self.unfinished:
                self.quiet.set()

    def _check_room(self, exchange: Exchange, route: Post) -> None:
        options, why = self.site.options, None
        requests, tokens = options.max_num_queued_reqs, options.max_num_queued_tokens
        if self.draining:
            why = "The server is shutting down."
        elif exchange.connection.refused:
            clients = self.gate.slots + self.gate.most_parked
            why = f"The server is at its limit of {clients:,} clients (--memory-budget)."
        elif route.generates and requests and self.unfinished >= requests:
            why = f"{requests:,} requests are unfinished (--max-num-queued-reqs)."
        elif route.generates and tokens and self.engine.unprefilled_tokens >= tokens:
            why = f"{tokens:,} prompt tokens are queued (--max-num-queued-tokens)."
        if why:
            raise RequestError(f"{why} Try again shortly.", None, 503)

    async def _admit(
        self, exchange: Exchange, route: Post, arrival_s: float
    ) -> tuple[Reply, Generation]:
        self.engine.metrics.at_door += 1
        try:
            return await self.intake.admit(exchange, route, arrival_s)
        finally:
            self.engine.metrics.at_door -= 1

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


async def _stream(exchange: Exchange, reply: Reply, generation: Generation) -> web.StreamResponse:
    exchange.headers["Cache-Control"] = "no-cache"
    response = await exchange.begin("text/event-stream; charset=utf-8")
    try:
        while True:
            changed = await generation.changes()
            if not generation.unfinished:
                break
            await exchange.send(reply.events(changed))
        await exchange.send(chain(reply.events(changed), reply.last_events(generation)))
    except (EngineError, RequestError) as error:
        await exchange.send(reply.error_events(describe(error)[1]))
    return response


def _expected(error: Exception) -> Exception:
    if isinstance(error, RequestError | EngineError):
        return error
    log.error("A request failed", exc_info=error)
    return EngineError("The request failed. The server's log has the cause.")
