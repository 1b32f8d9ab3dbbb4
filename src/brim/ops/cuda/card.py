"""Finds the cards that CUDA will use, through NVML: no torch, and no context takes memory."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

import pynvml

from brim.errors import SetupError


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    total_bytes: int  # as CUDA counts it: without what the driver reserves
    free_bytes: int
    capability: tuple[int, int]


def find_cards() -> list[Card]:
    """Those of CUDA_VISIBLE_DEVICES, where indices count as nvidia-smi's do."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        every = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
        names = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
        cards = (_describe(name.strip()) for name in names)
        return [card for card in itertools.takewhile(bool, cards) if card]
    except pynvml.NVMLError as error:
        raise SetupError(
            f"The NVIDIA driver could not describe the GPU: {error}. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu."
        ) from error
    finally:
        pynvml.nvmlShutdown()


def _describe(name: str) -> Card | None:
    handle = board = _handle(name)
    if handle is None:
        return None
    if name.startswith("MIG-"):
        board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    return Card(
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetUUID(handle),
        memory.total - memory.reserved,
        memory.free,
        pynvml.nvmlDeviceGetCudaComputeCapability(board),
    )


def _handle(name: str) -> Any:
    """An entry is an index, a partition's UUID or the start of a card's. Any other ends them."""
    if name.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(name)
    for index in range(pynvml.nvmlDeviceGetCount()):
        if name == str(index):
            return pynvml.nvmlDeviceGetHandleByIndex(index)
        if name.startswith("GPU-"):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if pynvml.nvmlDeviceGetUUID(handle).startswith(name):
                return handle
    return None
