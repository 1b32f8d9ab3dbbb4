"""Paged attention. A query is one head of one token, and a tile's queries share a key head.

Sequences with one new token take a narrow tile and the others a wide one. When a step has too few
tokens to fill the card, each context is split between programs, whose results are then merged.

Sequences are the grid's first axis, so programs that start together walk the same stretch of the
same head. If their sequences share a prefix, the card's L2 cache can serve all but the first.
"""

import math
from typing import Any

import triton.language as tl

from brim.ops.buffers import Extent, Span, ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.kernel import Launch, jit, lanes_for, power_of_two
from brim.ops.cuda.kv import bind_store, cache_arguments, read_cache
from brim.ops.opset import Attention

SPAN = tl.constexpr(len(Span._fields))
FIRST_ROW, ROWS, LENGTH, TABLE = (
    tl.constexpr(Span._fields.index(name)) for name in ("first_row", "rows", "length", "table")
)
LOG2_E = tl.constexpr(math.log2(math.e))
_LEAST_SPLIT_KEYS = 128


@jit
def _find_tile(
    spans: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tensor:
    """This program's sequence, and which of its tiles.

    Sequence s owns the programs from first_row * GROUP // QUERIES + s on, which is enough for it.
    They are numbered backwards, so that the tiles with most keys start first.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence = -1
    for start in range(0, sequences, 256):
        each = start + tl.arange(0, 256)
        firsts = tl.load(spans + each * SPAN + FIRST_ROW, each < sequences, 0)
        begun = (each < sequences) & (firsts * GROUP // QUERIES + each <= program)
        sequence += tl.sum(begun.to(tl.int32), 0)
    sequence = tl.maximum(sequence, 0)  # with rows before the first span, the tile is negative
    first_row = tl.load(spans + sequence * SPAN + FIRST_ROW)
    return sequence, program - (first_row * GROUP // QUERIES + sequence)


@jit
def _attend(
    sequences: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    qkv: tl.tensor,
    ahead: tl.tensor,
    sinks: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    qkv_width: tl.tensor,
    block_items: tl.tensor,
    block_words: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    FRONT: tl.constexpr,
    CAUSAL: tl.constexpr,
    NARROW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A key is multiplied in two parts, its FRONT and the rest: 80 is 64 + 16, and not 128."""
    VALUE_LANES: tl.constexpr = lanes_for(VALUE_DIM, 16)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    if NARROW:
        sequence = tl.program_id(0) // ((GROUP + QUERIES - 1) // QUERIES)
        tile = tl.program_id(0) % ((GROUP + QUERIES - 1) // QUERIES)
    else:
        sequence, tile = _find_tile(spans, sequences, GROUP, QUERIES)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    span = spans + sequence * SPAN
    rows, length = tl.load(span + ROWS), tl.load(span + LENGTH)
    if ((rows == 1) != NARROW) | (tile < 0) | (tile * QUERIES >= rows * GROUP):
        return
    table = tables + tl.load(span + TABLE)

    queries = tile * QUERIES + tl.arange(0, QUERIES)
    live = queries < rows * GROUP
    tokens = (tl.load(span + FIRST_ROW) + queries // GROUP).to(tl.int64)
    heads = kv_head * GROUP + queries % GROUP
    starts = qkv + tokens * qkv_width + heads * KEY_DIM
    query = read_cache(starts, None, None, live, FRONT)
    if FRONT < KEY_DIM:
        query_rest = read_cache(starts + FRONT, None, None, live, KEY_DIM - FRONT)

    positions = (length - rows + queries // GROUP)[:, None]
    low, high, reach = 0, length, positions  # the keys that the tile sees, and each query's last
    if ahead is not None:
        reach += tl.load(ahead + tokens, live, 0)[:, None]
    if CAUSAL:
        high = tl.minimum(tl.max(reach) + 1, length)
    if window is not None:
        low = tl.maximum(length - rows + tile * QUERIES // GROUP - window + 1, 0)
    first, last = low // KEYS, tl.cdiv(high, KEYS)
    share = tl.cdiv(last - first, splits)
    first += split * share

    # Scores are in base 2. The running maximum starts finite, so that hidden keys weigh nothing.
    top = tl.full((QUERIES,), -1e30, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None and split == 0:
        top, mass = tl.load(sinks + heads) * LOG2_E, mass + 1
    total = tl.zeros((QUERIES, VALUE_LANES), tl.float32)
    for step in range(first, tl.minimum(first + share, last)):
        at = step * KEYS + tl.arange(0, KEYS)
        held = (at >= low) & (at < high)
        blocks = tl.load(table + at // BLOCK_SIZE, held, 0).to(tl.int64)
        entries = kv_head * BLOCK_SIZE + at % BLOCK_SIZE
        key_starts = keys + blocks * block_items + entries * (KEY_DIM - LATENT)
        value_starts = values + blocks * block_items + entries * VALUE_DIM
        key_scales = blocks * block_words + 2 * entries
        value_scales = key_scales + 1
        if LATENT:
            key = read_cache(value_starts, scales, value_scales, held, FRONT).to(query.dtype)
        else:
            key = read_cache(key_starts, scales, key_scales, held, FRONT).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if FRONT < KEY_DIM:
            key_starts += FRONT - LATENT
            rest = read_cache(key_starts, scales, key_scales, held, KEY_DIM - FRONT).to(query.dtype)
            scores = tl.dot(query_rest, tl.trans(rest), scores, input_precision="ieee")
        scores *= scale * LOG2_E
        seen = held[None, :]
        if CAUSAL:
            seen = seen & (at[None, :] <= reach)
        if window is not None and not NARROW:
            seen = seen & (at[None, :] > positions - window)
        scores = tl.where(seen, scores, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, odds = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, mass = new_top, mass * fade + tl.sum(odds, 1)
        if LATENT:
            value = key
        else:
            value = read_cache(value_starts, scales, value_scales, held, VALUE_DIM).to(query.dtype)
        total = tl.dot(odds.to(query.dtype), value, total * fade[:, None], input_precision="ieee")

    mass = tl.maximum(mass, 1e-30)  # it is zero if this split had no key for the query
    total *= (1 / mass)[:, None]
    lanes = tl.arange(0, VALUE_LANES)[None, :]
    wanted = live[:, None] & (lanes < VALUE_DIM)
    results = (tokens * splits + split) * HEADS + heads
    if splits == 1:
        tl.store(out + results[:, None] * VALUE_DIM + lanes, total, wanted)
    else:
        tl.store(partials + results[:, None] * VALUE_DIM + lanes, total, wanted)
        tl.store(masses + results, top + tl.log2(mass), live)


@jit
def _merge(
    splits: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    VALUE_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    each, lanes = tl.arange(0, MAX_SPLITS), tl.arange(0, lanes_for(VALUE_DIM))
    results = (token * splits + each) * heads + head
    mass = tl.load(masses + results, each < splits, -float("inf"))
    odds = tl.exp2(mass - tl.max(mass, 0))
    wanted = (each < splits)[:, None] & (lanes < VALUE_DIM)[None, :]
    parts = tl.load(partials + results[:, None] * VALUE_DIM + lanes[None, :], wanted, 0)
    total = tl.sum(parts * odds[:, None], 0) / tl.sum(odds, 0)
    tl.store(out + (token * heads + head) * VALUE_DIM + lanes, total, lanes < VALUE_DIM)


def bind_attention(op: Attention, binder: Binder) -> Step:
    store, shared, out = bind_store(op, binder), cache_arguments(op, binder), binder[op.out]
    scratch: dict[str, Any] = dict(binder.tensors(op))
    cache, group = op.cache, op.heads // op.cache.heads
    front = shared["LATENT"] or min(cache.key_dim, power_of_two(cache.key_dim + 1, 32) // 2)
    # Tiles shrink as heads grow, to fit the 99 KiB of shared memory that the smallest cards have.
    slot_bytes = power_of_two(max(front, cache.value_dim)) * out.element_size()
    keys = min(max((32 << 10) // (slot_bytes if cache.latent else 2 * slot_bytes), 16), 64)
    wide_queries = min(max((32 << 10) // slot_bytes, 16), 128)
    # float32 has no tensor cores, and a latent's codes widen: either takes many registers.
    if out.element_size() == 4 or (cache.latent and shared["scales"] is not None):
        keys = wide_queries = 16

    def bind_attend(narrow: bool, queries: int) -> Launch:
        return binder.kernel(
            _attend,
            warps=8 if queries * slot_bytes >= 16 << 10 else 4,
            stages=3 if narrow else 5,  # the block table takes half: 5 is two buffers of keys
            spans=binder[op.batch.spans],
            tables=binder[op.batch.tables],
            ahead=None if narrow else binder.optional(op.ahead),
            sinks=binder.optional(op.sinks),
            out=out,
            scale=float(op.scale),
            window=op.cache.window,
            FRONT=front,
            CAUSAL=op.causal and not narrow,  # a lone token is its sequence's last
            NARROW=narrow,
            QUERIES=queries,
            KEYS=keys,
            **scratch,
            **shared,
        )

    narrow, wide = bind_attend(True, layout.NARROW_QUERIES), bind_attend(False, wide_queries)
    merge = binder.kernel(
        _merge,
        out=out,
        VALUE_DIM=op.cache.value_dim,
        MAX_SPLITS=power_of_two(layout.MAX_ATTENTION_SPLITS),
        **scratch,
    )
    limits = binder.limits
    longest = limits.rows(Extent.PATCHES) if cache.transient else limits.max_model_len
    longest = min(cache.window or longest, longest)
    most_splits = min(ceil_div(longest, _LEAST_SPLIT_KEYS), layout.MAX_ATTENTION_SPLITS)
    room_rows, narrow_tiles = len(scratch["masses"]), ceil_div(group, layout.NARROW_QUERIES)

    def step(work: Work) -> None:
        tokens, sequences = work.rows[op.qkv.rows], work.rows[op.batch.spans.rows]
        # A graph fixes the grid, so it may not depend on the lengths of the contexts.
        splits = max(1, min(most_splits, room_rows // tokens))
        store(work)
        if not sequences:
            return
        narrow((sequences * narrow_tiles, cache.heads, splits), sequences)
        if tokens > sequences:
            wide((tokens * group // wide_queries + sequences, cache.heads, splits), sequences)
        if splits > 1:
            merge((tokens, op.heads, 1), splits)

    return step
