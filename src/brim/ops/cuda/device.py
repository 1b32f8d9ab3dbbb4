"""Every call that needs a card. Tests without one put an interpreter in this class's place."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from json import JSONDecodeError
from subprocess import CalledProcessError
from typing import Any, Protocol

import torch
import triton

from brim.errors import SetupError
from brim.ops.cuda.kernel import Grid, Kernel, Launch

# Triton calls `ast.parse`, which earlier Pythons cannot run in two threads at once.
_COMPILER_THREADS = 8 if sys.version_info >= (3, 11, 8) else 1
_cuda: Any = torch.cuda  # much of it has no type annotations


class Event(Protocol):
    def record(self) -> None: ...

    def synchronize(self) -> None: ...


class Device(Protocol):
    """Work is queued in order, and only inside `active()`."""

    @property
    def capability(self) -> int:
        """86 for sm_86."""

    def active(self) -> AbstractContextManager[object]: ...

    def allocate(self, size_bytes: int) -> torch.Tensor: ...

    def pinned(self, size_bytes: int) -> torch.Tensor: ...

    def event(self) -> Event: ...

    def compile(self, kernels: Sequence[Kernel]) -> Callable[[], Mapping[Kernel, Launch]]:
        """Start compiling. The callable waits, and loads the kernels onto the card."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return what replays the launches that `work` makes. It may also run them."""


@contextmanager
def _using_the_cache() -> Iterator[None]:
    try:
        yield
    except (OSError, JSONDecodeError) as error:
        raise SetupError(
            f"Triton could not keep or read its kernels in {triton.knobs.cache.dir}: {error}. "
            "Delete that folder, or set TRITON_CACHE_DIR to a writable one with room."
        ) from error


class Gpu:
    def __init__(self) -> None:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that this is the card of the plan
        if not _cuda.is_available():
            raise SetupError(
                f"torch {torch.__version__} cannot use the GPU. Install a build of it for this "
                "driver's CUDA version (see docs/gpu.md), or pass --device cpu."
            )
        try:
            with _using_the_cache():
                driver = triton.runtime.driver.active  # the first time, this builds a C extension
            self._shared_bytes = driver.utils.get_device_properties(0)["max_shared_mem"]
        except (RuntimeError, CalledProcessError, AssertionError) as error:
            raise SetupError(
                f"Triton could not start: {error} It needs a C compiler, Python's headers (on "
                "Debian, gcc and python3-dev), and libcuda.so.1 known to ldconfig or in "
                "LD_LIBRARY_PATH."
            ) from error
        self.capability: int = driver.get_current_target().arch
        if self.capability == 90 and str(torch.version.cuda).startswith("12."):
            # Triton 3.9 assembles for Hopper with CUDA 13, which a CUDA 12 driver cannot load.
            os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        # Graphs cannot be captured on the default stream, and cuBLAS takes memory for each stream.
        self._stream = _cuda.Stream()
        self._pool = _cuda.graph_pool_handle()

    def active(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = _cuda.stream(self._stream)
        return context

    def allocate(self, size_bytes: int) -> torch.Tensor:
        try:
            return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            free_bytes, total_bytes = _cuda.mem_get_info()
            raise SetupError(
                f"The plan needs {size_bytes / 2**30:.2f} GiB of GPU memory, but only "
                f"{free_bytes / 2**30:.2f} of {total_bytes / 2**30:.2f} GiB is free. "
                "Lower --gpu-memory-utilization, or stop what else is using the card."
            ) from None

    def pinned(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def event(self) -> Event:
        event: Event = _cuda.Event(blocking=True)  # whoever waits for it sleeps
        return event

    def compile(self, kernels: Sequence[Kernel]) -> Callable[[], Mapping[Kernel, Launch]]:
        keys = {kernel: kernel.key() for kernel in kernels}
        pool = ThreadPoolExecutor(_COMPILER_THREADS)
        builds = {
            key: pool.submit(kernel.compile, self.capability, self._shared_bytes)
            for key, kernel in {key: kernel for kernel, key in keys.items()}.items()
        }
        pool.shutdown(wait=False)

        @_using_the_cache()
        def wait() -> Mapping[Kernel, Launch]:
            return {k: self._launcher(k, builds[key].result()) for k, key in keys.items()}

        return wait

    def _launcher(self, kernel: Kernel, built: Any) -> Launch:
        values, stream = kernel.values(), self._stream.cuda_stream
        built[1, 1, 1]  # naming a grid loads the code, which a capture may not do

        def launch(grid: Grid, *counts: int) -> None:
            built[grid](*counts, *values, stream=stream)

        return launch

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # cuBLAS loads its kernels and takes its workspace on first use
        self._stream.synchronize()
        graph = _cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        work()
        graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay
