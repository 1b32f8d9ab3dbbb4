"""The server's life: load, listen, drain, and say how it ended."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
from collections.abc import Sequence

import uvloop
from aiohttp import web

from brim.api import (
    adapters,
    anthropic,
    chat,
    completions,
    generate,
    journal,
    models,
    responses,
    tokens,
)
from brim.api.access import tls_context
from brim.api.app import App
from brim.api.gate import Gate
from brim.api.operations import Controls, invocations
from brim.api.routes import Site
from brim.api.scaling import Scaling
from brim.api.status import Status
from brim.api.store import Store
from brim.frontend.client import EngineClient
from brim.frontend.door import Door
from brim.frontend.tasks import first
from brim.startup import Launch

log = logging.getLogger("brim")

_LAST_WORDS_S = 1.0  # for failed requests to be answered, and for a probe to see a dead engine


def serve(launch: Launch, sockets: Sequence[socket.socket]) -> int:
    """Serve on `sockets`, which are bound, until a signal or the engine's death."""
    try:
        tls = tls_context(launch.options)
        site = Site(launch.options, Door(launch))  # while the engine loads
        launch.wait_ready()
        return uvloop.run(_run(launch, site, sockets, tls))
    finally:
        launch.engine.close()


async def _run(
    launch: Launch, site: Site, sockets: Sequence[socket.socket], tls: ssl.SSLContext | None
) -> int:
    options, door = site.options, site.door
    engine = EngineClient(door, launch.engine)
    await engine.connect()
    gate = Gate(door.shares.connections, tls)
    app = App(site, engine, gate)
    _add_routes(app, launch)
    logging.getLogger("aiohttp.server").addFilter(journal.is_our_fault)
    http = web.Server(
        app.handle,
        handler_cancellation=True,  # a client that leaves aborts its request
        keepalive_timeout=max(options.http_timeout_keep_alive, 1),
        access_log=None,
        auto_decompress=False,
        read_bufsize=512,  # a body that has no memory yet stays in the kernel
        max_headers=64,
    )
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        gate.loop.add_signal_handler(number, signals.put_nowait, None)
    gc.freeze()  # Later collections then walk only what requests have made.
    gc.enable()
    gate.listen(sockets, http)
    journal.announce(site, sockets[0], tls is not None)
    chores = []
    if not options.disable_log_stats:
        statistics = journal.log_statistics(engine.metrics, options.log_stats_interval)
        chores.append(asyncio.create_task(statistics))
    if app.split:
        chores.append(asyncio.create_task(app.split.register(sockets[0].getsockname()[1])))

    await first(signals.get(), engine.lost.wait())
    for chore in chores:
        chore.cancel()
    app.draining = engine.error is None
    if app.draining and app.unfinished.count:
        log.info("Finishing %d requests; signal again to stop now.", app.unfinished.count)
        waits = app.unfinished.nobody.wait(), signals.get(), engine.lost.wait()
        await first(*waits, timeout_s=options.shutdown_timeout)
    death = engine.error
    if death:
        log.error("%s", death)
        await asyncio.sleep(_LAST_WORDS_S)
    engine.stop("The server is shutting down.")
    gate.close()
    http.pre_shutdown()
    await http.shutdown(_LAST_WORDS_S)
    return 1 if death else 0


def _add_routes(app: App, launch: Launch) -> None:
    options, door = app.site.options, app.site.door
    if door.task == "generate":
        store = Store(door.shares.stored)
        app.add([*completions.ROUTES, *chat.ROUTES, *responses.routes(store), *store.routes])
        app.add([*anthropic.ROUTES, *generate.ROUTES, *Scaling(app, launch).routes])
    elif door.task == "transcribe":
        from brim.api import speech

        app.add(speech.routes(launch, door))
    else:
        from brim.api import pooling

        app.add(pooling.PoolingRoutes(launch, door).routes)
    if options.enable_lora and options.allow_runtime_lora_updating:
        app.add(adapters.routes(door.adapters))
    app.add([*tokens.ROUTES, *models.routes(app.site)])
    app.add([invocations(app.routes), *Status(app, launch).routes])
    if options.server_dev_mode:
        app.add(Controls(app).routes)
    if options.kv_transfer_config:
        from brim.api.split import Split

        app.split = Split(options, app.engine.metrics)
        app.engine.on_transfers = app.split.told
