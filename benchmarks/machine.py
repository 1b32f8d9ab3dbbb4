"""This machine's limits, from loops that do nothing else: reading memory, and multiplying."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from brim.ops.cpu.library import processor

os.environ.update(zip(("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"), processor(), strict=True))

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from brim.memory.machine import usable_threads
from brim.ops.cpu.formats import LANES
from brim.ops.cpu.kernels import instructions
from brim.ops.cpu.kernels.pointers import cast, i64, intrinsic, prefetch
from brim.ops.cpu.kernels.vectors import ints, load, read, splat, total, write

_SUMS = 16 if instructions.AVX512 else 5  # enough to hide the latency, within the registers
_TURNS = 2_000_000
_AHEAD = 2048  # cells


@dataclass(frozen=True)
class Rates:
    read: float  # bytes a second
    shorts: float  # products of 16-bit integers a second
    bytes: float

    def products(self, format):
        """Winograd's identity saves one multiply in three where there are adders to spare."""
        if format == "w8":
            return self.bytes
        return self.shorts * (3 / 2 if instructions.SPARE_ADDERS else 1)


def _multiplier(dot):
    @intrinsic
    def turns(_, lines, count):
        def emit(context, b, signature, args):
            places = [b.gep(args[0], [i64(i * LANES)]) for i in range(_SUMS + 2)]
            sums = [cgutils.alloca_once_value(b, read(b, at, ints)) for at in places[2:]]
            with cgutils.for_range(b, args[1]) as loop:
                line = b.gep(args[0], [b.mul(b.and_(loop.index, i64(7)), i64(LANES))])
                weights = read(b, line, ints)
                for i, own in enumerate(sums):
                    inputs = read(b, b.gep(line, [i64(i * LANES)]), ints)
                    b.store(dot(b, b.load(own), weights, inputs), own)
            for at, own in zip(places[2:], sums, strict=True):
                write(b, at, b.load(own))

        return types.none(lines, types.int64), emit

    return numba.njit(nogil=True)(lambda lines: turns(cast(lines.ctypes.data, "i4"), _TURNS))


@numba.njit(nogil=True)
def _read(memory):
    """Two halves at once, which is faster than one stream."""
    at, half, sums = cast(memory.ctypes.data, "i4"), len(memory) // 8, splat(0)
    for i in range(0, half, LANES):
        prefetch(at + i + _AHEAD)
        prefetch(at + half + i + _AHEAD)
        sums += load(at + i) + load(at + half + i)
    return total(sums)


_SHORTS, _BYTES = _multiplier(instructions.dot_shorts), _multiplier(instructions.dot_bytes)


def _seconds(function, arguments):
    """The best of several tries, with a thread for each argument."""
    times = []
    with ThreadPoolExecutor(len(arguments)) as threads:
        for _ in range(7):
            began = time.perf_counter()
            list(threads.map(function, arguments))
            times.append(time.perf_counter() - began)
    return min(times)


def measure(memory):
    """`memory` is bytes that have been written, far more than the processor's caches hold."""
    threads = usable_threads()
    share = len(memory) // threads // 128 * 128
    pieces = [memory[i * share : (i + 1) * share] for i in range(threads)]
    noise = np.random.default_rng(0).integers(-127, 128, (threads, 4096 + 64), np.int8)
    lines = [row[-row.ctypes.data % 64 :] for row in noise]
    cells = threads * _TURNS * _SUMS * LANES
    return Rates(
        threads * share / _seconds(_read, pieces),
        2 * cells / _seconds(_SHORTS, lines),
        4 * cells / _seconds(_BYTES, lines),
    )
