"""The loop that every thread of the pool runs."""

from typing import Any

from llvmlite import ir
from numba import types

from brim.ops.cpu.arguments import Pointer
from brim.ops.cpu.calls import (
    AWAKE,
    CLAIM_PITCH,
    CLAIMED,
    FINISHED,
    FIRST_CALL,
    PUBLISHED,
    TABLE,
    Work,
)
from brim.ops.cpu.kernels.pointers import (
    Ptr,
    Typed,
    address_of,
    call,
    cast,
    i32,
    i64,
    inline,
    intrinsic,
)

_SPINS_BEFORE_STEALING, _SPINS_BEFORE_YIELDING = 32, 256


@intrinsic
def _fetch_add(_: Any, p: Ptr, n: Any) -> Typed:
    return types.int64(p, types.int64), lambda c, b, s, args: b.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _acquire(_: Any, p: Ptr) -> Typed:
    return types.int64(p), lambda c, b, s, args: b.load_atomic(args[0], "acquire", 8)


@intrinsic
def _advance_from(_: Any, p: Ptr, expected: Any) -> Typed:
    """Atomically add one to `p[0]` if it is `expected`, and say whether it was."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.extract_value(b.cmpxchg(*args, b.add(args[1], i64(1)), "acq_rel", "acquire"), 1)

    return types.boolean(p, types.int64), emit


@intrinsic
def _pause(_: Any) -> Typed:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        if b.module.triple.startswith("x86"):
            call(b, "llvm.x86.sse2.pause", ir.VoidType())
        elif b.module.triple.startswith(("aarch64", "arm64")):
            call(b, "llvm.aarch64.isb", ir.VoidType(), i32(15))

    return types.none(), emit


@intrinsic
def _sched_yield(_: Any) -> Typed:
    return types.int32(), lambda c, b, s, args: call(b, "sched_yield", i32)


@intrinsic
def _invoke(_: Any, kernel: Any, record: Any, part: Any, parts: Any) -> Typed:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        type_ = ir.FunctionType(ir.VoidType(), [i64] * 3)
        b.call(b.inttoptr(args[0], type_.as_pointer()), args[1:])

    return types.none(*[types.int64] * 4), emit


@inline
def _take_a_part(control: Pointer, thread: int, threads: int, spins: int) -> int:
    """Run one part of the current call, or wait a little. Returns the spins since the last part.

    A call starts when all parts of the one before have finished, whoever ran them. So a thread
    that has lost its core holds nobody up, as it would at a barrier that counts threads.
    """
    current = _acquire(control + FINISHED) // threads
    if current < _acquire(control + PUBLISHED):
        for i in range(threads if spins >= _SPINS_BEFORE_STEALING else 1):
            part = (thread + i) % threads
            claimed = control + CLAIMED + part * CLAIM_PITCH
            if _acquire(claimed) == current and _advance_from(claimed, current):
                row = cast(control[TABLE], "i8") + 2 * (current - control[FIRST_CALL])
                _invoke(row[0], row[1], part, threads)
                _fetch_add(control + FINISHED, 1)
                return 0
    if spins < _SPINS_BEFORE_YIELDING:
        _pause()
    else:
        _sched_yield()
    return spins + 1


@inline
def work(a: Work, thread: int, threads: int) -> None:
    """The leader returns when its table is done, and a follower when the pool is told to rest."""
    control, spins, goal = a.control, 0, 0
    if thread == 0:
        control[TABLE], control[FIRST_CALL] = address_of(a.table), control[PUBLISHED]
        goal = (_fetch_add(control + PUBLISHED, a.length) + a.length) * threads
    while _acquire(control + AWAKE) if thread else _acquire(control + FINISHED) < goal:
        spins = _take_a_part(control, thread, threads, spins)
