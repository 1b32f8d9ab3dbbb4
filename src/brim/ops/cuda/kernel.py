"""A Triton function with its arguments bound, so that all it can ever need is compiled at once.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16. Here the
integers that change from step to step are plain int32s, and only the fixed ones are specialised.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from brim.errors import SetupError

Grid: TypeAlias = tuple[int, int, int]
Launch: TypeAlias = Callable[..., None]  # takes a grid, then the kernel's leading integers

jit: Callable[[Callable[..., Any]], Any] = triton.jit

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def power_of_two(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())


lanes_for: Any = triton.constexpr_function(power_of_two)  # the same, inside a kernel


def warps_for(lanes: int) -> int:
    """For a program that holds a row of so many values."""
    return min(max(lanes // 512, 4), 16)


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Any
    arguments: Mapping[str, Any]  # all but the leading integers, which each launch gives
    warps: int
    stages: int

    def values(self) -> list[Any]:
        """The bound arguments in order, with addresses for tensors."""
        values = (self.arguments[name] for name in self.function.arg_names[-len(self.arguments) :])
        return [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]

    def _source(self) -> Any:
        signature, constants, aligned = {}, {}, {}
        for index, parameter in enumerate(self.function.params):
            name = parameter.name
            value = self.arguments.get(name, 1)
            if parameter.is_constexpr or value is None:
                signature[name], constants[name] = "constexpr", value
                continue
            if isinstance(value, torch.Tensor):
                signature[name], value = _POINTERS[value.dtype], value.data_ptr()
            else:
                signature[name] = "fp32" if isinstance(value, float) else "i32"
            # A flag is left general, so that it does not make two kernels of one.
            if type(value) is int and value % 16 == 0:
                aligned[index,] = [["tt.divisibility", 16]]
        return ASTSource(self.function, signature, constants, aligned)

    def key(self) -> Hashable:
        """Kernels with equal keys share their machine code."""
        return self._source().hash(), self.warps, self.stages

    def compile(self, capability: int, shared_bytes: int) -> Any:
        """With as deep a pipeline, up to `stages`, as the card's shared memory holds."""
        for stages in range(self.stages, 0, -1):
            options = {"num_warps": self.warps, "num_stages": stages, "enable_fp_fusion": True}
            built = triton.compile(self._source(), GPUTarget("cuda", capability, 32), options)
            if built.metadata.shared <= shared_bytes:
                return built
        raise SetupError(
            f"The kernel {built.name} needs {built.metadata.shared >> 10} KiB of shared memory for "
            f"this model, and the card has {shared_bytes >> 10}. A 16-bit --dtype needs least."
        )
