"""Ranks as threads, each with an interpreter of its own. Only NCCL's transport is left out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils._python_dispatch import _disable_current_modes

from brim.cluster.collectives import Collectives
from brim.cluster.groups import Group
from brim.ops.buffers import Draw
from brim.ops.cuda.layout import CudaLayout
from brim.ops.ranks import Ranks
from brim.ops.sharding import shard
from brim.weights.source import open_source
from tests.cuda.rig import ON_GPU, cuda_backend, draw_rows, step_inputs
from tests.cuda.test_models import recorded
from tests.models.scoring import transformers_scores
from tests.tiny import read_config, tiny_checkpoint

PAIRS = [(5, 40), (77, 9), (300, 300)]  # a token, and the one to be scored after it


class Pair(Group):
    def __init__(self, index, slots, barrier):
        super().__init__(2, index)
        self._slots, self._barrier = slots, barrier

    def exchange(self, own, width):
        self._slots[self.index] = np.pad(own, ((0, 0), (0, width - own.shape[1])))
        self._barrier.wait()
        parts = np.stack(self._slots)
        self._barrier.wait()
        return parts


def run_rank(folder, rank, links):
    """The first replica takes a padded step, while the second only lends its experts."""
    config, collectives = read_config(folder), Collectives("cpu")
    collectives._groups = {
        "shards": Pair(rank.shard, *links["shards", rank.replica]),
        "replicas": Pair(rank.replica, *links["replicas", rank.shard]),
    }

    def communicate(op, views):
        event = device.event()
        event.record()
        event.synchronize()
        with _disable_current_modes():
            collectives(op, [view.numpy() for view in views])

    own, source = shard(recorded(config), rank), open_source(str(folder), config)
    options = {"cold": True, "communicate": communicate}
    backend, device = cuda_backend(own, len(PAIRS), source, CudaLayout("float32"), **options)
    pooled = {own.pooled: np.zeros(2 * len(PAIRS), np.int32)}
    if rank.replica:
        return backend.run(own.idle, pooled)()
    sequences = [(pair[:1], 0, [block]) for block, pair in enumerate(PAIRS)]
    backend.run(own.body, step_inputs(own, sequences) | pooled)
    draws = draw_rows([Draw(forced=token, logprobs=0) for _, token in PAIRS])
    tile = {own.choices.rows: np.arange(len(PAIRS), dtype=np.int32), own.choices.draws: draws}
    assert device.replays > 1
    return backend.run(own.head, tile)()[own.scores.logprobs][:, 0]


@pytest.mark.skipif(ON_GPU, reason="test_servers.py has real ranks")
def test_two_replicas_of_two_shards_that_pool_their_experts_match_transformers(tmp_path):
    folder = tiny_checkpoint(tmp_path, "deepseek_v2")
    ranks = [Ranks(2, 1, 2, True, replica=r, shard=s) for r in range(2) for s in range(2)]
    links = {
        (axis, index): ([None, None], threading.Barrier(2, timeout=120))
        for axis in ("shards", "replicas")
        for index in range(2)
    }

    with ThreadPoolExecutor(len(ranks)) as pool:
        first, second, *_ = pool.map(lambda rank: run_rank(folder, rank, links), ranks)

    expected = np.concatenate([transformers_scores(folder, list(pair)) for pair in PAIRS])
    np.testing.assert_allclose([first, second], [expected] * 2, atol=1e-4)
