"""Sixteen floats in registers. This is generic LLVM IR, which LLVM splits to fit the processor."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import extending, types

from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.pointers import (
    STORAGE,
    Ptr,
    Typed,
    call,
    f32,
    i16,
    i32,
    intrinsic,
    overload,
)

Vector: TypeAlias = Any
LOG2_E = math.log2(math.e)
_ROUNDER = 12582912.0  # adding 1.5 * 2**23 leaves the nearest integer in the mantissa's low bits


class Vec(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str) -> None:
        self.kind = kind
        super().__init__(f"Vec({kind})")


def vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def _vector_model(manager: Any, type_: Vec) -> Any:
    return extending.models.PrimitiveModel(manager, type_, vector(STORAGE[type_.kind]))


numba.core.datamodel.default_manager.register(Vec, _vector_model)
FLOATS = Vec("f4")
floats, ints = vector(f32), vector(i32)


def shuffle(b: Any, lanes: Sequence[int], x: Any, y: Any = None) -> Any:
    return b.shuffle_vector(x, y or x, vector(i32, len(lanes))(list(lanes)))


def transposed(b: Any, lines: list[Any]) -> list[Any]:
    """N vectors of N equal pieces. Each round trades a bit of a line's number for a piece's."""
    width = lines[0].type.count
    for bit in (1 << i for i in range(len(lines).bit_length() - 1)):
        step = bit * width // len(lines)
        low = [s & ~step | (width if s & step else 0) for s in range(width)]
        lanes = {0: low, bit: [s | step for s in low]}
        lines = [
            shuffle(b, lanes[i & bit], lines[i & ~bit], lines[i | bit]) for i in range(len(lines))
        ]
    return lines


def broadcast(b: Any, x: Any) -> Any:
    return shuffle(b, [0] * LANES, b.insert_element(vector(x.type)(None), x, i32(0)))


def read(b: Any, pointer: Any, type_: Any) -> Any:
    return b.load(b.bitcast(pointer, type_.as_pointer()), align=1)


def write(b: Any, pointer: Any, value: Any) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, "llvm.fmuladd.v16f32", floats, x, y, z)


def _maximum(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _widen(b: Any, raw: Any, kind: str) -> Any:
    if kind == "f2":
        return b.fpext(b.bitcast(raw, vector(ir.HalfType())), floats)
    if kind == "u2":
        return b.bitcast(b.shl(b.zext(raw, ints), ints(16)), floats)
    if kind == "f4":
        return raw
    return b.uitofp(raw, floats) if kind == "u1" else b.sitofp(raw, floats)


@intrinsic
def load(_: Any, p: Ptr) -> Typed:
    """Sixteen elements of any kind, as floats."""
    raw = vector(STORAGE[p.kind])
    return FLOATS(p), lambda c, b, s, args: _widen(b, read(b, args[0], raw), p.kind)


@intrinsic
def store(_: Any, p: Ptr, v: Vec) -> Typed:
    """Floats, or the low bits of the nearest integers."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        value = args[1]
        if p.kind != "f4":
            rounded = b.bitcast(b.fadd(value, floats(_ROUNDER)), ints)
            value = b.trunc(rounded, vector(STORAGE[p.kind]))
        write(b, args[0], value)

    return types.none(p, v), emit


@intrinsic
def store_pair(_: Any, p: Ptr, left: Vec, right: Vec, factor: Vec) -> Typed:
    """The nearest integers to two vectors times a factor, as one line of 16 bits each."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        rounded = (_fma(b, v, args[3], floats(_ROUNDER)) for v in args[1:3])
        halves = (b.bitcast(v, vector(i16, 2 * LANES)) for v in rounded)
        write(b, args[0], shuffle(b, range(0, 4 * LANES, 2), *halves))

    return types.none(p, left, right, factor), emit


@intrinsic
def splat(_: Any, x: Any) -> Typed:
    return FLOATS(types.float32), lambda c, b, s, args: broadcast(b, args[0])


def _operator(function: Any, emit: Callable[..., Any]) -> None:
    def lower(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return emit(b, *args)

    overload(function, lambda x, y: FLOATS if x == y == FLOATS else None, lower, Vec, Vec)


_operator(operator.add, ir.IRBuilder.fadd)
_operator(operator.iadd, ir.IRBuilder.fadd)
_operator(operator.sub, ir.IRBuilder.fsub)
_operator(operator.mul, ir.IRBuilder.fmul)
_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def maximum(_: Any, x: Vec, y: Vec) -> Typed:
    """`y` where either is a NaN."""
    return FLOATS(x, y), lambda c, b, s, args: _maximum(b, *args)


@intrinsic
def minimum(_: Any, x: Vec, y: Vec) -> Typed:
    """`y` where either is a NaN."""
    return FLOATS(x, y), lambda c, b, s, args: b.select(b.fcmp_ordered("<", *args), *args)


@intrinsic
def absolute(_: Any, x: Vec) -> Typed:
    return FLOATS(x), lambda c, b, s, args: call(b, "llvm.fabs.v16f32", floats, args[0])


@intrinsic
def fma(_: Any, x: Vec, y: Vec, z: Vec) -> Typed:
    return FLOATS(x, y, z), lambda c, b, s, args: _fma(b, *args)


@intrinsic
def keep_between(_: Any, start: Any, stop: Any, x: Vec, y: Vec) -> Typed:
    """Lanes `start` to `stop` of `x`, and the rest of `y`. The bounds may lie outside."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        lanes = ints(list(range(LANES)))
        after = b.icmp_signed(">=", lanes, broadcast(b, args[0]))
        before = b.icmp_signed("<", lanes, broadcast(b, args[1]))
        return b.select(b.and_(after, before), args[2], args[3])

    return FLOATS(types.int32, types.int32, x, y), emit


@intrinsic
def keep_bits(_: Any, bits: Any, x: Vec, y: Vec) -> Typed:
    """Lane i of `x` where bit i is set, and of `y` elsewhere."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.select(b.bitcast(args[0], vector(ir.IntType(1))), args[1], args[2])

    return FLOATS(types.int16, x, y), emit


@intrinsic
def if_at_least(_: Any, x: Vec, floor: Vec, y: Vec) -> Typed:
    """`y` where x >= floor, and zero elsewhere."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.select(b.fcmp_ordered(">=", args[0], args[1]), args[2], floats(0.0))

    return FLOATS(x, floor, y), emit


@intrinsic
def any_at_least(_: Any, x: Vec, floor: Vec) -> Typed:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return call(b, "llvm.vector.reduce.or.v16i1", ir.IntType(1), b.fcmp_ordered(">=", *args))

    return types.boolean(x, floor), emit


@intrinsic
def store_at_least(_: Any, p: Ptr, x: Vec, floor: Vec) -> Typed:
    """Write the lanes where x >= floor one after another, and return their number."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        chosen = b.fcmp_ordered(">=", args[1], args[2])
        call(b, "llvm.masked.compressstore.v16f32", ir.VoidType(), args[1], args[0], chosen)
        return b.ctpop(b.bitcast(chosen, i16))

    return types.int16(p, x, floor), emit


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    """A fixed tree, so that the result does not depend on the processor's vector width."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        v = args[0]
        for half in (8, 4, 2, 1):
            v = combine(b, shuffle(b, range(half), v), shuffle(b, range(half, 2 * half), v))
        return b.extract_element(v, i32(0))

    return intrinsic(lambda _, v: (types.float32(v), emit))


total, largest = _reduction(ir.IRBuilder.fadd), _reduction(_maximum)


def _exponential(*coefficients: float) -> Callable[..., Any]:
    """2**x for x up to 127, never below 2**-100, by a polynomial on [-0.5, 0.5]."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        v = _maximum(b, args[0], floats(-100.0))
        shifted = b.fadd(v, floats(_ROUNDER))
        fraction = b.fsub(v, b.fsub(shifted, floats(_ROUNDER)))
        result = floats(coefficients[0])
        for coefficient in coefficients[1:]:
            result = _fma(b, result, fraction, floats(coefficient))
        exponent = b.shl(b.bitcast(shifted, ints), ints(23))
        return b.bitcast(b.add(b.bitcast(result, ints), exponent), floats)

    return intrinsic(lambda _, x: (FLOATS(x), emit))


exp2 = _exponential(1.3390863e-3, 9.6760318e-3, 5.5503571e-2, 0.24022107, 0.69314719, 1.0)
rough_exp2 = _exponential(0.05500893, 0.24221096, 0.69328293, 1.0)  # within 1.1e-4
power_of_two = _exponential(1.0)  # of a whole number


@intrinsic
def hadamard(_: Any, x: Vec) -> Typed:
    """The unnormalised Walsh-Hadamard transform across the lanes."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        v = args[0]
        for bit in (1, 2, 4, 8):
            signs = floats([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            v = _fma(b, v, signs, shuffle(b, [lane ^ bit for lane in range(LANES)], v))
        return v

    return FLOATS(x), emit


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Typed:
    return types.float32(types.int32), lambda c, b, s, args: b.bitcast(args[0], f32)
