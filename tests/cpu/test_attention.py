import numpy as np
import pytest

from brim.ops.buffers import KVCache
from brim.ops.parameters import Constant, Norm, Vector
from tests.cpu.rig import VOCAB, Rig, matrix, words

pytestmark = pytest.mark.usefixtures("level")
RAGGED = [
    {"a": words(255), "b": words(1, 1), "c": words(33, 2)},
    {"a": words(1, 3), "b": words(31, 4), "c": words(280, 5)},
    {"a": words(1, 6), "b": words(1, 7), "c": words(1, 8)},
    {"c": words(300, 9), "a": words(5, 10)},
]


def attention(heads=6, kv_heads=2, key=64, value=64, rotated=None, window=None, norm=False, **more):
    def body(ops, batch):
        width = (heads + kv_heads) * key + kv_heads * value
        qkv = ops.embed(batch, matrix("table", VOCAB, width), scale=width**0.5)
        half = (key if rotated is None else rotated) // 2
        frequencies = Constant(tuple(100 ** (-i / half) for i in range(half)))
        return ops.attention(
            qkv,
            batch,
            KVCache(kv_heads, key, value, window),
            heads=heads,
            scale=key**-0.5,
            angles=ops.angles(batch.positions, frequencies, 1.1) if half else None,
            query_norm=Norm(Vector("query", key), 1e-6) if norm else None,
            key_norm=Norm(Vector("key", key), 1e-6) if norm else None,
            **more,
        )

    return body


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 2, "key": 128, "value": 128, "norm": True},
        {"heads": 50, "kv_heads": 1, "key": 72, "value": 40, "rotated": 20},
        {"key": 6, "value": 3, "norm": True},
        {"key": 576, "value": 512, "kv_heads": 1, "rotated": 0},
        {"window": 1},
        {"window": 45},
        {"window": 300},
        {"causal": False},
        {"sinks": Vector("sinks", 6), "window": 5, "value_norm": Norm(Vector("value", 64), 1e-6)},
    ],
    ids=str,
)
def test_attention_matches_the_reference(options):
    assert Rig(attention(**options)).worst_error(RAGGED) < 2**-9


@pytest.mark.parametrize(("heads", "rank", "rotated"), [(16, 512, 64), (3, 20, 6)])
def test_a_latent_cache_holds_each_key_once_and_matches_the_reference(heads, rank, rotated):
    key = rank + rotated

    def body(ops, batch):
        frequencies = Constant(tuple(100 ** (-2 * i / rotated) for i in range(rotated // 2)))
        return ops.attention(
            ops.embed(batch, matrix("queries", VOCAB, heads * key), scale=(heads * key) ** 0.5),
            batch,
            KVCache(1, key, rank, latent=True),
            heads=heads,
            scale=key**-0.5,
            angles=ops.angles(batch.positions, frequencies),
            key_norm=Norm(Vector("gain", rank), 1e-6),
            latents=ops.embed(batch, matrix("latents", VOCAB, key), scale=3 * key**0.5),
        )

    rig = Rig(body)

    assert rig.worst_error(RAGGED) < 2**-9
    assert rig.arena.block_bytes < 32 * 2 * (key + 16)


def test_a_block_may_hold_several_pages():
    assert Rig(attention(window=100), block_size=96).worst_error(RAGGED) < 2**-9


@pytest.mark.parametrize("options", [{}, {"key": 72, "value": 40, "window": 45}], ids=str)
def test_an_eight_bit_cache_is_half_the_size_and_close(options):
    narrow, wide = Rig(attention(**options), cache="int8"), Rig(attention(**options))

    assert narrow.worst_error(RAGGED) < 0.04
    assert narrow.arena.block_bytes < 0.54 * wide.arena.block_bytes


@pytest.mark.parametrize("window", [None, 70])
def test_a_rows_bits_depend_on_neither_chunks_nor_neighbours_nor_threads(window):
    tokens, results = words(600), []
    for threads, chunk in (1, 300), (2, 1), (3, 37), (7, 5), (5, 290):
        rig, rows = Rig(attention(window=window), threads), []
        for start in range(0, len(tokens), chunk):
            mine = tokens[start : start + chunk]
            rows.append(rig.run(rig.inputs({"other": [threads], "mine": mine}))[1:])
        results.append(np.vstack(rows))

    assert all(np.array_equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize(("threads", "block_size"), [(1, 32), (2, 32), (3, 96)])
def test_sequences_that_share_blocks_get_the_bits_that_they_get_alone(threads, block_size):
    shared = {"most": 576, "the same": 576, "some": 384, "too few": 192}
    steps = {"parent": [1], "most": words(3), "other": [2], "some": [3], "the same": [4]}
    steps["too few"] = [5]
    results = []
    for batches in [steps], [{name: new} for name, new in steps.items()]:
        rig = Rig(attention(), threads if len(batches) == 1 else 1, block_size=block_size)
        for seed, name in enumerate(["parent", "parent", "other"]):
            rig.run(rig.inputs({name: words(300, seed)}))
        for seed, (name, tokens) in enumerate(shared.items(), start=1):
            rig.fork(name, "parent", tokens // block_size)
            rig.run(rig.inputs({name: words(20 * seed, seed)}))
        results.append(np.vstack([rig.run(rig.inputs(batch)) for batch in batches]))

    assert np.isfinite(results[0]).all()
    assert np.array_equal(*results)
