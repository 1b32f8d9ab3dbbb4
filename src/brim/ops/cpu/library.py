"""Machine code for kernel calls: compiled once in a child process, then loaded from a disk cache.

Numba needs a quarter of a second and 100 MiB just to be imported, so a server never imports it.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import importlib
import os
import struct
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite
import msgspec
import numpy as np
from llvmlite import binding

from brim.errors import EngineError, SetupError
from brim.ops.cpu.arguments import Packed
from brim.ops.cpu.calls import Call

# A record's name, then for each field "int", "float", a pointer's kind or another signature.
Signature: TypeAlias = tuple[Any, ...]
_LEVELS = {  # for BRIM_CPU_LEVEL, which asks for less than the processor has
    "generic": "",
    "avx2": "+avx2,+fma,+f16c",
    "avx512": "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq",
}
_DIGEST_BYTES = 32


def signature_of(value: Any) -> Any:
    if isinstance(value, Packed):
        return value.format
    if isinstance(value, tuple):
        return type(value).__name__, *map(signature_of, value)
    if isinstance(value, np.ndarray):
        return value.dtype.str[1:]
    return "float" if isinstance(value, float) else "int"


def words_of(value: Any) -> bytes:
    """A record as its kernel reads it: eight bytes for each field, nested ones in line."""
    if isinstance(value, Packed):
        return words_of(value.cells)
    if isinstance(value, tuple):
        return b"".join(map(words_of, value))
    if isinstance(value, np.ndarray):
        return struct.pack("Q", value.ctypes.data if value.size else 0)
    return struct.pack("d" if isinstance(value, float) else "q", value)


def symbol_of(signature: Signature) -> str:
    return f"{signature[0]}_{hashlib.sha256(msgspec.json.encode(signature)).hexdigest()[:12]}"


def _host_features() -> str:
    if binding.get_process_triple().startswith(("aarch64", "arm64")):  # LLVM finds few, or fails
        dots = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__["ASIMDDP"]
        return "+neon,+dotprod" if dots else "+neon"
    return str(binding.get_host_cpu_features().flatten())


def processor() -> tuple[str, str]:
    """LLVM's name and features for the processor to compile for."""
    host = _host_features()
    level = os.environ.get("BRIM_CPU_LEVEL")
    if not level:
        return binding.get_host_cpu_name(), host
    usable = [name for name in _LEVELS if all(f in host for f in _LEVELS[name].split(","))]
    if level not in usable:
        raise SetupError(f"BRIM_CPU_LEVEL is {level!r}; this processor runs {', '.join(usable)}")
    return "generic", _LEVELS[level]


def target_machine(name: str, features: str) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=name, features=features, opt=3, jit=True)


class Library:
    def __init__(self, name: str, features: str) -> None:
        self._environment = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
        here = Path(__file__).parent
        sources = [here.with_name("buffers.py"), *sorted(here.rglob("*.py"))]
        key = hashlib.sha256(f"{llvmlite.__version__} {sys.platform} {name} {features}".encode())
        key.update(b"".join(path.read_bytes() for path in sources))
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._folder = home / "brim" / "kernels" / key.hexdigest()[:16]
        self._jit = binding.create_mcjit_compiler(
            binding.parse_assembly(""), target_machine(name, features)
        )
        self._addresses: dict[Signature, int] = {}

    def addresses(self, calls: Iterable[Call]) -> list[int]:
        """Each call's `void kernel(record, part, parts)`. What is missing is compiled together."""
        signatures = [signature_of(call) for call in calls]
        new = {s: self._read(s) for s in dict.fromkeys(signatures) if s not in self._addresses}
        if missing := [signature for signature, code in new.items() if not code]:
            with self._in_turn(missing):
                new.update({signature: self._read(signature) for signature in missing})
                new.update(self._compile([s for s in missing if not new[s]]))
        for signature, code in new.items():
            self._jit.add_object_file(binding.ObjectFileRef.from_data(code))
            self._jit.finalize_object()
            self._addresses[signature] = self._jit.get_function_address(symbol_of(signature))
        return [self._addresses[signature] for signature in signatures]

    def function(self, call: Call) -> Any:
        """The kernel as a Python callable, which runs without the GIL."""
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        return prototype(self.addresses([call])[0])

    @contextlib.contextmanager
    def _in_turn(self, signatures: list[Signature]) -> Iterator[None]:
        """Ranks that start together need the same kernels, so the first compiles for all."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                path = self._folder / symbol_of(("lock", *signatures))
                fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
            yield

    def _read(self, signature: Signature) -> bytes:
        """The cached object file, or nothing if it is missing or damaged."""
        try:
            stored = (self._folder / symbol_of(signature)).read_bytes()
        except OSError:
            return b""
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return code if hashlib.sha256(code).digest() == digest else b""

    def _write(self, signature: Signature, code: bytes) -> None:
        path = self._folder / symbol_of(signature)
        partial = path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # a full disk or a read-only home only costs time
            try:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _compile(self, signatures: list[Signature]) -> Iterator[tuple[Signature, bytes]]:
        if not signatures:
            return
        module, wanted = "brim.ops.cpu.kernels.compiler", msgspec.json.encode(signatures)
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, wanted],
            capture_output=True,
            env=os.environ | self._environment,
        )
        if child.returncode:
            reason = child.stderr.decode(errors="replace") or f"status {child.returncode}"
            raise EngineError(f"the CPU kernels did not compile: {reason}")
        for signature, line in zip(signatures, child.stdout.split(), strict=True):
            code = bytes.fromhex(line.decode())
            self._write(signature, code)
            yield signature, code


library_for = cache(Library)  # loaded code is never unloaded, so one copy serves the process
