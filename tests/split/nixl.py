"""Toy engines that pull with NIXL. test_pairs.py runs them in a network namespace."""

import os
import signal
import subprocess
import sys
from unittest.mock import patch

from brim.engine.messages import Handle
from brim.transfer.cache import Cache
from brim.transfer.direct import Direct
from tests.engine.test_transfer import Node, ask, expected


def without_tcp():
    Cache.send = Cache.receive = None
    for kind in {"window": 6}, {"snapshots": 2}:
        producer, consumer = Node(nixl=True, **kind), Node(block=8, nixl=True, **kind)
        chat = [[1, 2], (3, 4, 0), [3]]
        assert consumer.finish(ask(chat, producer.lease(chat))) == [expected(chat)]
        assert [(pull.tokens, pull.error) for pull in consumer.pulls] == [(14, "")]


def lease_and_wait():
    print("port", Node(nixl=True).lease([[1, 2] * 9]).port, flush=True)
    signal.pause()


def from_a_peer_that_freezes():
    call = "from tests.split.nixl import lease_and_wait; lease_and_wait()"
    with subprocess.Popen([sys.executable, "-c", call], stdout=subprocess.PIPE, text=True) as peer:
        try:
            port = next(line for line in peer.stdout if line.startswith("port")).split()[1]
            consumer, chat = Node(nixl=True, timeout_s=1), [[1, 2] * 9]

            def read(*arguments, unfrozen=Direct.read):
                peer.send_signal(signal.SIGSTOP)
                os.waitpid(peer.pid, os.WUNTRACED)
                unfrozen(*arguments)

            with patch.object(Direct, "read", read):
                assert consumer.finish(ask(chat, Handle("127.0.0.1", int(port), "0"))) == [
                    expected(chat)
                ]
            assert consumer.pulls[0].error == "timed out"
            assert consumer.reports[-1].stats.used_blocks == 5  # which the read may yet write to
            peer.send_signal(signal.SIGCONT)
            consumer.settle()
        finally:
            peer.kill()


def on_loopback_alone():
    os.environ["UCX_TLS"] = "tcp"  # Through shared memory, a frozen process can still be read.
    from_a_peer_that_freezes()
    without_tcp()
