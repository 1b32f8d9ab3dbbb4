"""The groups of arguments that the records of `calls` are made of.

A `Pointer` is given as an array, whose type of element the kernel is compiled for, or as `Packed`.
An empty array gives a null pointer. A `pitch` is the distance between rows, in elements.
"""

from typing import Any, NamedTuple, TypeAlias

Pointer: TypeAlias = Any


class Packed(NamedTuple):
    """32-bit cells in one of `formats.FORMATS`."""

    cells: Any
    format: str


class Rounding(NamedTuple):
    """How float rows become integers."""

    width: int
    depth: int  # the width, padded with zeros
    peak: int
    norm: int
    rotated: int
    room: Pointer  # [threads, 2 * depth]


class Norm(NamedTuple):
    gain: Pointer  # null for no norm
    bias: Pointer  # null for RMSNorm
    epsilon: float


class Curve(NamedTuple):
    """An activation: floor + height * sigmoid(a polynomial of x). With no height, x is used."""

    x1: float  # zero for no activation
    x3: float = 0.0
    x5: float = 0.0
    x7: float = 0.0
    height: float = 0.0
    floor: float = 0.0
    limit: float = 0.0  # if any, of a gate and what it gates, which is then raised by one


class Staged(NamedTuple):
    """Rounded rows."""

    lines: Pointer  # [line of inputs][row][64 bytes]: a tile's rows lie at constant offsets
    rows: int
    scales: Pointer
    crosses: Pointer


class Strips(NamedTuple):
    """A packed matrix, or the first of a stack."""

    cells: Pointer
    scales: Pointer
    crosses: Pointer
    columns: int
    strip_cells: int
    chunks: int
    group_chunks: int


class Sorted(NamedTuple):
    """The rows that a stack multiplies, in the order of its matrices."""

    count: Pointer
    sources: Pointer
    starts: Pointer
    groups: int


class Routes(NamedTuple):
    experts: Pointer
    chosen: int
    weights: Pointer
    pitch: int


class States(NamedTuple):
    count: Pointer  # of spans
    spans: Pointer
    rows: Pointer
    values: Pointer
    pitch: int


class Heads(NamedTuple):
    """Where a step's queries, keys and values are, and what happens to them before use."""

    queries: Pointer
    queries_pitch: int
    keys: Pointer  # and then the values
    keys_pitch: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    angles: Pointer
    angles_pitch: int
    half: int  # of the rotated values
    room: Pointer
    room_pitch: int


class Pages(NamedTuple):
    """One layer's cache."""

    cells: Pointer
    block_cells: int
    block_pages: int
    page_cells: int
    key_width: int
    value_width: int


class Logits(NamedTuple):
    count: Pointer
    values: Pointer
    pitch: int
    width: int
    draws: Pointer
    tokens: Pointer


class Destination(NamedTuple):
    """Row r of a part goes to column `first + r`, or every other strip from there if `gated`."""

    weight: Strips
    first: int
    gated: int
    start: int  # the rows of the part that are given
    stop: int
