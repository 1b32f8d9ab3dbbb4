"""Kernels, compiled as a server would compile them. No card is needed.

Most of a model's kernels differ from another's only in a size, and most cards are given the same
code. So each form of a kernel is compiled for one card, and a product's for a small card and for
Hopper, whose matrix instructions are its own. BRIM_TEST_CARDS=all compiles all for every card.
"""

import os
import re
import subprocess
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import triton

from brim.errors import SetupError
from tests.cuda.shapes import DEPLOYMENTS, VARIANTS, kernels

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
SMALL = 86, 89, 120
PRODUCTS = "_product", "_attend", "_delta"
# These only count loops, or scale an address.
INCIDENTAL = "HEADS", "KV_HEADS", "KEY_HEADS", "CHUNKS", "RUNS", "MATRICES", "CHOSEN"


def form(kernel):
    """What chooses its code, apart from alignments and which 16-bit type it has."""
    traits = {name: value is None for name, value in kernel.arguments.items()}
    traits |= {k: v for k, v in kernel.arguments.items() if k.isupper() and k not in INCIDENTAL}
    if "LANES" in traits:
        traits["LANES"] = kernel.warps == 16  # the widest rows take most registers
    return kernel.function.__name__, *traits.items()


def cards_for(kernel, cards, turn):
    small = [card for card in cards if card in SMALL]
    if kernel.function.__name__ not in PRODUCTS:
        return {cards[turn % len(cards)]}
    # Attention for one token has too few rows for Hopper's instructions.
    hopper = {90} & set(cards) if not kernel.arguments.get("NARROW") else set()
    return {small[turn % len(small)]} | hopper


@cache
def shares():
    """For each card, the kernels to compile."""
    everything, forms = os.environ.get("BRIM_TEST_CARDS") == "all", defaultdict(dict)
    for name in *DEPLOYMENTS, *VARIANTS:
        for card in SHARED_KIB:
            for kernel in kernels(name, card):
                forms[kernel.key() if everything else form(kernel)].setdefault(card, kernel)
    found = defaultdict(list)
    for turn, by_card in enumerate(forms.values()):
        cards, kernel = list(by_card), next(iter(by_card.values()))
        for card in cards if everything else cards_for(kernel, cards, turn):
            found[card].append(by_card[card])
    for card in 80, 100:  # which have had no product yet
        products = (k for k in kernels(DEPLOYMENTS[0], card) if k.function.__name__ in PRODUCTS)
        found[card] += {k.function: k for k in products}.values()
    return found


def spilled_bytes(built):
    command = triton.knobs.nvidia.cuobjdump.path, "-res-usage"
    cubin = built.metadata_group[f"{built.name}.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output([*command, cubin], text=True))[1])


def check(kernel, card):
    built, given = kernel.compile(card, SHARED_KIB[card] << 10), kernel.arguments
    ptx, about = built.asm["ptx"], form(kernel)
    assert built.metadata.global_scratch_size == 0, about  # a launch would allocate it
    assert getattr(built.metadata, "tmem_size", 0) <= 512, about
    # Except on Hopper, the delta rule spills about 350. The cure would double its programs.
    assert spilled_bytes(built) <= (384 if built.name == "_delta" else 256), about
    if built.name in ("_product", "_attend") and "float32" not in str(
        given.get("x", given.get("qkv")).dtype
    ):
        assert "mma" in ptx and "cp.async" in ptx, about
    if given.get("CODE") == "fp8":
        assert ("e4m3" in ptx) == (card >= 89), about
    if built.name == "_store" and given["ROTARY"]:  # queries turn in place
        after = re.split(r"\w+\.barrier", built.asm["ttgir"])[1].split("tt.store")[0]
        assert "tt.load" not in after
    if built.name == "_angles":  # the fast forms are wrong for large angles
        assert "sin.approx" not in ptx and "cos.approx" not in ptx


@pytest.mark.parametrize("card", SHARED_KIB)
def test_kernels_fit_the_card_and_use_its_tensor_cores(card):
    assert len(shares()[card]) > 5
    for kernel in shares()[card]:
        check(kernel, card)


def test_a_kernel_that_does_not_fit_is_refused_by_name():
    kernel = next(k for k in shares()[86] if k.function.__name__ == "_product")
    with pytest.raises(SetupError, match=r"_product needs \d+ KiB of shared memory"):
        replace(kernel, stages=1).compile(86, 0)
