"""Into and out of the KV cache. A block holds [heads, slots, width] of keys, and of values.

A latent is stored as a value, and the rotated rest of its key as a key.
"""

from typing import Any

import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda.binding import Binder, Step, Work
from brim.ops.cuda.codes import decode_rows, encode_rows
from brim.ops.cuda.kernel import jit, lanes_for
from brim.ops.opset import Attention

_HEADS = 8  # that one program takes


@jit
def _read_heads(
    starts: tl.tensor,
    live: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """[heads, lanes] float32, normed, then rotated by a row of angles each; zeros past WIDTH."""
    lanes = tl.arange(0, lanes_for(WIDTH))[None, :]
    x = tl.load(starts + lanes, live & (lanes < WIDTH), 0).to(tl.float32)
    if gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
        x *= shrink * tl.load(gain + lanes, lanes < WIDTH, 0)
    if ROTARY > 0:
        HALF: tl.constexpr = ROTARY // 2
        partners = lanes ^ 1 if PAIRS else (lanes + HALF) % ROTARY
        cosines = angles + (lanes // 2 if PAIRS else lanes % HALF)
        turning = live & (lanes < ROTARY)
        partner = tl.load(starts + partners, turning, 0).to(tl.float32)
        if gain is not None:
            partner *= shrink * tl.load(gain + partners, lanes < ROTARY, 0)
        partner *= tl.load(cosines + HALF, turning, 0)
        x = x * tl.load(cosines, turning, 1) + tl.where(lanes < partners, -partner, partner)
    return x


@jit
def read_cache(
    starts: tl.tensor, scales: tl.tensor, at: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[slots, lanes], at least as many as a product needs. `at` is where their scales are."""
    lanes = tl.arange(0, lanes_for(WIDTH, 16))[None, :]
    x = tl.load(starts[:, None] + lanes, live[:, None] & (lanes < WIDTH), 0)
    if scales is not None:
        x = decode_rows(x, tl.load(scales + at, live, 0))
    return x


@jit
def _write(
    x: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if scales is not None:
        x, scale = encode_rows(x, starts.dtype.element_ty)
        tl.store(scales + at, scale[:, None], live)
    lanes = tl.arange(0, x.shape[1])[None, :]
    tl.store(starts + lanes, x, live & (lanes < WIDTH))


@jit
def _store(
    count: tl.tensor,
    storing: tl.tensor,
    slots: tl.tensor,
    qkv: tl.tensor,
    latents: tl.tensor,
    angles: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    value_gain: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    query_epsilon: tl.tensor,
    key_epsilon: tl.tensor,
    value_epsilon: tl.tensor,
    qkv_width: tl.tensor,
    block_items: tl.tensor,
    block_words: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`storing` programs store TILE heads of keys and values. The rest turn queries in place."""
    WIDTH: tl.constexpr = KEY_DIM - LATENT  # of a stored key
    tile = tl.program_id(0)
    turning = tile >= storing
    each = (tile - tl.where(turning, storing, 0)) * TILE + tl.arange(0, TILE)[:, None]
    per_token = tl.where(turning, HEADS, KV_HEADS)
    tokens, heads = (each // per_token).to(tl.int64), each % per_token
    live, rows = tokens < count, qkv + tokens * qkv_width
    if angles is not None:
        angles += tokens * ROTARY
    if turning:
        starts = rows + heads * KEY_DIM + LATENT
        query = _read_heads(starts, live, query_gain, query_epsilon, angles, WIDTH, ROTARY, LATENT)
        tl.debug_barrier()  # other threads read these as partners
        _write(query, starts, None, None, live, WIDTH)
        return

    slot = tl.load(slots + tokens, live, -1)
    live = slot >= 0
    if LATENT:
        starts = latents + tokens * KEY_DIM
        key = _read_heads(starts + LATENT, live, None, None, angles, WIDTH, ROTARY, True)
        value = _read_heads(starts, live, key_gain, key_epsilon, None, VALUE_DIM, 0, False)
    else:
        starts = rows + (HEADS + heads) * KEY_DIM
        key = _read_heads(starts, live, key_gain, key_epsilon, angles, WIDTH, ROTARY, False)
        starts = rows + (HEADS + KV_HEADS) * KEY_DIM + heads * VALUE_DIM
        value = _read_heads(starts, live, value_gain, value_epsilon, None, VALUE_DIM, 0, False)
    block, entries = (slot // BLOCK_SIZE).to(tl.int64), heads * BLOCK_SIZE + slot % BLOCK_SIZE
    start, at = block * block_items, block * block_words + 2 * entries
    _write(key, keys + start + entries * WIDTH, scales, at, live, WIDTH)
    _write(value, values + start + entries * VALUE_DIM, scales, at + 1, live, VALUE_DIM)


def cache_arguments(op: Attention, binder: Binder) -> dict[str, Any]:
    """What storing and attending both take."""
    block, stride_bytes = binder.tensors(op.cache), binder.arena.stride_bytes(op.cache)
    return {
        "qkv": binder[op.qkv],
        "keys": block["keys"],
        "values": block["values"],
        "scales": block.get("scales"),
        "qkv_width": op.qkv.width,
        "block_items": stride_bytes // block["keys"].element_size(),
        "block_words": stride_bytes // 4,
        "BLOCK_SIZE": binder.limits.block_size,
        "HEADS": op.heads,
        "KV_HEADS": op.cache.heads,
        "KEY_DIM": op.cache.key_dim,
        "VALUE_DIM": op.cache.value_dim,
        "LATENT": op.cache.value_dim if op.cache.latent else 0,  # how much of a key is its value
    }


def bind_store(op: Attention, binder: Binder) -> Step:
    norms: dict[str, Any] = {}
    for name, norm in ("query", op.query_norm), ("key", op.key_norm), ("value", op.value_norm):
        given = binder.norm(norm)
        assert given.pop("shift") is None, "heads take RMSNorm only"
        norms |= {f"{name}_{part}": value for part, value in given.items()}
    store = binder.kernel(
        _store,
        slots=binder[op.batch.slots],
        latents=binder.optional(op.latents),
        angles=binder.optional(op.angles),
        ROTARY=op.angles.width if op.angles else 0,
        TILE=_HEADS,
        **norms,
        **cache_arguments(op, binder),
    )
    turned = op.heads if op.angles or op.query_norm else 0

    def step(work: Work) -> None:
        tokens = work.rows[op.qkv.rows]
        storing = ceil_div(tokens * op.cache.heads, _HEADS) if op.stores else 0
        if tiles := storing + ceil_div(tokens * turned, _HEADS):
            store((tiles, 1, 1), tokens, storing)

    return step
