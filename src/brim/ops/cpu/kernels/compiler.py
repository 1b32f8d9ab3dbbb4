"""The child process that compiles kernels. It prints one object file a line, in hexadecimal."""

import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numba
from llvmlite import binding
from numba import types

from brim.ops.cpu import calls
from brim.ops.cpu.kernels import (
    activations,
    attention,
    groups,
    linear,
    lookups,
    packing,
    pages,
    pool,
    recurrence,
    sampling,
    staging,
)
from brim.ops.cpu.kernels.pointers import OPTIONS, Ptr, reader
from brim.ops.cpu.library import Signature, symbol_of, target_machine

KERNELS: dict[type, Callable[..., None]] = {
    calls.Work: pool.work,
    calls.Embed: lookups.embed,
    calls.AddRows: lookups.add_rows,
    calls.Move: lookups.move,
    calls.Angles: lookups.angles,
    calls.Stage: staging.stage,
    calls.Multiply: linear.multiply,
    calls.Route: groups.route,
    calls.Dispatch: groups.dispatch,
    calls.Combine: groups.combine,
    calls.SplitHeads: groups.split_heads,
    calls.JoinHeads: groups.join_heads,
    calls.Remember: pages.remember,
    calls.Attend: attention.attend,
    calls.Blend: activations.blend,
    calls.Convolve: recurrence.convolve,
    calls.Delta: recurrence.delta,
    calls.Sample: sampling.sample,
    calls.Score: sampling.score,
    calls.PackFloats: packing.pack_floats,
    calls.PackCodes: packing.pack_codes,
}
_LLVM_OPTIONS = (
    # Loops here are short and already in vectors: unrolling them only slows kernels and compiler.
    "-unroll-runtime=false",
    "-unroll-allow-partial=false",
    # A tile fills every register, so moving one of its loads earlier spills a sum.
    "-enable-misched=false",
    "-enable-post-misched=false",
    "-post-RA-scheduler=false",
)
# In place of Numba's own C wrapper, which calls into its runtime to report exceptions.
_ENTRY = """
declare i32 @"{inner}"(ptr, ptr, ptr, i64, i64)
define void @"{entry}"(ptr %record, i64 %part, i64 %parts) {{
  %result = alloca ptr
  %exception = alloca ptr
  call i32 @"{inner}"(ptr %result, ptr %exception, ptr %record, i64 %part, i64 %parts)
  ret void
}}
"""


def _type_of(field: Any) -> Any:
    if isinstance(field, str):
        return {"int": types.int64, "float": types.float64}.get(field) or Ptr(field)
    return types.BaseTuple.from_types(list(map(_type_of, field[1:])), getattr(calls, field[0]))


def module_for(signature: Signature, machine: Any) -> Any:
    """LLVM's form of `void kernel(record, part, parts)`, which refers to nothing of Numba's."""
    record = getattr(calls, signature[0])
    kernel, read = KERNELS[record], reader(record, list(_type_of(signature)))

    def entry(address: Any, part: int, parts: int) -> None:
        kernel(read(address), part, parts)

    compiled = numba.cfunc(types.void(Ptr("i8"), types.int64, types.int64), **OPTIONS)(entry)
    module = binding.parse_assembly(compiled.inspect_llvm())
    entry_name, inner = symbol_of(signature), compiled.native_name.removeprefix("cfunc.")
    module.link_in(binding.parse_assembly(_ENTRY.format(entry=entry_name, inner=inner)))
    for value in (*module.functions, *module.global_variables):
        if value.name != entry_name and not value.is_declaration:
            value.linkage = "internal"
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return module


def main() -> None:
    for option in _LLVM_OPTIONS:
        binding.set_option("brim", option)
    machine = target_machine(numba.config.CPU_NAME, numba.config.CPU_FEATURES)
    for signature in msgspec.json.decode(sys.argv[1]):
        # Printing fails once the parent is gone, which ends this process too.
        print(machine.emit_object(module_for(signature, machine)).hex(), flush=True)


if __name__ == "__main__":
    main()
