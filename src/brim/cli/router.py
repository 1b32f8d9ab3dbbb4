"""`brim router`, in front of servers that run already or of ones that it starts."""

import argparse
import asyncio
import ctypes
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar
from urllib.parse import urlsplit

import uvloop
from aiohttp import web

from brim.api.router import Router
from brim.cli.main import COMMANDS
from brim.cli.sockets import HANDED_OVER, address_of, bound
from brim.config.flags import Parser
from brim.config.values import convert
from brim.errors import EngineError
from brim.memory.process import allow_open_files
from brim.ops.cuda.card import find_cards

log = logging.getLogger("brim")
Item = TypeVar("Item")
_SHUTDOWN_S = 30.0
_POLL_S = 0.5
_CHOSEN_FOR_SERVERS = "--host", "--port", "--uds", "--kv-transfer-config"
_SET_PARENT_DEATH_SIGNAL = 1


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://10.0.0.1:8100")
    return text.rstrip("/")


def size(text: str) -> int:
    return int(convert("memory_budget", text, []))


def _options(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="brim router", description=COMMANDS["router"], allow_abbrev=False)
    add = parser.add_argument
    for kind in "prefill", "decode":
        add(
            f"--{kind}",
            type=_url,
            nargs="+",
            action="extend",
            default=[],
            metavar="URL",
            help=f"The {kind} servers.",
        )
    add("--host", default="127.0.0.1", help="The address to listen on. Default: %(default)s.")
    add("--port", type=int, default=8000, help="The port; 0 takes a free one. Default: 8000.")
    add(
        "--memory-budget",
        type=size,
        default="512MiB",
        metavar="SIZE",
        help="What requests may hold in the router. A body may be an eighth. Default: 512MiB.",
    )
    add(
        "--health-timeout",
        type=float,
        default=10.0,
        metavar="SECONDS",
        help="A server that is silent for this long loses its requests to others. Default: 10.",
    )
    add(
        "--servers",
        type=int,
        nargs=2,
        default=(1, 1),
        metavar=("PREFILL", "DECODE"),
        help="How many of each kind --serve starts. Default: 1 1.",
    )
    add(
        "--serve",
        nargs=argparse.REMAINDER,
        help="Start the servers too, dividing this machine's cores and GPUs among them. "
        "All that follows is for `brim serve`.",
    )
    options = parser.parse_args(words)
    named = bool(options.prefill) + bool(options.decode)
    if named != (0 if options.serve else 2):
        parser.error("give either --prefill URL... --decode URL..., or --serve MODEL")
    for word in options.serve or ():
        if (flag := word.partition("=")[0].replace("_", "-")) in _CHOSEN_FOR_SERVERS:
            parser.error(f"the router sets its servers' {flag}; its own options go before --serve")
    if min(options.servers) < 1 or not 0 < options.health_timeout < 1e9:
        parser.error("--servers and --health-timeout must be above zero")
    if options.memory_budget < 1 << 20 or not 0 <= options.port < 2**16:
        parser.error("--memory-budget must be at least 1MiB, and --port from 0 to 65535")
    return options


def run(words: Sequence[str]) -> int:
    options = _options(words)
    allow_open_files(65536)
    with ExitStack() as stack:
        sockets = stack.enter_context(bound(options.host, options.port, None))
        kinds = ["prefill"] * options.servers[0] + ["decode"] * options.servers[1]
        children = []
        for number, kind in enumerate(kinds if options.serve else ()):
            url, child = stack.enter_context(_server(options.serve, kind, number, len(kinds)))
            getattr(options, kind).append(url)
            children.append(child)
        uvloop.run(_route(options, sockets, children))
    return 0


def _share(items: Sequence[Item], number: int, count: int) -> Sequence[Item]:
    """An equal run of them or, if there are too few, one that others have too."""
    start = number * len(items) // count
    return items[start : max(start + 1, (number + 1) * len(items) // count)]


@contextmanager
def _server(
    words: list[str], kind: str, number: int, count: int
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    role = "kv_producer" if kind == "prefill" else "kv_consumer"
    settings = json.dumps({"kv_connector": "NixlConnector", "kv_role": role})
    flags = "--host", "127.0.0.1", "--kv-transfer-config", settings
    env = os.environ | {"VLLM_NIXL_SIDE_CHANNEL_PORT": "0"}
    if cards := _share(find_cards(), number, count):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in cards)

    def confine() -> None:
        os.sched_setaffinity(0, _share(sorted(os.sched_getaffinity(0)), number, count))
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)

    with bound("127.0.0.1", 0) as [listener]:  # handed over, so that nothing can take its port
        url = f"http://{address_of(listener)}"
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "brim", "serve", *words, *flags],
            env=env | {HANDED_OVER: str(listener.fileno())},
            pass_fds=[listener.fileno()],
            process_group=0,  # Ctrl-C reaches only the router, which finishes its requests first
            preexec_fn=confine if sys.platform == "linux" else None,
        )
    with child:
        try:
            yield url, child
        finally:
            child.terminate()


async def _route(
    options: argparse.Namespace,
    sockets: Sequence[socket.socket],
    children: Sequence[subprocess.Popen[bytes]],
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def signalled() -> None:
        if stop.is_set():  # a second signal does not wait for requests
            for child in children:
                child.kill()
            os._exit(0)
        stop.set()

    async def until_a_child_ends() -> None:
        while all(child.poll() is None for child in children):
            await asyncio.sleep(_POLL_S)

    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, signalled)
    router = Router(options.prefill, options.decode, options.memory_budget, options.health_timeout)
    http = web.Server(
        router.handle,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        read_bufsize=4096,
    )
    runner = web.ServerRunner(http, shutdown_timeout=_SHUTDOWN_S)

    async def listen() -> None:
        with suppress(TimeoutError):  # Others' servers may come later, or never.
            await asyncio.wait_for(router.ready.wait(), None if children else 1)
        for each in sockets:
            await web.SockSite(runner, each, backlog=socket.SOMAXCONN).start()
        host, port = sockets[0].getsockname()[:2]
        log.info(
            "Serving as the router at http://%s:%d", f"[{host}]" if ":" in host else host, port
        )
        await stop.wait()

    await runner.setup()
    waits = [listen(), router.watch(), stop.wait(), until_a_child_ends()]
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
        if not stop.is_set():
            raise EngineError("A server has ended, so the router ends too. Its log is above.")
    finally:
        await runner.cleanup()
        for task in tasks:
            task.cancel()
        for child in children:
            child.terminate()
        await router.session.close()
