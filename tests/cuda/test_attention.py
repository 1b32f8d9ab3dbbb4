from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.models import build_model
from brim.ops.buffers import Buffer, Extent, KVCache, Limits, Span, ceil_div
from brim.ops.cuda.layout import CudaLayout
from brim.ops.opset import Attention
from brim.ops.parameters import Constant, Norm, Vector
from brim.ops.recorder import record
from tests.cuda.rig import TOLERANCE, Rig, error, floats, step_inputs
from tests.cuda.shapes import CONFIGS
from tests.tiny import read_config

# Prompts; decodes beside a chunk and a new prompt; decodes alone, in a padded graph.
MIXED = [(70, 16, 0), (1, 49, 3), (1, 1, 1)]


def attention_error(
    steps, cache, heads, dtype="float16", *, kv="auto", rotary=0, norms=False, causal=True,
    block_size=16, length=128, sinks=False, shared=False, run=0,
):  # fmt: skip
    """A step gives the number of new tokens for each sequence. A `run` of them see each other."""
    sequences = len(steps[0])
    rig = Rig(max(map(sum, steps)), sequences + 1, length, block_size)
    key_dim = cache.key_dim
    stored = 0 if cache.latent else cache.heads * (key_dim + cache.value_dim)
    qkv, latents = Buffer(Extent.TOKENS, heads * key_dim + stored), Buffer(Extent.TOKENS, key_dim)
    frequencies = Constant(tuple(0.8**i for i in range(rotary // 2)))
    attend = partial(
        rig.ops.attention,
        batch=rig.batch,
        cache=cache,
        heads=heads,
        scale=key_dim**-0.5,
        angles=rig.ops.angles(rig.batch.positions, frequencies) if rotary else None,
        query_norm=Norm(Vector("q", key_dim), 1e-6) if norms and stored else None,
        key_norm=Norm(Vector("k", key_dim if stored else cache.value_dim), 1e-6) if norms else None,
        value_norm=Norm(Vector("v", cache.value_dim), 1e-6) if norms and stored else None,
        causal=causal,
        sinks=Vector("sinks", heads) if sinks else None,
    )
    out = attend(qkv, latents=None if stored else latents)
    ahead = Buffer(Extent.TOKENS, 1, "int32")
    if run:
        rig.ops.recorded[-1] = replace(rig.ops.recorded[-1], ahead=ahead)
    if shared:  # what one layer gave are the queries of another, which stores nothing
        out = attend(out, stores=False)
    blocks = sequences * ceil_div(length, block_size)
    rig.start([*rig.recording.body.inputs, qkv, latents, ahead], [out], dtype, kv, blocks)
    tables = np.random.default_rng(0).permutation(blocks).reshape(sequences, -1)
    lengths, errors = np.zeros(sequences, int), []
    for seed, counts in enumerate(steps):
        step = [([0] * n, lengths[i], tables[i]) for i, n in enumerate(counts) if n]
        inputs = step_inputs(rig.recording, step) | {qkv: floats(seed, sum(counts), qkv.width)}
        if run:
            at = [(i, min(i // run * run + run, n) - 1) for n in counts for i in range(n)]
            inputs[ahead] = np.int32([last - row for row, last in at])
        got, expected = rig.run(inputs | {latents: floats(seed + 9, sum(counts), key_dim)})
        errors.append(error(got[out], expected[out]))
        lengths += counts
    return np.max(errors)


@pytest.mark.parametrize(
    ("cache", "heads", "dtype", "options"),
    [
        (KVCache(2, 64, 64), 14, "float16", {"rotary": 64}),
        (KVCache(1, 128, 128), 2, "bfloat16", {"rotary": 128, "norms": True}),
        (KVCache(1, 192, 128), 1, "bfloat16", {"rotary": 64, "block_size": 48}),
        (KVCache(1, 576, 512, latent=True), 3, "bfloat16", {"rotary": 64, "norms": True}),
        (KVCache(1, 30, 24, latent=True), 17, "float16", {"rotary": 6, "norms": True}),
        (KVCache(1, 8, 8), 20, "float16", {"rotary": 4}),
        (KVCache(5, 20, 12), 5, "float32", {"rotary": 10, "norms": True}),
        (KVCache(1, 80, 80), 2, "float16", {"causal": False, "length": 256}),
        (KVCache(1, 16, 16, 20), 2, "float16", {"causal": False}),
        (KVCache(1, 32, 32), 2, "float32", {}),
        (KVCache(1, 32, 32, 1), 2, "float16", {"sinks": True}),
        (KVCache(1, 16, 16), 1, "float32", {"shared": True, "rotary": 16, "norms": True}),
        (KVCache(1, 512, 512), 1, "float16", {}),
        (KVCache(1, 32, 32, 33), 3, "float32", {"rotary": 32}),
        (KVCache(1, 16, 16, 9), 1, "float32", {"run": 27}),
    ],
)
def test_mixed_batches_match(cache, heads, dtype, options):
    assert attention_error(MIXED, cache, heads, dtype, **options) < TOLERANCE[dtype]


@pytest.mark.parametrize("window", [None, 300])
def test_long_contexts_are_split_and_merged(window):
    steps = [(700, 2), (1, 1), (5, 1)]
    found = attention_error(steps, KVCache(1, 16, 16, window), 2, length=1024, sinks=bool(window))
    assert found < TOLERANCE["float16"]


def test_a_full_step_is_not_split():
    assert attention_error([(129, 1)], KVCache(8, 16, 16), 8, length=256) < TOLERANCE["float16"]


def test_a_tile_is_found_among_hundreds_of_sequences():
    steps = [(1,) * 256 + (2, 1, 3)]
    assert attention_error(steps, KVCache(1, 16, 16), 1, length=16) < TOLERANCE["float16"]


@pytest.mark.parametrize(("kv", "step"), [("int8", 2**-6), ("fp8", 2**-4)])
@pytest.mark.parametrize("cache", [KVCache(2, 80, 48), KVCache(1, 80, 48, latent=True)])
def test_a_quantized_cache_is_as_close_as_its_codes_allow(kv, step, cache):
    found = attention_error([(20, 3), (1, 1)], cache, 4, kv=kv, rotary=32)
    assert TOLERANCE["float16"] < found < step


@pytest.mark.parametrize("kv", ["auto", "int8"])
def test_a_transient_cache_is_stored_in_one_run_and_read_whole_in_the_next(kv):
    rig, cache = Rig(tokens=48), KVCache(2, 72, 72, transient=True)
    qkv, batch = Buffer(Extent.TOKENS, 6 * 72), rig.batch
    out = rig.ops.attention(qkv, batch, cache, heads=2, scale=0.1, causal=False)
    rig.start([qkv, batch.slots, batch.spans, batch.tables], [out], "float16", kv)
    rig.run({qkv: floats(0, 48, qkv.width), batch.slots: np.arange(48, dtype=np.int32)})
    spans = [Span(40, 5, 30, 0), Span(45, 1, 9, 2), Span(46, 2, 1, 2)]  # after rows that have none

    got, expected = rig.run(
        {
            qkv: floats(1, 48, qkv.width),
            batch.slots: np.full(48, -1, np.int32),
            batch.spans: np.int32(spans),
            batch.tables: np.int32([2, 0, 1]),
        }
    )

    assert error(got[out][40:], expected[out][40:]) < TOLERANCE["float16"]  # and is never rounded


def test_deepseeks_cache_is_its_latents_and_its_scratch_ignores_the_context():
    model = build_model(read_config(CONFIGS["deepseek-v2-lite"]))
    layout, scratch = CudaLayout("bfloat16"), []
    for length in 512, 163840:
        limits = Limits(2048, 1024, length, 20, 16, 128, model.vocab_size)
        ops = [op for op in record(model, limits).body.ops if isinstance(op, Attention)]
        scratch.append(layout.scratch(ops[0], limits))
    blocks = [tensor for op in ops for tensor in layout.block(op.cache, limits).values()]

    assert sum(tensor.size_bytes for tensor in blocks) == 16 * 31_104
    assert scratch[0] == scratch[1]


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    steps=st.lists(
        st.tuples(*[st.sampled_from([1, 2, 15, 16, 43, 64, 65])] * 2), min_size=2, max_size=3
    ),
    group=st.sampled_from([1, 3]),
    window=st.sampled_from([None, 16, 64, 130]),
)
def test_any_ragged_steps_match(steps, group, window):
    assert (
        attention_error(steps, KVCache(1, 16, 16, window), group, length=256) < TOLERANCE["float16"]
    )
