"""Every URL here names a server or a folder of the test's own."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from brim.config.options import Options
from brim.errors import RequestError
from brim.inputs.fetch import Fetcher, is_public

OURS = {"allowed_media_domains": ("127.0.0.1",)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/stall":
            return self.server.over.wait()
        places = {"/moved": "/file", "/loop": "/loop", "/local": "file:///picture"}
        places["/away"] = f"http://localhost:{self.server.server_port}/file"
        self.send_response(302 if self.path in places else 404 if self.path == "/gone" else 200)
        if self.path in places:
            self.send_header("Location", places[self.path])
        if self.path == "/huge":
            self.send_header("Content-Length", 10**12)
        self.end_headers()
        return self.wfile.write(b"x" * (2000 if self.path == "/long" else 1000))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.over = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def fetch(url, **options):
    def claim(size):
        if size > 1000:
            raise ValueError("over the 1,000 bytes")

    return asyncio.run(Fetcher(Options(**options)).fetch("image", url, claim))


@pytest.mark.parametrize("path", ["/file", "/moved"])
def test_a_listed_host_is_fetched_from(web, path):
    assert fetch(web.url + path, **OURS) == b"x" * 1000


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
def test_by_default_a_private_address_is_never_connected_to(web, host):
    with pytest.raises(RequestError, match="not a public one|canonical"):  # noqa: RUF043
        fetch(f"http://{host}:{web.server_port}/file")

    assert web.asked == []


def test_addresses_are_judged_by_where_they_lead():
    private = "10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 :: "
    private += "fe80::1 fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: ::10.0.0.1"

    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["11.0.0.1", "2600::1", "64:ff9b::11.0.0.1"]))


@pytest.mark.parametrize(
    "path, options, words",
    [
        ("/away", {}, "not among --allowed-media-domains"),
        ("/local", {}, "must begin with"),
        ("/loop", {}, "more than 5 times"),
        ("/moved", {"media_url_allow_redirects": False}, "REDIRECTS"),
        ("/gone", {}, "404"),
        ("/huge", {}, "over the 1,000 bytes"),
        ("/long", {}, "over the 1,000 bytes"),
        ("/stall", {"image_fetch_timeout": 0.05}, "took over 0.05 s"),
    ],
)
def test_a_fetch_that_breaks_a_rule_is_refused(web, path, options, words):
    with pytest.raises(RequestError, match=words):
        fetch(web.url + path, **OURS | options)

    assert "/file" not in web.asked


def test_only_files_in_the_allowed_folder_are_read(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (inside := folder / "my cat #1.png").touch()
    (outside := tmp_path / "open secret").touch()
    (folder / "link").symlink_to(outside)
    allowed = {"allowed_local_media_path": str(folder)}

    assert fetch(inside.as_uri(), **allowed) == inside
    with pytest.raises(RequestError, match="need --allowed-local-media-path"):
        fetch(inside.as_uri())
    for path in (outside, folder / "link", folder / ".." / outside.name, tmp_path / "absent"):
        with pytest.raises(RequestError, match="outside"):
            fetch(path.as_uri(), **allowed)
