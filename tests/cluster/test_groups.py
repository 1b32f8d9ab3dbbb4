"""Each kind of group against NumPy, with threads for ranks."""

import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
import torch

from brim.cluster.distributed import GlooGroup, NcclGroup
from brim.cluster.groups import SharedGroup
from brim.cluster.wire import RankLost, Wire
from brim.ops.ranks import deal_columns

ROWS, WIDTH = 1200, 700  # several slots' worth


class NcclCalls(NcclGroup):
    """NCCL's calls, on Gloo."""

    device, _connect = "cpu", GlooGroup._connect


KINDS = {
    "shared": SharedGroup,
    "gloo": lambda index, wires: GlooGroup(index, wires, "127.0.0.1"),
    "nccl": lambda index, wires: NcclCalls(index, wires, "127.0.0.1"),
}


def on_each(kind, size, work):
    wires = [[] for _ in range(size)]
    for pair in combinations(range(size), 2):
        for own, peer, end in zip(pair, pair[::-1], socket.socketpair(), strict=True):
            wires[own].append(Wire(end, f"rank {peer}"))
    with ThreadPoolExecutor(size) as pool:
        groups = list(pool.map(KINDS[kind], range(size), wires))
        return list(pool.map(work, groups))


def values(kind, rank):
    """As a back end hands them over: a CPU's rows have gaps."""
    rows = np.random.default_rng(rank).standard_normal((ROWS, WIDTH + 16), np.float32)[:, :WIDTH]
    return torch.tensor(rows) if kind == "nccl" else rows


@pytest.mark.parametrize("kind", KINDS)
def test_three_ranks_sum_join_gather_and_reduce(kind):
    runs, third = deal_columns(WIDTH, 3), ROWS // 3

    def work(group):
        summed, joined, gathered, reduced = (values(kind, group.index) for _ in range(4))
        group.sum(summed)
        mine = runs[group.index]
        group.join(values(kind, group.index)[:, mine.start : mine.stop], joined)
        group.gather(gathered)
        group.reduce(reduced)
        return summed, joined, gathered, group.run(reduced, group.index)

    a, b, c = given = [values("shared", rank) for rank in range(3)]
    slack = 1e-5 if kind == "nccl" else 0
    for rank, results in enumerate(on_each(kind, 3, work)):
        expected = (
            a + b + c,
            np.hstack([each[:, run] for each, run in zip(given, runs, strict=True)]),
            np.vstack([each[i * third :][:third] for i, each in enumerate(given)]),
            (a + b + c)[rank * third :][:third],
        )
        for result, wanted in zip(results, expected, strict=True):
            assert np.abs(np.asarray(result) - wanted).max() <= slack


@pytest.mark.parametrize("kind", KINDS)
def test_a_stage_hands_its_rows_to_the_next(kind):
    def work(group):
        group.hand_over(x := values(kind, group.index))
        return x

    for x in on_each(kind, 2, work):
        assert np.array_equal(x, values("shared", 0))


def test_a_rank_that_waits_for_a_dead_one_is_told_which():
    def work(group):
        if group.index:
            group._wires[0].socket.close()
        else:
            group.sum(values("shared", 0))

    with pytest.raises(RankLost, match="rank 1"):
        on_each("shared", 2, work)
