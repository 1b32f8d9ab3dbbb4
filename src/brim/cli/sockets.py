"""Claims the server's address before the model loads, without yet answering on it."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from brim.errors import SetupError

# Names a descriptor, already bound, on which a router's own server is to listen.
HANDED_OVER = "BRIM_SOCKET"


class _Claim(socket.socket):
    """Linux lets two sockets with SO_REUSEADDR bind one port until either listens. So that a
    server that is still loading keeps its port, the option is set only once it is needed."""

    def claim(self, address: tuple[Any, ...]) -> None:
        try:
            self.bind(address)
        except OSError:  # perhaps only the last server's closed connections are in the way
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.bind(address)

    def listen(self, backlog: int = socket.SOMAXCONN, /) -> None:
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # connections inherit it
        try:
            super().listen(backlog)
        except OSError as error:
            raise _refusal(error, "{}:{}".format(*self.getsockname()), "--port") from None


def _refusal(error: Exception, where: str, flag: str) -> SetupError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return SetupError(f"{where} is already in use. Stop what uses it, or pass another {flag}.")
    reason = getattr(error, "strerror", None) or error
    flags = flag if flag == "--uds" else f"--host and {flag}"
    return SetupError(f"Cannot listen on {where}: {reason}. Check {flags}.")


@contextmanager
def bound(
    host: str, port: int, uds: str | None = None, flag: str = "--port"
) -> Iterator[list[socket.socket]]:
    with ExitStack() as held:
        try:
            if descriptor := os.environ.pop(HANDED_OVER, None):
                sockets: list[socket.socket] = [held.enter_context(_Claim(fileno=int(descriptor)))]
            else:
                sockets = [_bind_unix(Path(uds), held)] if uds else _bind_tcp(host, port, held)
        except (OSError, UnicodeError) as error:
            raise _refusal(error, uds or f"{host}:{port}", "--uds" if uds else flag) from None
        yield sockets


def address_of(listener: socket.socket) -> str:
    """As in a URL that reaches it from this machine."""
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind_tcp(host: str, port: int, held: ExitStack) -> list[socket.socket]:
    """A name such as localhost gets a socket for each of its addresses that this machine has."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys((family, address) for family, _, _, _, address in found))
    sockets: list[socket.socket] = []
    for tried, (family, (ip, _, *scope)) in enumerate(addresses, 1):
        try:
            each = held.enter_context(_Claim(family))
            each.claim((ip, port, *scope))
        except OSError as error:
            absent = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
            if absent and (sockets or tried < len(addresses)):
                continue
            raise
        port = each.getsockname()[1]
        sockets.append(each)
    return sockets


def _bind_unix(path: Path, held: ExitStack) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # left by a server that died
                path.unlink()
    listener = held.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    held.callback(path.unlink, missing_ok=True)
    return listener
