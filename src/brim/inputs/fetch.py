"""Fetches a request's URLs, from where the operator allows and within limits on size and time."""

import asyncio
import io
import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

import aiohttp
from yarl import URL

from brim.config.options import Options
from brim.errors import RequestError, SetupError
from brim.inputs.attachments import Kind

Claim = Callable[[int], None]  # is told a file's size so far, and raises if that is too much

_MOST_REDIRECTS = 5
_MOST_URL_CHARS = 8192
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    """An IPv6 address that stands for an IPv4 one is judged as that."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


def _public_socket(info: Any) -> socket.socket:
    """Checks the very address that is about to be used, so no name can resolve its way past."""
    family, kind, protocol, _, (address, *_) = info
    if not is_public(address):
        raise PermissionError(
            "its address is not a public one. --allowed-media-domains can allow its host"
        )
    return socket.socket(family, kind, protocol)


class Fetcher:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._hosts = {host.lower() for host in options.allowed_media_domains}
        self._folder = None
        if given := options.allowed_local_media_path:
            self._folder = Path(given).expanduser().resolve()
            if not self._folder.is_dir():
                raise SetupError(f"--allowed-local-media-path: {given} is not a folder.")

    async def fetch(self, kind: Kind, text: str, claim: Claim) -> bytes | Path:
        options = self._options
        deadline_s = options.image_fetch_timeout if kind == "image" else options.video_fetch_timeout
        try:
            if len(text) > _MOST_URL_CHARS:
                raise ValueError(f"it is not a data URL, and has over {_MOST_URL_CHARS} characters")
            url = URL(text)
            if url.scheme == "file":
                return self._local(url)
            async with asyncio.timeout(deadline_s):
                return await self._download(url, claim)
        except TimeoutError:
            why = f"it took over {deadline_s:g} s (VLLM_{kind.upper()}_FETCH_TIMEOUT)"
        except aiohttp.ClientConnectorError as error:
            why = str(error.os_error)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            why = str(error)[:300]
        shown = text[:200].partition("?")[0]  # a signed URL's query is a secret
        raise RequestError(f"The {kind} at {shown!r} was not fetched: {why}.", "messages")

    def _local(self, url: URL) -> Path:
        if self._folder is None:
            raise PermissionError("local files need --allowed-local-media-path")
        path = Path(url2pathname(url.raw_path)).resolve()
        if url.host not in (None, "localhost") or not path.is_relative_to(self._folder):
            raise PermissionError("it is outside --allowed-local-media-path")
        if not path.is_file():
            raise FileNotFoundError("there is no such file")
        return path

    async def _download(self, url: URL, claim: Claim) -> bytes:
        for _ in range(1 + _MOST_REDIRECTS):
            async with self._session(url) as session, session.get(url, allow_redirects=False) as it:
                if it.status not in (301, 302, 303, 307, 308) or "Location" not in it.headers:
                    return await _body(it, claim)
                if not self._options.media_url_allow_redirects:
                    raise PermissionError("it redirects, and VLLM_MEDIA_URL_ALLOW_REDIRECTS is off")
                url = url.join(URL(it.headers["Location"]))
        raise ValueError(f"it redirects more than {_MOST_REDIRECTS} times")

    def _session(self, url: URL) -> aiohttp.ClientSession:
        """Each hop is judged afresh. A host that the operator lists may be a private one."""
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("a URL must begin with http://, https://, data: or file://")
        if self._hosts and not self._hosts & {url.host, url.raw_host}:
            raise PermissionError(f"{url.host} is not among --allowed-media-domains")
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=None if self._hosts else _public_socket),
            headers={"User-Agent": "brim", "Accept-Encoding": "identity"},
            auto_decompress=False,
        )


async def _body(response: aiohttp.ClientResponse, claim: Claim) -> bytes:
    if response.status != 200:
        raise ValueError(f"its server answered {response.status}")
    claim(response.content_length or 0)
    with io.BytesIO() as body:
        async for piece in response.content.iter_any():
            claim(body.tell() + len(piece))
            body.write(piece)
        return body.getvalue()
