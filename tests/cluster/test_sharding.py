"""What each rank is given, before any process starts."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.engine.build import build, distinct_ranks
from brim.engine.messages import Blueprint
from brim.errors import SetupError
from brim.ops.buffers import Limits
from brim.ops.opset import Collective
from brim.ops.parameters import Matrix, Stack
from brim.ops.ranks import Ranks, deal, deal_columns
from tests.tiny import read_config

CONFIGS = Path(__file__).parents[1] / "memory/configs"
LITE = read_config(CONFIGS / "deepseek-v2-lite")
SMALL = LITE | {"num_hidden_layers": 4, "n_routed_experts": 8}
quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def blueprint_for(config, ranks):
    return Blueprint(config, Limits(64, 4, 256, 1, 32, 8, config["vocab_size"]), ranks=ranks)


def everyone(layout):
    return [rank for replica in layout.along("replica") for rank in replica.team()]


def weights_held(config, rank):
    held = Counter()
    for owner in build(blueprint_for(config, rank))[1].places:
        matrices = owner.matrices if isinstance(owner, Stack) else [owner]
        for matrix in (each for each in matrices if isinstance(each, Matrix)):
            for part in matrix.parts:
                held[part.name] += part.outputs * matrix.inputs
    return held


@quick
@given(st.integers(1, 5000), st.integers(1, 16), st.sampled_from([1, 32]))
def test_runs_cover_everything_once_and_the_first_is_the_longest(width, hands, least):
    for runs in deal(width, hands, least), deal_columns(width, hands, 128, least):
        assert [at for run in runs for at in run] == list(range(width))
        assert len(runs) == hands and len(runs[0]) == max(map(len, runs))
        assert all(run.start % least == 0 for run in runs if run)
        assert all(runs) or width <= (hands - 1) * least


@pytest.mark.parametrize(
    "layout",
    [Ranks(shards=3), Ranks(stages=2, shards=2), Ranks(replicas=2, shards=2, whole_experts=True)],
    ids=str,
)
def test_the_ranks_hold_each_weight_once_between_them(layout):
    whole = weights_held(SMALL, Ranks())
    shares = sum((weights_held(SMALL, rank) for rank in everyone(layout)), Counter())

    assert shares.keys() == whole.keys()
    for name, size in whole.items():
        copies = 1 if ".experts." in name else layout.replicas
        if name.endswith(("mlp.gate", "kv_a_proj_with_mqa")):  # small, and needed whole
            copies *= layout.shards
        assert shares[name] / size == pytest.approx(copies, rel=2e-3), name


def test_a_layer_of_experts_with_shared_ones_costs_two_sums():
    body = build(blueprint_for(SMALL, Ranks(shards=2)))[0].body

    kinds = Counter(op.kind for op in body.ops if isinstance(op, Collective))
    assert kinds == {"join": 1, "sum": 2 * SMALL["num_hidden_layers"]}


@pytest.mark.parametrize("model", ["qwen2.5-0.5b-awq", "smollm2-135m"])
def test_the_plan_measures_the_fullest_rank(model):
    config, layout = read_config(CONFIGS / model), Ranks(replicas=2, stages=2, shards=2)

    def sizes(blueprints):
        arenas = [build(blueprint)[1] for blueprint in blueprints]
        return np.max([(arena.size_bytes(0), arena.block_bytes) for arena in arenas], 0).tolist()

    measured = distinct_ranks(blueprint_for(config, layout))
    assert sizes(measured) == sizes(blueprint_for(config, rank) for rank in everyone(layout))


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (Ranks(shards=17), "--tensor-parallel-size 17: the model has 16 attention heads"),
        (Ranks(stages=5), "--pipeline-parallel-size 5: the model has only 4 layers"),
        (Ranks(replicas=9, whole_experts=True), "8 experts do not go round 9 ranks"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_from_the_config_alone(layout, words):
    with pytest.raises(SetupError, match=words):
        build(blueprint_for(SMALL, layout))
