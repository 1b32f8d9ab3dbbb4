"""Between floats and quantized codes, inside kernels.

Cards before sm_89 have no FP8 type, so those codes are bytes and are converted by their bits.
"""

import triton.language as tl

from brim.ops.cuda import layout
from brim.ops.cuda.kernel import jit

PIECE = tl.constexpr(layout.PIECE)


@jit
def _encode_fp8(x: tl.tensor) -> tl.tensor:
    """float32 to the nearest e4m3fn, ties to even."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # A float32 near 2**14 has steps of 2**-9, as subnormal codes do.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@jit
def _decode_fp8(codes: tl.tensor) -> tl.tensor:
    """To float16, whose exponent has one more bit, and a bias larger by 8."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
    return bits.to(tl.float16, bitcast=True) * 256.0


@jit
def encode_rows(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """[rows, width] float32 to codes and a scale for each row. int8 is itself; uint8 is FP8."""
    largest = tl.maximum(tl.max(tl.abs(x), 1), 1e-20)
    top = tl.full(largest.shape, 127.0 if tl.int8 == TYPE else 448.0, tl.float32)
    x *= tl.div_rn(top, largest)[:, None]  # a card's plain division is approximate
    codes = tl.floor(x + 0.5).to(tl.int8) if tl.int8 == TYPE else _encode_fp8(x)
    return codes, tl.div_rn(largest, top)


@jit
def decode_rows(codes: tl.tensor, scale: tl.tensor) -> tl.tensor:
    values = codes if codes.dtype == tl.int8 else _decode_fp8(codes)
    return values.to(tl.float32) * scale[:, None]


@jit
def _by_group(
    table: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The scale or zero of each weight in a piece. Every RUN inputs lie in one group."""
    if GROUP == 0:
        values = tl.load(table + rows)[:, None]
    else:
        groups = tl.cdiv(inputs, GROUP)
        if RUN == PIECE:
            group = tl.minimum(start // GROUP, groups - 1)
            values = tl.load(table + rows * groups + group)[:, None]
        else:
            group = tl.minimum((start + tl.arange(0, PIECE // RUN) * RUN) // GROUP, groups - 1)
            runs = tl.load(table + rows[:, None] * groups + group[None, :])[:, :, None]
            spread = tl.broadcast_to(runs, (rows.shape[0], PIECE // RUN, RUN))
            values = tl.reshape(spread, (rows.shape[0], PIECE))
    return values


@jit
def weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    INDEX: tl.constexpr,
    PIECES: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, PIECE] of a matrix as TYPE: piece INDEX of the PIECES in a step, finite past the end.

    A scale for a whole row is left to the caller. `rows` are int64, and nibbles take two PIECES.
    """
    start = (step * PIECES + INDEX) * PIECE
    lanes = tl.arange(0, PIECE)[None, :]
    if CODE == "int4" or CODE == "fp4":
        row_bytes = tl.cdiv(inputs, 2 * PIECE) * PIECE
        pairs = tl.load(codes + rows[:, None] * row_bytes + (step * PIECE + lanes))
        values = (pairs >> (4 * INDEX)) & 15
    else:
        columns = start + lanes
        values = tl.load(codes + rows[:, None] * inputs + columns, columns < inputs, 0)
    if CODE == "fp8":
        values = _decode_fp8(values)
    elif CODE == "fp4":  # these three bits of a float16 make it 2**14 times too small
        bits = values.to(tl.int16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True) * 16384.0
    elif CODE != "float":
        # As float16, 0x6400 + code is 1024 + code. Converting an integer is several times slower.
        values = (values.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True)
        if zeros is None:
            values -= 1032.0 if CODE == "int4" else 1152.0
        else:
            zero = _by_group(zeros, rows, start, inputs, GROUP, RUN)
            values -= (zero + 0x6400).to(tl.float16, bitcast=True)
    if GROUP != 0:
        if tl.float16 != TYPE:
            values = values.to(tl.float32)
        factors = _by_group(scales, rows, start, inputs, GROUP, RUN)
        if CODE == "fp4":  # only exponents are stored
            factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        values *= factors
    return values.to(TYPE)
