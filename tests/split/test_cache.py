"""A prompt's bytes reach the right slots, however the two sides cut their caches."""

import socket
import threading
import zlib

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from brim.engine.store import Loan
from brim.ops.arena import place
from brim.ops.buffers import KVCache, Limits, TokenCache
from brim.ops.cpu.layout import CpuLayout
from brim.ops.cuda.layout import CudaLayout
from brim.ops.parameters import Matrix, Part
from brim.ops.program import Program
from brim.ops.recorder import record
from brim.ops.sharding import Shard
from brim.transfer.cache import Cache
from brim.transfer.shares import Share, offer
from brim.transfer.wire import Channel, Units

BLOCKS, LAYERS, HEADS = 8, 2, 2
LAYOUTS = [CpuLayout(1), CpuLayout(1, "int8"), CudaLayout("float16"), CudaLayout("bfloat16", "fp8")]


class Layers:
    vocab_size, tower = 8, None

    def __init__(self, caches):
        self.caches = caches

    def body(self, ops, batch):
        x = ops.embed(batch, Matrix((Part("table", 8),), 32))
        for cache in self.caches:
            widths = cache.key_dim + (0 if cache.latent else cache.key_dim + cache.value_dim)
            qkv = ops.linear(x, Matrix((Part("qkv", cache.heads * widths),), 32))
            ops.attention(
                qkv,
                batch,
                cache,
                heads=cache.heads,
                scale=1.0,
                latents=qkv if cache.latent else None,
            )
        return x

    def head(self, ops, hidden, rows):
        return ops.linear(hidden, Matrix((Part("head", 8),), 32), rows=rows, precise=True)


class Rank:
    def __init__(self, layout, block_units, layers, heads, latent):
        self.layers, self.heads, self.block_units = layers, heads, block_units
        self.caches = [KVCache(len(heads), 64, 32, latent=latent) for _ in layers]
        limits = Limits(8, 1, 256, 0, block_units * layout.block_unit, 1, 8)
        recording = record(Layers(self.caches), limits)
        self.arena = place(recording, layout)
        origins = {cache: (at, heads.start) for cache, at in zip(self.caches, layers, strict=True)}
        shard = Shard(**vars(recording), origins=origins, pooled=None, idle=Program((), ()))
        self.bytes = np.zeros(self.arena.size_bytes(BLOCKS), np.uint8)
        memory = torch.from_numpy(self.bytes) if isinstance(layout, CudaLayout) else self.bytes
        self.share = Share(shard, self.arena, memory)

    def slots(self, blocks, units):
        """Each head's bytes for each unit, as kernels find them, and noise that is theirs alone."""
        (history,) = (owner for owner in self.arena.places if isinstance(owner, TokenCache))
        owners = [
            (history, None, [0]),
            *zip(self.caches, self.layers, [self.heads] * LAYERS, strict=False),
        ]
        for owner, layer, heads in owners:
            for name, at in self.arena.places[owner].items():
                for unit in units:
                    block, part = divmod(unit, self.block_units)
                    start = at.offset_bytes + blocks[block] * self.arena.block_bytes
                    tensor = self.bytes[start : start + at.tensor.size_bytes]
                    for head, view in zip(
                        heads,
                        tensor.reshape(len(heads), self.block_units, -1)[:, part],
                        strict=True,
                    ):
                        seed = zlib.crc32(repr((layer, name, head, unit)).encode())
                        yield (
                            view,
                            np.random.default_rng(seed).integers(1, 256, len(view), np.uint8),
                        )


class Replica:
    def __init__(self, layout, latent, block_units, stages, shards, blocks):
        depth, width = LAYERS // stages, 1 if latent else max(1, HEADS // shards)
        firsts = [0 if latent else shard * HEADS // shards for shard in range(shards)]
        self.blocks = blocks
        self.ranks = [
            Rank(
                layout, block_units, range(layer, layer + depth), range(head, head + width), latent
            )
            for layer in range(0, LAYERS, depth)
            for head in firsts
        ]
        links = [socket.socketpair() for _ in self.ranks[1:]]
        for rank, (_, theirs) in zip(self.ranks, links, strict=False):
            offer(rank.share, theirs)
        self.cache = Cache(self.ranks[-1].share, [ours for ours, _ in links])

    def slots(self, units):
        return [slot for rank in self.ranks for slot in rank.slots(self.blocks, units)]


cuts = st.tuples(
    st.integers(1, 3),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2, 4]),
    st.permutations(range(BLOCKS)),
)


@settings(max_examples=40)
@given(
    st.sampled_from([*((x, False) for x in LAYOUTS), *((x, True) for x in LAYOUTS[::2])]),
    cuts,
    cuts,
    st.integers(0, 3),
    st.integers(4, 8),
)
def test_any_two_cuts_of_a_cache_pass_the_same_bytes(kind, ours, theirs, first, stop):
    sender, receiver, units = Replica(*kind, *ours), Replica(*kind, *theirs), range(first, stop)
    for view, noise in sender.slots(range(8)):
        view[:] = noise

    sent, received = (
        each.cache.stretches(Loan(each.blocks), Units(first, 0, stop))
        for each in (sender, receiver)
    )
    sender.cache._batch_bytes = receiver.cache._batch_bytes = 3 * sent[0].stream.unit_bytes
    near, far = map(Channel, socket.socketpair())
    with near, far:
        threading.Thread(target=sender.cache.send, args=(far, sent)).start()
        receiver.cache.receive(near, received)

    slots = receiver.slots(units)
    assert sender.cache.layout == receiver.cache.layout
    assert all(np.array_equal(view, noise) for view, noise in slots)
    written = sum(np.count_nonzero(rank.bytes) for rank in receiver.ranks)
    assert written == sum(len(view) for view, _ in slots)


def test_every_kind_of_cache_is_a_layout_of_its_own():
    layouts = *LAYOUTS, CudaLayout("bfloat16"), CudaLayout("bfloat16", "int8")

    assert len({Replica(x, False, 1, 1, 1, []).cache.layout for x in layouts}) == len(layouts)
