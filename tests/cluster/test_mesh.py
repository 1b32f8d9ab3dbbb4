"""Ranks meet, whatever else reaches their port, and say so if theirs leads somewhere else."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from brim.cluster import mesh
from brim.cluster.seat import Seat
from brim.engine.messages import Blueprint
from brim.errors import SetupError
from brim.ops.buffers import Limits
from brim.ops.ranks import Ranks
from tests.servers import eventually, free_port
from tests.split.fuzzing import damaged, rounds

HELLO = mesh._Hello("wrong", "digest", 1, "127.0.0.1", 1, "name", "key")


def meet(shard, address, secret="secret"):
    blueprint = Blueprint({}, Limits(8, 1, 8, 0, 8, 1, 8), ranks=Ranks(shards=2, shard=shard))
    return closing(mesh.Mesh(blueprint, Seat(address, secret)))


def greet(shard, address):
    with meet(shard, address) as met:
        wire = met.wire(met.me.along("shard")[1 - shard], "greeting")
        with wire.socket:
            wire.write(bytes([shard]))
            return wire.read(1)[0]


def listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def test_strangers_at_the_meeting_change_nothing():
    address = "127.0.0.1", free_port()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(greet, 0, address)
        eventually(lambda: listening(address))
        for noise in rounds(200):
            with socket.create_connection(address, 20) as stranger, suppress(OSError):
                stranger.sendall(damaged(noise, HELLO))
                stranger.shutdown(socket.SHUT_WR)
                stranger.recv(1)
            assert not first.done(), first.exception()

        assert (greet(1, address), first.result()) == (0, 1)


def test_a_rank_that_reaches_something_else_names_the_options():
    with socket.create_server(("127.0.0.1", 0)) as other, ThreadPoolExecutor() as pool:
        for noise in rounds(100):
            rank = pool.submit(meet, 1, other.getsockname(), secret="")
            with other.accept()[0] as connection, suppress(OSError):
                connection.recv(4096)
                connection.sendall(damaged(noise, mesh._Roll([HELLO])))

            with pytest.raises(SetupError):
                rank.result()
