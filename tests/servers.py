"""The real `brim serve`, in a process of its own, on a free loopback port."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import psutil

# The kernel gives ports from 32768 up to connections and to binds of port 0, at any moment.
_NAMED_PORTS = range(24000, 29000)
_claims = ExitStack()
PATIENT = "--rank-timeout", 300


def free_ports(count):
    """In a row, for a server that must be told its port. They stay ours until this process ends:
    it holds the UDP ports of the same numbers, which another process of tests would ask for."""
    for first in _NAMED_PORTS:
        with ExitStack() as held, suppress(OSError):
            for port in range(first, first + count):
                held.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            _claims.push(held.pop_all())
            return range(first, first + count)
    raise RuntimeError("there is no free port")


def free_port():
    return free_ports(1)[0]


class Server:
    def __init__(self, process, announcement="Serving .*"):
        self.process = process
        self._announcement = announcement
        self.url = None
        self._lines = []
        self._announced = threading.Event()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self._announced.wait()
        if self.url is None:
            raise RuntimeError(f"brim serve ended with status {process.wait()}:\n{self.log}")
        self.port = int(self.url.rpartition(":")[2])

    def _read_log(self):
        for line in self.process.stdout:
            self._lines.append(line)
            if found := re.search(rf"{self._announcement} at (https?://\S+)", line):
                self.url = found[1]
                self._announced.set()
        self._announced.set()

    @property
    def log(self):
        return "".join(self._lines)

    def wait(self, timeout_s=90):
        """The exit status, once the whole log has been read."""
        status = self.process.wait(timeout_s)
        self._reader.join(timeout_s)
        return status

    def tree(self):
        main = psutil.Process(self.process.pid)
        return [main, *main.children(recursive=True)]

    def client(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def call(self, path, body=None, headers=None, method=None):
        """The status, headers and bytes of the answer. A dict is sent as JSON."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            answer = direct.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.headers, answer.read()

    def send(self, body, headers=None):
        """A completion's connection. A stream's head comes once the engine has been sent it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        return connection

    def json(self, path, body=None, headers=None, status=200):
        got, _, data = self.call(path, body, headers)
        assert got == status, data
        return json.loads(data)

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.call("/metrics")[2].decode())
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


def eventually(condition, deadline_s=90):
    """Poll for a state of another process, which sends no event."""
    end = time.monotonic() + deadline_s
    while not condition():
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.01)


@contextmanager
def frozen(engine):
    """While it is stopped, whatever is sent stays unfinished. Start its server with PATIENT."""
    engine.suspend()
    try:
        yield engine
    finally:
        with suppress(psutil.NoSuchProcess):
            engine.resume()


@contextmanager
def server(model, *flags, env=None, split=False):
    """With `split`, it is a router in front of a prefill and a decode server of its own."""
    words = ["router", "--port", 0, "--serve", model] if split else ["serve", model, "--port", 0]
    process = subprocess.Popen(
        [sys.executable, "-m", "brim", *map(str, [*words, *flags])],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | (env or {}),
    )
    try:
        yield Server(process, "Serving as the router") if split else Server(process)
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
