"""The integer multiplies, which are the only place where processors need different code."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir

from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels.pointers import FEATURES, call, i8, i16, i32, opaque
from brim.ops.cpu.kernels.vectors import ints, shuffle, vector

AVX512, AVX2, NEON = ("+avx512bw" in FEATURES), ("+avx2" in FEATURES), ("+neon" in FEATURES)
VNNI = "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES
# Of Zen 5's four vector units two multiply. Using the others makes products a third faster.
SPARE_ADDERS = numba.config.CPU_NAME == "znver5"
STRIPS = 2 if AVX512 else 1  # that a tile of sums covers, to fit the registers
_BITS = 512 if AVX512 else 256 if AVX2 else 128
_X86 = "llvm.x86.avx512" if AVX512 else "llvm.x86.avx2"
_SUFFIX = ".512" if AVX512 else ""
_REGISTER, _SHORTS, _BYTES = (vector(t, _BITS // t.width) for t in (i32, i16, i8))
shorts = vector(i16, 2 * LANES)
INPUT_OFFSET = 128 if VNNI else 0  # x86 multiplies unsigned bytes by signed ones


def _by_register(b: Any, emit: Callable[..., Any], *lines: Any) -> Any:
    """Apply `emit` to each register's worth of some lines of cells."""
    width = _BITS // 32
    pieces = [
        b.bitcast(emit(*(shuffle(b, range(i, i + width), line) for line in lines)), _REGISTER)
        for i in range(0, LANES, width)
    ]
    while len(pieces) > 1:
        lanes = range(2 * pieces[0].type.count)
        pieces = [shuffle(b, lanes, *pieces[i : i + 2]) for i in range(0, len(pieces), 2)]
    return pieces[0]


def _dot_anywhere(b: Any, sums: Any, w: Any, x: Any, element: Any) -> Any:
    """One field at a time, which on Arm becomes a widening multiply-add for each."""
    for shift in range(0, 32, element.width):
        left, right = (
            b.sext(b.trunc(b.lshr(cells, ints(shift)), vector(element)), ints) for cells in (w, x)
        )
        sums = b.add(sums, b.mul(left, right))
    return sums


def _pairs(b: Any, w: Any, x: Any) -> Any:
    name = f"{_X86}.pmaddw.d.512" if AVX512 else f"{_X86}.pmadd.wd"
    return call(b, name, _REGISTER, b.bitcast(w, _SHORTS), b.bitcast(x, _SHORTS))


def dot_shorts(b: Any, sums: Any, w: Any, x: Any) -> Any:
    """sums + w . x in each cell, which holds two 16-bit integers."""

    def emit(sums: Any, w: Any, x: Any) -> Any:
        if VNNI:
            return call(b, f"llvm.x86.avx512.vpdpwssd.{_BITS}", _REGISTER, sums, w, x)
        return opaque(b, b.add(sums, _pairs(b, w, x)), "v")

    return _by_register(b, emit, sums, w, x) if AVX2 else _dot_anywhere(b, sums, w, x, i16)


def dot_bytes(b: Any, sums: Any, w: Any, x: Any) -> Any:
    """The same for four bytes in [-127, 127]. Those of `x` are stored plus `INPUT_OFFSET`."""

    def emit(sums: Any, w: Any, x: Any) -> Any:
        if VNNI:
            return call(b, f"llvm.x86.avx512.vpdpbusd.{_BITS}", _REGISTER, sums, x, w)
        w, x = b.bitcast(w, _BYTES), b.bitcast(x, _BYTES)
        if NEON:
            return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", _REGISTER, sums, w, x)
        size = call(b, f"llvm.abs.v{_BYTES.count}i8", _BYTES, w, ir.IntType(1)(0))
        if AVX512:
            signed = b.select(b.icmp_signed("<", w, _BYTES(0)), b.neg(x), x)
            halves = call(b, f"{_X86}.pmaddubs.w.512", _SHORTS, size, signed)
        else:
            signed = call(b, f"{_X86}.psign.b", _BYTES, x, w)
            halves = call(b, f"{_X86}.pmadd.ub.sw", _SHORTS, size, signed)
        return opaque(b, b.add(sums, _pairs(b, halves, _SHORTS(1))), "v")

    if AVX2 or "+dotprod" in FEATURES:
        return _by_register(b, emit, sums, w, x)
    return _dot_anywhere(b, sums, w, x, i8)


def look_up_high_bytes(b: Any, table: Sequence[int], indices: Any) -> Any:
    """Each 16-bit lane is an index times 256, and becomes its entry times 256. Entry 0 is zero."""
    if not (AVX2 or NEON):
        found = shorts(0)
        for index, entry in enumerate(table):
            found = b.select(
                b.icmp_signed("==", indices, shorts(index << 8)), shorts(entry << 8), found
            )
        return found
    entries = _BYTES([*table] * (_BYTES.count // len(table)))

    name = f"{_X86}.pshuf.b{_SUFFIX}" if AVX2 else "llvm.aarch64.neon.tbl1.v16i8"

    def emit(cells: Any) -> Any:
        return call(b, name, _BYTES, entries, b.bitcast(cells, _BYTES))

    return b.bitcast(_by_register(b, emit, b.bitcast(indices, ints)), shorts)


def scale_shorts(b: Any, x: Any, fraction: Any) -> Any:
    """x * fraction / 2**15, rounded, in each 16-bit lane."""
    if not (AVX2 or NEON):
        wide = vector(i32, 2 * LANES)
        product = b.mul(b.sext(x, wide), b.sext(fraction, wide))
        return b.trunc(b.ashr(b.add(product, wide(1 << 14)), wide(15)), shorts)
    name = f"{_X86}.pmul.hr.sw{_SUFFIX}" if AVX2 else "llvm.aarch64.neon.sqrdmulh.v8i16"

    def emit(*operands: Any) -> Any:
        return call(b, name, _SHORTS, *(b.bitcast(cells, _SHORTS) for cells in operands))

    return b.bitcast(_by_register(b, emit, b.bitcast(x, ints), b.bitcast(fraction, ints)), shorts)
