"""Every kernel, compiled for every card as a server would compile it. No card is needed."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton

from tests.cuda.shapes import DEPLOYMENTS, VARIANTS, kernels

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def build(distinct, capability):
    with ThreadPoolExecutor(2) as pool:
        builds = pool.map(lambda k: k.compile(capability, SHARED_BYTES[capability]), distinct)
    return list(zip(distinct, builds, strict=True))


def branches(kernel):
    """What chooses its code, apart from types, alignments and the sizes of tiles."""
    flags = {name: value is None for name, value in kernel.arguments.items()}
    sizes = ("LANES", "RUNS", "CHUNKS", "ROWS", "PIECES", "MAX_SPLITS", "MATRICES")
    fixed = {k: v for k, v in kernel.arguments.items() if k.isupper() and k not in sizes}
    return kernel.function, *(flags | fixed).items()


def spilled_bytes(built):
    command = triton.knobs.nvidia.cuobjdump.path, "-res-usage"
    cubin = built.metadata_group[f"{built.name}.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output([*command, cubin], text=True))[1])


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_deployments_kernels_fit_the_card_and_use_its_tensor_cores(capability):
    distinct = {k.key(): k for name in DEPLOYMENTS for k in kernels(name, capability)}
    for kernel, built in build(distinct.values(), capability):
        assert built.metadata.shared <= SHARED_BYTES[capability], built.name
        assert built.metadata.global_scratch_size == 0, built.name  # a launch would allocate it
        assert spilled_bytes(built) <= 256, built.name
        ptx = built.asm["ptx"]
        if built.name in ("_product", "_attend"):
            assert "mma" in ptx and "cp.async" in ptx, built.name
        if kernel.arguments.get("CODE") == "fp8":
            assert ("e4m3" in ptx) == (capability >= 89)
        if built.name == "_store" and kernel.arguments["ROTARY"]:  # queries turn in place
            after = re.split(r"\w+\.barrier", built.asm["ttgir"])[1].split("tt.store")[0]
            assert "tt.load" not in after
        if built.name == "_angles":  # the fast forms are wrong for large angles
            assert "sin.approx" not in ptx and "cos.approx" not in ptx


def test_the_other_branches_fit_a_small_card_too():
    """Of each set of tilings, the last is the largest."""
    known = {branches(k) for name in DEPLOYMENTS for k in kernels(name, 89)}
    others = {branches(k): k for name in VARIANTS for k in kernels(name, 89)}
    for _, built in build([k for key, k in others.items() if key not in known], 89):
        assert built.metadata.shared <= SHARED_BYTES[89], built.name
