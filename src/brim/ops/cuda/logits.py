"""What the kernels over logits share. Each takes a chunk of a row, and reads that row's `Draw`."""

from typing import Any

import numpy as np
import triton.language as tl

from brim.ops.buffers import Draw, ceil_div
from brim.ops.cuda import layout
from brim.ops.cuda.binding import Binder, Work
from brim.ops.cuda.kernel import jit, power_of_two
from brim.ops.opset import Sample, Score
from brim.ops.parameters import Array


def field(name: str) -> Any:
    """Where a `Draw` has it, for kernels."""
    return tl.constexpr(Draw._fields.index(name))


DRAW = tl.constexpr(len(Draw._fields))
FORCED, TEMPERATURE, MIN_P, TOP_P, LOGPROBS = map(
    field, ("forced", "temperature", "min_p", "top_p", "logprobs")
)
CHUNK = tl.constexpr(layout.CHUNK)
LOWEST_KEY = tl.constexpr(-(1 << 31))
WARPS = 8

_RECORD = np.dtype([(name, type(value)) for name, value in Draw._field_defaults.items()])


def host_draws(op: Sample | Score, work: Work) -> Array:
    """By field name. The host leaves out the passes that no row of a tile needs."""
    return np.ascontiguousarray(work.inputs[op.choices.draws]).view(_RECORD)


@jit
def real(address: tl.tensor) -> tl.tensor:
    """A float field of a draw."""
    return tl.load(address).to(tl.float64, bitcast=True)


@jit
def is_random(draw: tl.tensor) -> tl.tensor:
    return (tl.load(draw + FORCED) < 0) & (real(draw + TEMPERATURE) > 0)


@jit
def key_of(x: tl.tensor) -> tl.tensor:
    """An int32 that orders as the logit does."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@jit
def read_chunk(logits: tl.tensor, row: tl.tensor, chunk: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The chunk's tokens, and their logits: -inf past the end of the row."""
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    return tokens, tl.load(logits + row * width + tokens, tokens < width, -float("inf"))


@jit
def read_chunks(
    table: tl.tensor, row: tl.tensor, width: tl.tensor, other: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tensor:
    """One row of a table that has an entry for each chunk."""
    chunks, each = tl.cdiv(width, CHUNK), tl.arange(0, CHUNKS)
    return tl.load(table + row * chunks + each, each < chunks, other)


@jit
def odds_of(x: tl.tensor, peak: tl.tensor, floor: tl.tensor, draw: tl.tensor) -> tl.tensor:
    """Probabilities over the likeliest token's; zero where min-p or the key `floor` cuts."""
    sharpness = 1 / tl.maximum(real(draw + TEMPERATURE).to(tl.float32), 1e-30)
    odds = tl.where(x == peak, 1.0, tl.exp((x - peak) * sharpness))
    return tl.where((odds >= real(draw + MIN_P).to(tl.float32)) & (key_of(x) >= floor), odds, 0.0)


def row_arguments(op: Sample | Score, binder: Binder, *scratch: str) -> dict[str, Any]:
    """What all kernels over logits take, and the named parts of the op's scratch."""
    tensors = binder.tensors(op)
    return {"draws": binder[op.choices.draws], "width": op.logits.width} | {
        name: tensors[name] for name in scratch
    }


def count_chunks(op: Sample | Score) -> tuple[int, int]:
    """In a row; and as a power of two."""
    chunks = ceil_div(op.logits.width, layout.CHUNK)
    return chunks, power_of_two(chunks, 2)
