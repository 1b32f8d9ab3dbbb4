"""Into and out of the KV cache. A block holds [heads, slots, width] of keys, and of values."""

from typing import Any

import triton.language as tl

from brim.ops.buffers import ceil_div
from brim.ops.cuda.binding import Binder, Step
from brim.ops.cuda.codes import decode_rows, encode_rows
from brim.ops.cuda.kernel import jit, power_of_two
from brim.ops.opset import Attention

_HEADS = 4  # that one program stores


@jit
def read_heads(
    starts: tl.tensor,
    live: tl.tensor,
    tokens: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROTARY: tl.constexpr,
) -> tl.tensor:
    """[heads, LANES] float32 from the heads at `starts`, normed and rotated; zeros past WIDTH."""
    lanes = tl.arange(0, LANES)[None, :]
    x = tl.load(starts[:, None] + lanes, live[:, None] & (lanes < WIDTH), 0).to(tl.float32)
    if gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
        x *= shrink * tl.load(gain + lanes, lanes < WIDTH, 0)
    if angles is not None:
        turning = live[:, None] & (lanes < ROTARY)
        partners = (lanes + ROTARY // 2) % ROTARY
        partner = tl.load(starts[:, None] + partners, turning, 0).to(tl.float32)
        if gain is not None:
            partner *= shrink * tl.load(gain + partners)
        cosines = angles + tokens[:, None] * ROTARY + lanes % (ROTARY // 2)
        partner *= tl.load(cosines + ROTARY // 2, turning, 0)
        x = x * tl.load(cosines, turning, 1) + tl.where(lanes < ROTARY // 2, -partner, partner)
    return x


@jit
def read_cache(
    cache: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    entries: tl.tensor,
    live: tl.tensor,
    block_items: tl.tensor,
    block_words: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    FIRST_SCALE: tl.constexpr,
) -> tl.tensor:
    """[entries, LANES]. An entry is head * block_size + offset, and `blocks` are int64."""
    lanes = tl.arange(0, LANES)[None, :]
    starts = blocks * block_items + entries * WIDTH
    x = tl.load(cache + starts[:, None] + lanes, live[:, None] & (lanes < WIDTH), 0)
    if scales is not None:
        x = decode_rows(x, tl.load(scales + blocks * block_words + FIRST_SCALE + entries, live, 0))
    return x


@jit
def _write_cache(
    x: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    entries: tl.tensor,
    live: tl.tensor,
    block_items: tl.tensor,
    block_words: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST_SCALE: tl.constexpr,
) -> None:
    if scales is not None:
        x, scale = encode_rows(x, cache.dtype.element_ty)
        tl.store(scales + block * block_words + FIRST_SCALE + entries, scale, live)
    lanes = tl.arange(0, x.shape[1])[None, :]
    starts = block * block_items + entries * WIDTH
    tl.store(cache + starts[:, None] + lanes, x, live[:, None] & (lanes < WIDTH))


@jit
def _store(
    slots: tl.tensor,
    qkv: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.tensor,
    block_items: tl.tensor,
    block_words: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + token)
    live = (heads < KV_HEADS) & (slot >= 0)
    block = (slot // BLOCK_SIZE).to(tl.int64)
    entries = heads * BLOCK_SIZE + slot % BLOCK_SIZE
    row = qkv + token * ((HEADS + KV_HEADS) * KEY_DIM + KV_HEADS * VALUE_DIM)
    tokens = token + tl.zeros((TILE,), tl.int64)

    starts = row + (HEADS + heads) * KEY_DIM
    key = read_heads(starts, live, tokens, angles, gain, epsilon, KEY_DIM, KEY_LANES, ROTARY)
    starts = row + (HEADS + KV_HEADS) * KEY_DIM + heads * VALUE_DIM
    value = read_heads(starts, live, tokens, None, None, None, VALUE_DIM, VALUE_LANES, 0)
    _write_cache(key, keys, scales, block, entries, live, block_items, block_words, KEY_DIM, 0)
    _write_cache(
        value, values, scales, block, entries, live, block_items, block_words, VALUE_DIM,
        KV_HEADS * BLOCK_SIZE,
    )  # fmt: skip


def cache_arguments(op: Attention, binder: Binder) -> dict[str, Any]:
    """What storing and attending both take."""
    block = binder.tensors(op.cache)
    return {
        "qkv": binder[op.qkv],
        "angles": binder.optional(op.angles),
        "keys": block["keys"],
        "values": block["values"],
        "scales": block.get("scales"),
        "block_items": binder.block_bytes // block["keys"].element_size(),
        "block_words": binder.block_bytes // 4,
        "BLOCK_SIZE": binder.limits.block_size,
        "HEADS": op.heads,
        "KV_HEADS": op.cache.heads,
        "KEY_DIM": op.cache.key_dim,
        "KEY_LANES": power_of_two(op.cache.key_dim, 16),
        "VALUE_DIM": op.cache.value_dim,
        "VALUE_LANES": power_of_two(op.cache.value_dim, 16),
        "ROTARY": op.angles.width if op.angles else 0,
    }


def bind_store(op: Attention, binder: Binder) -> Step:
    store = binder.kernel(
        _store,
        warps=2,
        slots=binder[op.batch.slots],
        TILE=_HEADS,
        **binder.norm(op.key_norm),
        **cache_arguments(op, binder),
    )
    return lambda work: store((work.rows[op.qkv.rows], ceil_div(op.cache.heads, _HEADS), 1))
