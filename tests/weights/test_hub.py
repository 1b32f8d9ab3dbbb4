"""Models from the Hub: the real client, against a stand-in for the Hub on a loopback port."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.tiny import tiny_checkpoint

COMMIT = "c0ffee00" * 5
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{{ 'Answer:' }}"
START = """
import os, sys
from brim.errors import SetupError
from brim.weights.files import ModelFiles
try:
    files = ModelFiles(*(argument or None for argument in sys.argv[1:]))
    assert files.json("config.json") and files.find("vocab.txt") is None
    if "TEMPLATE" in os.environ:
        from brim.inputs.chat import template_sources
        sys.stderr = sys.stdout
        print(template_sources(files, {})["default"])
    print(files.weights(), "huggingface_hub.file_download" in sys.modules)
except SetupError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        if hub.silent:
            hub.closing.wait()
        elif "/org/model" not in path:
            self.answer(404, code="RepoNotFound")
        elif path.endswith("/revision/v9"):
            self.answer(404, code="RevisionNotFound")
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.answer(
                200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
            )
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, code="GatedRepo")
        else:
            self.answer(200, hub.files[path.rpartition("/")[2]])

    do_HEAD = do_GET

    def answer(self, status, body=b"{}", code=None):
        self.send_response(status)
        in_lfs = self.path.endswith(".safetensors")
        digest = hashlib.sha256(body) if in_lfs else hashlib.sha1(b"blob %d\0" % len(body) + body)
        headers = {"Content-Length": len(body), "ETag": digest.hexdigest()}
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "X-Error-Code": code}).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    silent, token, prefix = False, None, ()

    def __init__(self, files, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.home, self.asked, self.closing = files, home, [], threading.Event()
        self.cached = home / "hub" / "models--org--model"
        self.snapshot = self.cached / "snapshots" / COMMIT

    def start(self, model="org/model", revision="", token="", folder="", **variables):
        """What a fresh process says: the weights' folder and whether it imported the client."""
        self.asked.clear()
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.home)}
        env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        command = [*self.prefix, sys.executable, "-c", START, model, revision, token, str(folder)]
        return subprocess.check_output(command, env=env, text=True, timeout=60).strip()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("sharded"), shard="150KB")
    extras = {"pytorch_model.bin": b"pickle", "consolidated.safetensors": b"another copy"}
    return {path.name: path.read_bytes() for path in folder.iterdir()} | extras


@pytest.fixture
def hub(files, tmp_path):
    with Hub(dict(files), tmp_path) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    assert hub.start() == f"{hub.snapshot} True"
    needed = {name for name in hub.files if name.startswith(("model", "config"))}
    assert {path.name for path in hub.snapshot.iterdir()} == needed

    assert hub.start() == hub.start(revision=COMMIT) == f"{hub.snapshot} False"
    assert hub.asked == []


def test_a_partial_download_is_finished(hub):
    hub.start()
    shard = max(hub.snapshot.glob("model-*"))
    shard.resolve().unlink()

    assert shard.name in hub.start(HF_HUB_OFFLINE="1")
    assert hub.start() == f"{hub.snapshot} True"
    assert shard.read_bytes() == hub.files[shard.name]
    assert {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path} == {shard.name}


def test_a_cache_that_a_crash_damaged_mends_itself(hub):
    hub.start()
    cut = max(hub.snapshot.glob("model-*")), *hub.snapshot.glob("*.json")
    for path in (*cut, *hub.cached.glob("brim/*")):
        path.write_bytes(path.read_bytes()[:-10])
    (hub.cached / "refs" / "main").write_bytes(b"\0\xff" * 20)

    assert hub.start() == f"{hub.snapshot} True"
    assert all(path.read_bytes() == hub.files[path.name] for path in cut)


def test_a_cut_template_is_fetched_again_and_one_that_may_be_edited_is_reported(hub):
    hub.files["chat_template.jinja"] = TEMPLATE.encode()
    cached, whole = hub.snapshot / "chat_template.jinja", hub.start(TEMPLATE="1")
    assert whole.startswith(f"{TEMPLATE}\n")

    for length in (0, 40):
        cached.write_text(TEMPLATE[:length])
        assert hub.start(TEMPLATE="1") == whole
    cached.write_text(working := TEMPLATE[:50])

    assert f"cut short. Delete {cached.resolve()} to" in hub.start(TEMPLATE="1")
    assert cached.read_text() == working


def test_a_cache_that_cannot_be_written_is_explained(hub):
    hub.home.chmod(0o500)
    if os.geteuid() == 0:  # Root may write anywhere, until it gives up that capability.
        hub.prefix = "setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"

    assert "writable, with room, or set --download-dir" in hub.start()


def test_what_another_program_cached_starts_without_the_hub(hub):
    hub.start()
    for listing in hub.cached.glob("brim/*"):
        listing.unlink()

    assert hub.start(HF_HUB_OFFLINE="1").startswith(f"{hub.snapshot} ")
    assert hub.asked == []
    hub.silent = True
    assert hub.start().startswith(f"{hub.snapshot} ")


def test_a_gated_model_needs_a_token(hub, tmp_path):
    hub.token = "hf_test"

    assert "is gated" in (said := hub.start()) and "--hf-token" in said
    assert hub.start(token="hf_test", folder=tmp_path / "own").startswith(str(tmp_path / "own"))


def test_a_model_that_cannot_be_had_is_explained(hub):
    assert "org/modle is neither a folder nor a model" in hub.start("org/modle")
    assert "has no --revision v9" in hub.start(revision="v9")
    assert "is not a branch" in hub.start(revision="../../x")
    assert "HF_HUB_OFFLINE" in hub.start(HF_HUB_OFFLINE="1")

    hub.files = {name: hub.files[name] for name in ("config.json", "pytorch_model.bin")}
    assert "only pytorch_model.bin" in hub.start()
    assert not any("pytorch_model" in path for path in hub.asked)
