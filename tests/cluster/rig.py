"""What the tests of whole servers share."""

import copy
from contextlib import contextmanager, suppress

import psutil

from tests.servers import eventually, frozen

SMALL = "--max-model-len", 2048, "--threads", 1
LONG = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}


def at_port(running, port):
    other = copy.copy(running)
    other.url, other.port = f"http://127.0.0.1:{port}", port
    return other


def health(running):
    """The status, or None if nothing answers."""
    with suppress(OSError):
        return running.call("/health")[0]
    return None


def complete(running, tokens, replica=None, **fields):
    body = {"prompt": [5, 6, 7], "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
    answer = running.json("/v1/completions", body | fields, headers)
    assert answer["usage"]["completion_tokens"] == tokens
    return answer["choices"][0]["text"]


def begun(running, body=LONG, headers=None):
    """A stream whose first token has come."""
    stream = running.send(body | {"stream": True}, headers).getresponse()
    assert stream.readline().startswith(b"data: {")
    return stream


@contextmanager
def unfinished(running, replica, body=LONG):
    """A stream that cannot end within the block, since a rank that it needs is stopped."""
    with frozen(workers(running)[0]):
        headers = {"X-data-parallel-rank": str(replica)}
        yield running.send(body | {"stream": True}, headers).getresponse()


def workers(running):
    """In the ranks' order."""
    found = [each for each in running.tree() if "brim.engine.worker" in each.cmdline()]
    return sorted(found, key=lambda each: (each.create_time(), each.pid))


def all_end(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    eventually(lambda: not any(map(alive, processes)), 30)
