"""Unchecked typed pointers for Numba, with the atomics and hints that go with them."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from brim.ops.cpu.formats import FORMATS

Function = TypeVar("Function", bound=Callable[..., Any])
Typed: TypeAlias = tuple[Any, Callable[..., Any]]  # an intrinsic's signature and its emitter
FEATURES = frozenset(numba.config.CPU_FEATURES.split(","))
# No reference counts and no exceptions: allocating in a kernel is a compile error.
OPTIONS = {"_nrt": False, "error_model": "numpy"}
_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}

inline: Callable[[Function], Function] = numba.njit(forceinline=True, **_INTERNAL)
outline: Callable[[Function], Function] = numba.njit(**_INTERNAL)
# For a large function with one caller. Numba compiles the others alone, and again in each caller.
pasted: Callable[[Function], Function] = numba.njit(inline="always", **_INTERNAL)
intrinsic: Callable[..., Callable[..., Any]] = extending.intrinsic(prefer_literal=True)

i8, i16, i32, i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
f32 = ir.FloatType()
# Kinds are NumPy's codes, with "u2" for bfloat16. A packed format points to 32-bit cells.
STORAGE = {"f4": f32, "f2": i16, "u2": i16, "u1": i8, "i1": i8, "i2": i16, "i4": i32, "i8": i64}
STORAGE |= dict.fromkeys(FORMATS, i32)


class Ptr(types.Type):  # type: ignore[misc]
    """Supports `p + n`, `p[i]` and `p[i] = x`, in elements."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        super().__init__(f"Ptr({kind})")

    @property
    def element(self) -> Any:
        if self.kind == "f4":
            return types.float32
        return types.Integer.from_bitwidth(STORAGE[self.kind].width, signed=self.kind[0] != "u")


def _pointer_model(manager: Any, type_: Ptr) -> Any:
    return extending.models.PrimitiveModel(manager, type_, STORAGE[type_.kind].as_pointer())


numba.core.datamodel.default_manager.register(Ptr, _pointer_model)


def call(b: Any, name: str, result: Any, *args: Any) -> Any:
    type_ = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, type_, name), args)


def opaque(b: Any, value: Any, register: str) -> Any:
    """Left to itself LLVM regroups a chain of additions, and runs out of registers."""
    type_ = ir.FunctionType(value.type, [value.type])
    return b.asm(type_, "", f"={register},0", [value], side_effect=False)


def _offset(context: Any, b: Any, signature: Any, args: Any) -> Any:
    return b.gep(args[0], [context.cast(b, args[1], signature.args[1], types.int64)])


def _get(context: Any, b: Any, signature: Any, args: Any) -> Any:
    return b.load(_offset(context, b, signature, args), align=1)


def _set(context: Any, b: Any, signature: Any, args: Any) -> Any:
    value = context.cast(b, args[2], signature.args[2], signature.args[0].element)
    b.store(value, _offset(context, b, signature, args), align=1)
    return context.get_dummy_value()


def overload(function: Any, typer: Callable[..., Any], emit: Any, *arguments: Any) -> None:
    extending.type_callable(function)(lambda _: typer)
    extending.lower_builtin(function, *arguments)(emit)


for _add in (operator.add, operator.iadd):
    overload(_add, lambda p, n: p if isinstance(p, Ptr) else None, _offset, Ptr, types.Integer)
overload(
    operator.getitem,
    lambda p, i: p.element if isinstance(p, Ptr) else None,
    _get,
    Ptr,
    types.Integer,
)
overload(
    operator.setitem,
    lambda p, i, x: types.none if isinstance(p, Ptr) else None,
    _set,
    Ptr,
    types.Integer,
    types.Number,
)


@intrinsic
def cast(_: Any, p: Any, kind: Any) -> Typed:
    """A pointer, or an integer address, as a pointer to another kind."""
    to = STORAGE[kind.literal_value].as_pointer()
    convert = ir.IRBuilder.bitcast if isinstance(p, Ptr) else ir.IRBuilder.inttoptr
    return Ptr(kind.literal_value)(p, kind), lambda c, b, s, args: convert(b, args[0], to)


@intrinsic
def address_of(_: Any, p: Ptr) -> Typed:
    return types.int64(p), lambda c, b, s, args: b.ptrtoint(args[0], i64)


@intrinsic
def present(_: Any, p: Ptr) -> Typed:
    return types.boolean(p), lambda c, b, s, args: cgutils.is_not_null(b, args[0])


@intrinsic
def holds(_: Any, p: Ptr, kind: Any) -> Typed:
    """Whether `p` is of that kind: a constant, so the branch not taken costs nothing."""
    return types.boolean(p, kind), lambda *_: ir.IntType(1)(p.kind == kind.literal_value)


@intrinsic
def stack(_: Any, kind: Any, count: Any) -> Typed:
    """Uninitialised room for a constant number of elements, on this thread's stack."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        with b.goto_entry_block():
            room = b.alloca(STORAGE[kind.literal_value], count.literal_value)
        room.align = 64
        return room

    return Ptr(kind.literal_value)(kind, count), emit


def reader(record: Any, fields: list[Any]) -> Callable[..., Any]:
    """An intrinsic that reads the named tuple `record` from where a pointer points."""
    type_ = types.BaseTuple.from_types(fields, record)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.load(b.bitcast(args[0], context.get_value_type(type_).as_pointer()))

    return intrinsic(lambda _, p: (type_(p), emit))


def hint(b: Any, pointer: Any, write: int = 0) -> None:
    """A prefetch never faults, so it may run past an array's end."""
    address = b.bitcast(pointer, i8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, i32(write), i32(3), i32(1))


@intrinsic
def prefetch(_: Any, p: Ptr) -> Typed:
    return types.none(p), lambda c, b, s, args: hint(b, args[0])


@intrinsic
def prefetch_to_write(_: Any, p: Ptr) -> Typed:
    return types.none(p), lambda c, b, s, args: hint(b, args[0], write=1)


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts
