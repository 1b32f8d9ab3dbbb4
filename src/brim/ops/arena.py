"""Gives every tensor of a recording its place in one allocation: weights, workspace, then cache.

Nothing is allocated here and no device is needed, so `brim plan` and a server get the same sizes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from brim.ops.buffers import Buffer, Extent, KVCache, Limits, TokenCache, round_up
from brim.ops.opset import Op, Operand, operands
from brim.ops.parameters import Parameter
from brim.ops.recorder import Recording

ITEM_BYTES = {
    **dict.fromkeys(("int8", "uint8", "float8_e4m3fn"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    "int64": 8,
}
_KEPT = Extent.SEATS, Extent.MEDIA, Extent.STATES  # from step to step
Owner: TypeAlias = Operand | Op  # an op owns its scratch


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Place:
    """A contiguous tensor. A cache's is that of block 0; see `Arena.stride_bytes`."""

    offset_bytes: int
    tensor: Tensor


class Layout(Protocol):
    """How a back end stores things, known without importing it."""

    @property
    def alignment_bytes(self) -> int: ...

    @property
    def block_unit(self) -> int:
        """A block's tokens are a multiple of this."""

    def parameter(self, parameter: Parameter) -> Mapping[str, Tensor]: ...

    def buffer(self, buffer: Buffer, limits: Limits) -> Tensor: ...

    def scratch(self, op: Op, limits: Limits) -> Mapping[str, Tensor]:
        """What an op needs while it runs. It holds nothing from one run to the next."""

    def block(self, cache: KVCache | TokenCache, limits: Limits) -> Mapping[str, Tensor]:
        """One block's worth of a cache. A `KVCache`'s axes start with heads, then tokens."""


@dataclass(frozen=True)
class Arena:
    layout: Layout
    weights_bytes: int
    workspace_bytes: int
    block_bytes: int
    places: Mapping[Owner, Mapping[str, Place]]  # a buffer's one tensor is named "values"
    transient_strides: Mapping[KVCache, int]

    def stride_bytes(self, cache: KVCache) -> int:
        """From one of a cache's blocks to the next."""
        return self.transient_strides.get(cache, self.block_bytes)

    def size_bytes(self, blocks: int) -> int:
        return self.weights_bytes + self.workspace_bytes + blocks * self.block_bytes


def _is_transient(operand: Operand) -> bool:
    return isinstance(operand, Buffer) or (isinstance(operand, KVCache) and operand.transient)


def lifetimes(recording: Recording) -> dict[Owner, range]:
    """The ops during which each thing in the workspace holds something needed."""
    ops = [(program, op) for program in recording.programs for op in program.ops]
    before_body = recording.programs[: recording.programs.index(recording.body)]
    always, encoded = range(len(ops)), sum(len(program.ops) for program in before_body)
    lives: dict[Owner, range] = {
        buffer: always for p in recording.programs for buffer in (*p.inputs, *p.results)
    }
    for time, (program, op) in enumerate(ops):
        for operand in filter(_is_transient, operands(op)):
            if isinstance(operand, Buffer) and operand.rows in _KEPT:
                lives[operand] = always
            life = lives.get(operand, range(time, time))
            if life == always or ops[life.start][0] is program:
                lives[operand] = range(life.start, max(life.stop, time + 1))
            else:  # programs are replayed, so what one leaves to another must outlast them all
                lives[operand] = range(encoded) if time < encoded else range(life.start, len(ops))
        lives[op] = range(time, time + 1)
    return lives


def _pack(sizes: Mapping[Owner, int], lives: Mapping[Owner, range]) -> dict[Owner, int]:
    """Offsets at which no two live owners overlap: each takes the first gap, in order of birth."""
    offsets: dict[Owner, int] = {}
    live: list[tuple[int, int, int]] = []  # first byte, last byte + 1, time of death
    for owner, life in sorted(lives.items(), key=lambda item: (item[1].start, -item[1].stop)):
        live = sorted(entry for entry in live if entry[2] > life.start)
        offset = 0
        for start, stop, _ in live:
            if offset + sizes[owner] <= start:
                break
            offset = max(offset, stop)
        offsets[owner] = offset
        live.append((offset, offset + sizes[owner], life.stop))
    return offsets


def place(recording: Recording, layout: Layout, guard_bytes: int = 0) -> Arena:
    """`guard_bytes` are left after every tensor, so that a test can see an overrun."""
    limits, lives = recording.limits, lifetimes(recording)
    used = dict.fromkeys(x for p in recording.programs for op in p.ops for x in operands(op))
    places: dict[Owner, dict[str, Place]] = {}

    def room(tensor: Tensor) -> int:
        return round_up(tensor.size_bytes + guard_bytes, layout.alignment_bytes)

    def put(owner: Owner, tensors: Mapping[str, Tensor], offset: int) -> int:
        places[owner] = {}
        for name, tensor in tensors.items():
            places[owner][name] = Place(offset, tensor)
            offset += room(tensor)
        return offset

    weights_end = 0
    for operand in used:
        if isinstance(operand, Parameter):
            weights_end = put(operand, layout.parameter(operand), weights_end)

    def tensors_of(owner: Owner) -> Mapping[str, Tensor]:
        if isinstance(owner, Buffer):
            return {"values": layout.buffer(owner, limits)}
        if isinstance(owner, KVCache):
            return layout.block(owner, limits)
        assert isinstance(owner, Op)
        return layout.scratch(owner, limits)

    transient = {owner: tensors_of(owner) for owner in lives}
    sizes = {owner: sum(map(room, tensors.values())) for owner, tensors in transient.items()}
    strides = {cache: size for cache, size in sizes.items() if isinstance(cache, KVCache)}
    sizes.update(
        (cache, size * limits.rows(Extent.GROUP_BLOCKS)) for cache, size in strides.items()
    )
    workspace_end = max(
        put(owner, transient[owner], weights_end + offset)
        for owner, offset in _pack(sizes, lives).items()
    )

    ends = {0: workspace_end}
    for operand in used:
        if isinstance(operand, KVCache | TokenCache) and operand not in strides:
            lane = operand.lane if isinstance(operand, KVCache) else 0
            ends[lane] = put(operand, layout.block(operand, limits), ends.get(lane, workspace_end))
    workspace_bytes, block_bytes = workspace_end - weights_end, max(ends.values()) - workspace_end
    return Arena(layout, weights_end, workspace_bytes, block_bytes, places, strides)
