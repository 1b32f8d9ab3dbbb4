"""A `Device` made of the CPU and Triton's interpreter, stricter than a card where it can be.

The interpreter is switched on for one launch at a time, not by TRITON_INTERPRET, so that it works
whoever imported Triton first and leaves nothing changed.
"""

import contextlib
import itertools
import mmap
import threading
import warnings
from collections import deque
from functools import cache, partial
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from brim.ops.buffers import Extent

_Builder = interpreter.InterpreterBuilder
_cast, _dot, _binary = _Builder.cast_impl, _Builder.create_dot, _Builder.binary_op
_load, _store = _Builder.create_masked_load, _Builder.create_masked_store
_TURN = threading.Lock()  # the interpreter's state is global
_POISONED_BYTES = 1 << 28
_UNRESERVED = mmap.MAP_PRIVATE | 0x4000  # MAP_NORESERVE: it may be larger than the machine's memory


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view("f4"), tl.float32)


def _cast_as_a_card_does(builder, source, kind, *rounding):
    """Triton's own interpreter rounds bfloat16 wrongly, and multiplies its bits as integers."""
    if kind.scalar != tl.bfloat16:
        return _cast(builder, _widen(source), kind)
    floats = torch.from_numpy(_widen(source).data.astype(np.float32))
    return interpreter.TensorHandle(floats.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _checked_binary(builder, left, right, operation):
    """Triton's gives a comparison its operands' type, which then spoils scalar masks."""
    assert left.dtype.scalar != tl.bfloat16, "the interpreter cannot do bfloat16 arithmetic"
    result = _binary(builder, left, right, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _numpy_type(kind, find=interpreter._get_np_dtype, known={}):  # noqa: B006
    name = kind.scalar.name
    return known[name] if name in known else known.setdefault(name, find(kind))


def _make_block_type(block, element, shape, make=tl.block_type.__init__, known={}):  # noqa: B006
    key = element.name, *shape
    if key not in known:
        make(block, element, shape)
        known[key] = vars(block)
    vars(block).update(known[key])


@cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _reach_bytes(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


class _Fence:
    """Refuses any access outside the tensors that a kernel was given, in any block of a cache.

    It also refuses a race: an address that one program of a launch writes and another uses.
    """

    def __init__(self, kernel, caches):
        tensors = [value for value in kernel.arguments.values() if torch.is_tensor(value)]
        self._starts = np.array([t.data_ptr() for t in tensors])
        self._stops = self._starts + [_reach_bytes(t) for t in tensors]
        keys = kernel.arguments.get("keys")  # to other ops, a transient cache's room is workspace
        first = None if keys is None else keys.data_ptr()
        self._caches = [caches[0], *(each for each in caches[1:] if each[0] == first)]
        self.program, self._reads, self._writes = None, [], []

    def _check(self, pointers, mask, log):
        at = pointers.data.astype(np.int64)[np.broadcast_to(mask.data, pointers.data.shape)]
        if not at.size:
            return
        log.append((at, self.program))
        for start, stride_bytes, stop in self._caches:
            at = np.where((start <= at) & (at < stop), start + (at - start) % stride_bytes, at)
        inside = (self._starts <= at.min()) & (at.max() < self._stops)  # all within one tensor
        assert inside.any(), "access out of bounds"

    def check_races(self):
        if not self._writes:
            return
        written = np.concatenate([at for at, _ in self._writes])
        writers = np.repeat([by for _, by in self._writes], [len(at) for at, _ in self._writes])
        order = written.argsort(kind="stable")
        written, writers = written[order], writers[order]
        assert not ((np.diff(written) == 0) & (np.diff(writers) != 0)).any(), "two writers"
        for at, reader in self._reads:
            if written[0] <= at.max() and at.min() <= written[-1]:
                nearest = written.searchsorted(at).clip(max=len(written) - 1)
                assert (writers[nearest[written[nearest] == at]] == reader).all(), "a racing read"

    def load(self, builder, pointers, mask, *rest):
        self._check(pointers, mask, self._reads)
        return _load(builder, pointers, mask, *rest)

    def store(self, builder, pointers, value, mask, *rest):
        self._check(pointers, mask, self._writes)
        return _store(builder, pointers, value, mask, *rest)


@contextlib.contextmanager
def _interpreting(fence):
    def call(function, *args, **keywords):
        return _rewritten(function.fn)(*args, **keywords)

    scopes = [interpreter._patch_lang(function) for function in (_widen, tl.cdiv.fn)]
    try:
        with (
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
            # Checks that only a debugging build would act on, and that double the time.
            mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None),
            # Triton 3.6 does this in a way that NumPy 2.4 refuses.
            mock.patch.object(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item()),
            # Looking up and building types would take a third of the time.
            mock.patch.object(interpreter, "_get_np_dtype", _numpy_type),
            mock.patch.object(tl.block_type, "__init__", _make_block_type),
            mock.patch.object(JITFunction, "__call__", call),
            mock.patch.multiple(
                _Builder,
                binary_op=_checked_binary,
                cast_impl=_cast_as_a_card_does,
                create_fp_to_fp=_cast_as_a_card_does,
                create_dot=lambda builder, a, b, *rest: _dot(builder, _widen(a), _widen(b), *rest),
                create_masked_load=lambda *args: fence.load(*args),
                create_masked_store=lambda *args: fence.store(*args),
            ),
        ):
            yield
    finally:
        for scope in reversed(scopes):
            scope.restore()


class _Stream(TorchDispatchMode):
    """Holds back every write to or from the card's memory until an event is waited for."""

    def __init__(self):
        super().__init__()
        self.queue = deque()
        self.memory = None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
        on_card = [x.untyped_storage().data_ptr() == self.memory for x in tensors]
        if function.is_view or not any(on_card):
            return function(*args, **kwargs)
        assert function._schema.is_mutable, f"{function} would allocate or wait"
        if function == torch.ops.aten.copy_.default:
            target, source, non_blocking = args
            assert non_blocking and target.dtype == source.dtype and target.shape == source.shape
            assert target.is_contiguous() and source.is_contiguous()  # or torch makes a temporary
        else:
            assert all(on_card)
        self.queue.append(partial(function, *args, **kwargs))
        return kwargs.get("out", args[0])


class _Event:
    def __init__(self, stream):
        self._stream, self._pending = stream, 0

    def record(self):
        self._pending += 1
        self._stream.queue.append(self._pass)

    def _pass(self):
        self._pending -= 1

    def synchronize(self):
        with _disable_current_modes():
            while self._pending:
                self._stream.queue.popleft()()


class Interpreter:
    """As late as a card may be: nothing runs until the host waits for it."""

    def __init__(self, arena, limits, capability=90):
        self.capability = capability
        self.replays = 0
        self.skipping = False  # whether launches are dropped
        self._arena, self._stream = arena, _Stream()
        self._group_blocks = limits.rows(Extent.GROUP_BLOCKS)

    def active(self):
        return self._stream

    def allocate(self, size_bytes):
        """Filled with NaNs, as far as is cheap. Pages that nothing touches take no memory."""
        assert self._stream.memory is None, "there is one allocation"
        memory = torch.frombuffer(mmap.mmap(-1, size_bytes, _UNRESERVED), dtype=torch.uint8)
        memory[:_POISONED_BYTES] = 0xFF
        start = self._stream.memory = memory.data_ptr()
        arena = self._arena
        self._caches = [(start + arena.size_bytes(0), arena.block_bytes or 1, start + size_bytes)]
        for transient, stride_bytes in arena.transient_strides.items():
            first = start + arena.places[transient]["keys"].offset_bytes
            self._caches.append((first, stride_bytes, first + self._group_blocks * stride_bytes))
        return memory

    def pinned(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8)

    def event(self):
        return _Event(self._stream)

    def compile(self, kernels):
        def enqueue(*launch):
            self._stream.queue.append(partial(self._launch, *launch))

        return lambda: {kernel: partial(enqueue, kernel) for kernel in kernels}

    def capture(self, work):
        """Grids and arguments are frozen, as in a graph."""
        queue, graph = self._stream.queue, []
        self._stream.queue = graph
        work()
        self._stream.queue = queue

        def replay():
            self.replays += 1
            queue.extend(graph)

        return replay

    def _launch(self, kernel, grid, *counts):
        assert all(type(count) is int for count in (*grid, *counts))
        assert min(grid) > 0 and max(grid[1:]) < 65536
        if self.skipping:
            return
        function, builder = kernel.function, interpreter.interpreter_builder
        given = dict(zip(function.arg_names, counts, strict=False)) | dict(kernel.arguments)
        assert len(counts) + len(kernel.arguments) == len(function.arg_names)
        fence = _Fence(kernel, self._caches)
        with _TURN, _interpreting(fence):
            arguments = {p.name: _argument(p, given[p.name]) for p in function.params}
            builder.set_grid_dim(*grid)
            for fence.program, index in enumerate(itertools.product(*map(range, grid))):
                builder.set_grid_idx(*index)
                function(**arguments)
        fence.check_races()


def _argument(parameter, value):
    if parameter.is_constexpr or value is None:
        return value
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)
    return interpreter._implicit_cvt(int(value) if isinstance(value, bool) else value)
