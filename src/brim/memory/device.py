"""Which device a plan is for, and whether this machine can serve on it."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal

from brim.config.options import Options
from brim.errors import SetupError
from brim.memory import machine
from brim.memory.plan import show_bytes
from brim.ops.cuda.card import Card, find_cards

OLDEST_CAPABILITY = 8, 0


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    name: str  # as in "half of the machine's 24 GiB"
    total_bytes: int | None  # None for a card that is not here


def _least_card(options: Options) -> Card | None:
    """Ranks share one plan, so it is made for the least that any of their cards has."""
    if not (visible := find_cards()):
        return None
    if max(options.device_ids, default=0) >= len(visible):
        raise SetupError(f"--device-ids: only GPUs 0 to {len(visible) - 1} are visible.")
    cards = ([visible[index] for index in options.device_ids] or visible)[: options.local_ranks]
    return replace(
        min(cards, key=lambda card: card.capability),
        total_bytes=min(card.total_bytes for card in cards),
    )


def find_device(options: Options, serving: bool = False) -> Device:
    """Unless it is for `serving`, the device need not be here."""
    card = None if options.device == "cpu" else _least_card(options)
    if card:
        device = Device("cuda", f"the {card.name}", card.total_bytes)
        if card.capability < OLDEST_CAPABILITY and (serving or not options.device_memory):
            major, minor = card.capability
            raise SetupError(
                f"The {card.name} is sm_{major}{minor}, and brim needs sm_80 or later. "
                "Pass --device cpu to do without it."
            )
        if serving and not (find_spec("torch") and find_spec("triton")):
            raise SetupError(
                f"To use the {card.name}, install brim with its cuda extra (in the checkout: "
                "pip install '.[cuda]'), or pass --device cpu."
            )
    elif options.device == "cuda":
        if serving:
            raise SetupError(
                "--device cuda: no NVIDIA GPU is visible. Check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES, or pass --device cpu."
            )
        device = Device("cuda", "the card", None)
    else:
        physical, limit = machine.physical_bytes(), machine.cgroup_bytes()
        device = Device("cpu", "the machine", physical)
        if limit is not None and limit < physical:
            device = Device("cpu", "the cgroup", limit)

    if options.device_memory is None:
        return device
    if serving and device.total_bytes and options.device_memory > device.total_bytes:
        raise SetupError(
            f"--device-memory is {show_bytes(options.device_memory)}, but {device.name} has "
            f"{show_bytes(device.total_bytes)}. Leave it out; it is meant for `brim plan`."
        )
    return replace(device, name="the device", total_bytes=options.device_memory)
