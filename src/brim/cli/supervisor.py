"""`--data-parallel-multi-port-external-lb`: a whole server for each replica, and one `/health`."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.process import BaseProcess

import aiohttp
from aiohttp import web

from brim.api.server import serve
from brim.cli.sockets import address_of, bound
from brim.config.options import Options
from brim.config.split import http_host
from brim.errors import EngineError, SetupError
from brim.placement import Placement
from brim.startup import Launch, prepare

log = logging.getLogger("brim")

_GRACE_S = 5.0  # beyond --shutdown-timeout, before a replica is killed
_STARTING_PROBE_S = 0.1


def supervise(options: Options) -> int:
    host, replicas = http_host(options), options.local_replicas
    if options.ssl_cert_reqs == ssl.CERT_REQUIRED:
        raise SetupError(
            "--ssl-cert-reqs 2: the supervisor has no certificate to probe the replicas with. "
            "Start each with --data-parallel-rank instead."
        )
    with ExitStack() as held:
        ports = [options.port and options.port + i for i in range(len(replicas))]
        listeners = [held.enter_context(bound(host, port)) for port in ports]
        flag = "--data-parallel-supervisor-port"
        own = held.enter_context(bound(host, options.data_parallel_supervisor_port, flag=flag))
        placement = prepare(options)
        children: dict[BaseProcess, str] = {}
        for replica, sockets in zip(replicas, listeners, strict=True):
            others = [each for group in (*listeners, own) if group is not sockets for each in group]
            child = multiprocessing.get_context("fork").Process(
                target=_serve_replica,
                args=(placement, replica, sockets, others),
                name=f"Replica {replica}",
            )
            child.start()
            held.callback(child.join)
            held.callback(child.kill)
            children[child] = address_of(sockets[0])
        for sockets in listeners:
            for each in sockets:
                each.close()
        gc.enable()
        return asyncio.run(_Supervisor(options, children).run(own))


def _serve_replica(
    placement: Placement,
    replica: int,
    sockets: Sequence[socket.socket],
    others: Sequence[socket.socket],
) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    os.setpgid(0, 0)  # so that Ctrl-C comes once, through the supervisor
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may still write to the terminal
    for each in others:
        each.close()
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        sys.exit(serve(Launch(placement, range(replica, replica + 1)), sockets))
    except (SetupError, EngineError) as error:
        sys.exit(f"brim: {error}")


class _Supervisor:
    def __init__(self, options: Options, children: dict[BaseProcess, str]) -> None:
        self._options, self._children = options, children
        self._stopping = asyncio.Event()
        self._fault = ""

    async def run(self, sockets: Sequence[socket.socket]) -> int:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop)
        ends = [asyncio.create_task(self._await_end(child)) for child in self._children]
        runner = web.ServerRunner(web.Server(self._answer, access_log=None), shutdown_timeout=1)
        await runner.setup()
        watch = asyncio.create_task(self._watch(runner, sockets))
        watch.add_done_callback(lambda _: self._stop("Probing has failed"))
        await self._stopping.wait()
        patience_s = _GRACE_S + (0 if self._fault else self._options.shutdown_timeout)
        _, late = await asyncio.wait(ends, timeout=patience_s)
        watch.cancel()
        await runner.cleanup()
        with suppress(asyncio.CancelledError):
            await watch
        return int(bool(self._fault or late or any(child.exitcode for child in self._children)))

    def _stop(self, fault: str = "") -> None:
        """A second signal is passed on like the first, and so ends the draining."""
        if fault and self._stopping.is_set():
            return
        if fault:
            self._fault = fault
            log.error("%s, so all are stopping.", fault)
        self._stopping.set()
        for child in self._children:
            child.terminate()

    async def _await_end(self, child: BaseProcess) -> None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(child.sentinel, ended.set)
        await ended.wait()
        loop.remove_reader(child.sentinel)
        child.join()
        self._stop(f"{child.name} has ended with status {child.exitcode}")

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.path not in ("/health", "/ready", "/readyz"):
            return web.Response(status=404)
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD"})
        return web.Response(status=503 if self._stopping.is_set() else 200)

    async def _watch(self, runner: web.ServerRunner, sockets: Sequence[socket.socket]) -> None:
        """The port opens once every replica is healthy, since any answer is taken for readiness."""
        options, misses = self._options, dict.fromkeys(self._children, 0)
        async with aiohttp.ClientSession(
            # The replicas are this process's own children, so their certificate is not checked.
            connector=aiohttp.TCPConnector(ssl=False, force_close=True),
            timeout=aiohttp.ClientTimeout(options.dp_supervisor_probe_timeout_s),
        ) as session:
            while set(await self._probe(session)) != {200}:
                await asyncio.sleep(_STARTING_PROBE_S)
            for each in sockets:
                await web.SockSite(runner, each).start()
            log.info("All replicas are healthy: http://%s/health", address_of(sockets[0]))
            while True:
                await asyncio.sleep(options.dp_supervisor_probe_interval_s)
                for child, status in zip(misses, await self._probe(session), strict=True):
                    misses[child] = 0 if status == 200 else misses[child] + 1
                    if (
                        status == 503
                        or misses[child] >= options.dp_supervisor_probe_failure_threshold
                    ):
                        self._stop(f"{child.name} is not healthy")

    async def _probe(self, session: aiohttp.ClientSession) -> list[int | None]:
        scheme = "https" if self._options.ssl_certfile else "http"

        async def status(address: str) -> int | None:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{scheme}://{address}/health") as answer:
                    return answer.status
            return None

        return await asyncio.gather(*map(status, self._children.values()))
