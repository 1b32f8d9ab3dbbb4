"""The arguments of each kernel, as a named record. This module does not import Numba."""

from typing import Any, NamedTuple, TypeAlias

from brim.ops.cpu.arguments import (
    Curve,
    Destination,
    Heads,
    Logits,
    Norm,
    Pages,
    Pointer,
    Rounding,
    Routes,
    Sorted,
    Staged,
    States,
    Strips,
)

Call: TypeAlias = tuple[Any, ...]  # a record that `kernels.compiler.KERNELS` has a kernel for


class Stage(NamedTuple):
    count: Pointer
    x: Pointer
    x_pitch: int
    rows: Pointer
    norm: Norm
    order: Pointer
    owners: Pointer  # for a stack, whose order each row takes
    rounding: Rounding
    out: Staged


class Multiply(NamedTuple):
    count: Pointer
    x: Staged
    weight: Strips
    bias: Pointer
    addend: Pointer
    addend_pitch: int
    scale: float
    curve: Curve
    gated: int  # unless zero, the width of the gate
    accumulate: int
    out: Pointer
    out_pitch: int
    following: Pointer  # the next matrix to be read, whose start is prefetched
    following_cells: int
    starts: Pointer  # for a stack, each matrix's first row, then the end
    groups: int
    decoded: Pointer  # for each thread, a slab of a panel
    decoded_pitch: int
    sums: Pointer  # and those of the panels that have slabs to go


class Route(NamedTuple):
    count: Pointer
    logits: Pointer
    logits_pitch: int
    experts: int
    sigmoid: int
    bias: Pointer
    groups: int
    chosen_groups: int
    group_top: int
    normalise: int
    scale: float
    gains: Pointer
    room: Pointer  # [threads, 3, logits_pitch]
    out: Routes


class Dispatch(NamedTuple):
    count: Pointer
    routes: Routes
    first: int
    places: Pointer  # each route's sorted row, or -1
    owners: Pointer  # each sorted row's matrix
    out: Sorted


class Combine(NamedTuple):
    count: Pointer
    routes: Routes
    places: Pointer
    results: Pointer
    results_pitch: int
    width: int
    accumulate: int
    out: Pointer
    out_pitch: int


class SplitHeads(NamedTuple):
    count: Pointer
    x_pitch: int
    head_width: int
    out: Sorted


class JoinHeads(NamedTuple):
    count: Pointer
    heads: int
    inputs: int
    outputs: int
    rest: int  # what follows a head's inputs, and so its outputs
    x: Pointer
    x_pitch: int
    results: Pointer
    results_pitch: int
    out: Pointer
    out_pitch: int


class Embed(NamedTuple):
    count: Pointer
    tokens: Pointer
    latest: Pointer
    slots: Pointer
    history: Pointer
    block_size: int
    block_cells: int
    table: Strips
    table_rows: int
    width: int
    scale: float
    supplied: Pointer  # with the pitch of `out`
    out: Pointer
    out_pitch: int


class AddRows(NamedTuple):
    count: Pointer
    ids: Pointer
    ids_pitch: int
    table: Strips
    width: int
    out: Pointer
    out_pitch: int


class Move(NamedTuple):
    """out[targets[i]] = norm(x[j]) for each j in sources[i]. A null index stands for i."""

    count: Pointer
    x: Pointer
    x_pitch: int
    width: int
    norm: Norm
    sources: Pointer
    members: int
    targets: Pointer
    out: Pointer
    out_pitch: int


class Blend(NamedTuple):
    count: Pointer
    x: Pointer
    x_pitch: int
    width: int
    norm: Norm
    run: int  # the values that are normed together
    gate: Pointer
    gate_pitch: int
    gate_width: int
    curve: Curve
    base: Pointer  # this and `room` have the pitch of `out`
    centre: Pointer
    gain: Pointer
    scale: float
    least: Pointer
    most: Pointer
    room: Pointer
    out: Pointer
    out_pitch: int


class Convolve(NamedTuple):
    states: States
    x: Pointer
    x_pitch: int
    width: int
    kernel: Pointer
    taps: int
    room: Pointer
    out: Pointer
    out_pitch: int


class Delta(NamedTuple):
    states: States
    qkv: Pointer
    qkv_pitch: int
    gates: Pointer
    gates_pitch: int
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    rate: Pointer
    bias: Pointer
    room: Pointer
    out: Pointer
    out_pitch: int


class Angles(NamedTuple):
    count: Pointer
    positions: Pointer
    positions_pitch: int
    axes: Pointer
    frequencies: Pointer
    half: int
    scale: float
    out: Pointer
    out_pitch: int


class Remember(NamedTuple):
    count: Pointer
    slots: Pointer
    heads: Heads
    norm: Norm
    value_norm: Norm
    pages: Pages


class Attend(NamedTuple):
    merging: int  # the second of an op's two calls merges what the first split between threads
    count: Pointer  # of spans
    spans: Pointer
    tables: Pointer
    heads: Heads
    norm: Norm
    pages: Pages
    scale: float
    sinks: Pointer
    causal: int
    ahead: Pointer
    window: int
    queries: Pointer
    results: Pointer
    values: Pointer  # room for a stretch of a latent cache's
    lists: Pointer  # for each thread: the run that it merges, a link for each span, and the runs
    lists_pitch: int
    kept: Pointer  # partial results
    kept_rows: int
    out: Pointer
    out_pitch: int


class Sample(NamedTuple):
    logits: Logits
    masks: Pointer
    masks_pitch: int
    edit_tokens: Pointer
    edit_values: Pointer
    tables: Pointer
    history: Pointer
    block_size: int
    block_cells: int
    latest: Pointer
    room: Pointer


class Score(NamedTuple):
    logits: Logits
    tokens: Pointer
    tokens_pitch: int
    logprobs: Pointer
    logprobs_pitch: int
    ranks: Pointer


class PackFloats(NamedTuple):
    values: Pointer  # as bytes
    kind: int  # an index into FLOAT_KINDS
    rounding: Rounding
    to: Destination


class PackCodes(NamedTuple):
    codes: Pointer
    scales: Pointer
    zeros: Pointer
    groups: int
    rounding: Rounding
    to: Destination


class Work(NamedTuple):
    """The thread pool's loop. The leader gives a table of `length` calls; a follower, none."""

    control: Pointer
    table: Pointer
    length: int


FLOAT_KINDS = ("uint16", "float16", "float32")
# Slots of `Work.control`, on separate cache lines where different threads write them. The counters
# only grow: calls published, parts finished and, for each part, calls claimed.
PUBLISHED, FIRST_CALL, TABLE, AWAKE, FINISHED, CLAIMED, CLAIM_PITCH = 0, 1, 2, 3, 16, 32, 16
