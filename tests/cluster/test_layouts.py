"""Every kind of layer, cut every way, on the reference back end, with a thread for each rank."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from brim.cluster.collectives import Collectives
from brim.cluster.mesh import Mesh
from brim.cluster.seat import Seat
from brim.cluster.team import Leader, Wires, follow
from brim.cluster.wire import RankLost
from brim.engine.build import build
from brim.engine.core import Engine
from brim.engine.messages import Blueprint, Sampling, Submit
from brim.errors import SetupError
from brim.ops.buffers import Limits
from brim.ops.ranks import Ranks
from brim.weights.source import open_source
from tests.models.scoring import random_tokens, transformers_scores
from tests.models.test_transformers import ALTERNATING, SHARING
from tests.reference import ReferenceBackend
from tests.tiny import read_config, tiny_checkpoint
from tests.tiny_quantized import quantize

TOKENS, BLOCKS = random_tokens(70), 24


class Closing(Mesh):
    """A thread's end does not close its sockets, as a process's does."""

    def __init__(self, blueprint, seat, held):
        super().__init__(blueprint, seat)
        self._held = held

    def wire(self, rank, purpose):
        wire = super().wire(rank, purpose)
        self._held.enter_context(wire.socket)
        return wire


def scores_on(layout, folder):
    """The first replica has the prompt, and any others only lend their experts."""
    config, seat = read_config(folder), Seat(f"\0brim-test-{secrets.token_hex(8)}")
    limits = Limits(32, 1, 128, 1, 32, 16, config["vocab_size"])
    ranks = [rank for replica in layout.along("replica") for rank in replica.team()]
    blueprints = [Blueprint(config, limits, ranks=rank) for rank in ranks]
    shards = [build(blueprint)[0] for blueprint in blueprints]

    def run(blueprint, shard):
        me, collectives = blueprint.ranks, Collectives("cpu")
        backend = ReferenceBackend(shard, BLOCKS, collectives)
        backend.load(open_source(str(folder), config), lambda done, total: None)
        with ExitStack() as held, suppress(RankLost):
            mesh = held.enter_context(closing(Closing(blueprint, seat, held)))
            collectives.connect(mesh)
            wires = Wires.connect(mesh, bool(shard.pooled), caches=False)
            if me != me.leader:
                return follow(backend, shard, wires.runs[0])
            leader = Leader(backend, shard, me.stages, wires.runs, wires.partners)
            engine, outputs = Engine(leader, shard, BLOCKS, stages=me.stages), []
            if not me.replica:
                prompt = np.array(TOKENS, np.int32).tobytes()
                engine.submit(Submit(0, prompt, Sampling(0, prompt_logprobs=0)))
            while engine.busy:
                outputs += engine.step().outputs
            leader.leave()
            return b"".join(each.prompt_logprobs.logprobs for each in outputs)

    with ThreadPoolExecutor(len(ranks)) as pool:
        return np.frombuffer(b"".join(filter(None, pool.map(run, blueprints, shards))), np.float32)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("llama-biases", Ranks(stages=2, shards=2)),
        ("llama-odd-sizes", Ranks(shards=6)),
        ("llama-tied-fp16", Ranks(stages=2, shards=4)),
        ("qwen3-moe-stepped", Ranks(replicas=3, stages=3, whole_experts=True)),
        ("deepseek-v2-grouped", Ranks(shards=3)),
        ("glm4-moe", Ranks(replicas=2, shards=2, whole_experts=True)),
        ("gemma3", Ranks(stages=2, shards=2)),
        ("gemma4-experts", Ranks(replicas=2, stages=2, shards=2, whole_experts=True)),
        ("gpt-oss", Ranks(stages=2, shards=2)),
        ("qwen3.5-moe", Ranks(stages=3, shards=2)),
    ],
)
def test_a_layout_matches_transformers(checkpoint, variant, layout):
    exact = transformers_scores(checkpoint(variant), TOKENS)

    np.testing.assert_allclose(scores_on(layout, checkpoint(variant)), exact, atol=2e-4)


@pytest.mark.parametrize("form", ["gptq-int8", "fp8-block"])
def test_quantized_weights_are_cut_too(tmp_path, form):
    folder = tiny_checkpoint(tmp_path / "model", "qwen3_moe", head_dim=32, moe_intermediate_size=96)
    exact = transformers_scores(quantize(folder, form), TOKENS)

    np.testing.assert_allclose(scores_on(Ranks(shards=2), folder), exact, atol=2e-4)


def test_stages_part_before_the_caches_that_layers_share_and_pass_on_the_embeddings(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ALTERNATING * 3}
    folder = tiny_checkpoint(tmp_path, "gemma4_text", **SHARING | layers)

    scores = scores_on(Ranks(stages=3, shards=2), folder)

    np.testing.assert_allclose(scores, transformers_scores(folder, TOKENS), atol=2e-4)
    with pytest.raises(SetupError, match="at most 3 stages"):
        scores_on(Ranks(stages=4), folder)
