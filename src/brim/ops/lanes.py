"""Lets the layers that have a window hold only their window.

They are dealt into lanes, each about as large as all the other layers together. A block serves any
one lane, so one pool feeds them all, and a sequence gives back what its windows have passed.
"""

from dataclasses import replace

from brim.ops.buffers import Buffer, Extent, KVCache, ceil_div
from brim.ops.opset import Attention
from brim.ops.recorder import Lane, Recording

_MOST_LANES = 16  # each has index arrays of its own, which every step writes


def _values(caches: list[KVCache]) -> int:
    return sum(cache.heads * (cache.key_dim + cache.value_dim) for cache in caches)


def split_windows(recording: Recording) -> Recording:
    body = recording.body
    caches = dict.fromkeys(op.cache for op in body.ops if isinstance(op, Attention))
    full = [cache for cache in caches if not cache.window]
    windowed = [cache for cache in caches if cache.window]
    if not full or not windowed:
        return recording

    count = min(ceil_div(_values(windowed), _values(full)), len(windowed), _MOST_LANES)
    window = max(cache.window or 0 for cache in windowed)
    lanes = tuple(
        Lane(window, Buffer(Extent.TOKENS, 1, "int32"), Buffer(Extent.BLOCKS, 1, "int32"))
        for _ in range(count)
    )
    batches = [replace(recording.batch, slots=lane.slots, tables=lane.tables) for lane in lanes]
    moved = {cache: replace(cache, lane=1 + i % count) for i, cache in enumerate(windowed)}
    ops = tuple(
        replace(op, cache=moved[op.cache], batch=batches[moved[op.cache].lane - 1])
        if isinstance(op, Attention) and op.cache in moved
        else op
        for op in body.ops
    )
    inputs = (buffer for lane in lanes for buffer in (lane.slots, lane.tables))
    return replace(
        recording, body=replace(body, ops=ops, inputs=(*body.inputs, *inputs)), lanes=lanes
    )
