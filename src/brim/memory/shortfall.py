"""Says by how much a model does not fit, and which options would make it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from brim.config.declare import flag
from brim.errors import SetupError
from brim.memory.admission import MIB
from brim.memory.fit import Fit
from brim.memory.plan import show_bytes
from brim.ops.buffers import ceil_div, round_up

Change = dict[str, Any]  # of options, by name

_USEFUL_TOKENS = 1024  # a remedy that leaves a shorter context, unasked, is not offered
_ECONOMIES: tuple[Change, ...] = (
    {"kv_cache_dtype": "int8"},
    {"quantization": "int8"},
    {"quantization": "int8", "kv_cache_dtype": "int8"},
    {"max_num_batched_tokens": 128, "max_num_seqs": 32},
    {"language_model_only": True},
)


def explain(fit: Fit) -> str:
    if remedies := list(_remedies(fit)):
        return "\n  ".join([f"{_problem(fit)}\nAny one of these fits:", *remedies])
    return f"{_problem(fit)}\nIt needs a larger device, more ranks, or a smaller model."


def _problem(fit: Fit) -> str:
    length = fit.options.max_model_len or min(fit.sizer.block_size, fit.length)
    footprint, stated = fit.sizer.footprint(length), fit.stated_blocks
    if stated is not None and stated < footprint.context_blocks:
        return (
            f"{fit.cache_flag} gives a cache of {footprint.tokens_within(stated):,} tokens, "
            f"and one request may need {footprint.limits.max_model_len:,}."
        )
    budget, blocks = fit.budget_bytes or 0, stated or footprint.context_blocks
    needed, plan = footprint.budget_for(blocks), footprint.plan(budget, blocks, fit.origin)
    lines = [
        f"The budget is {show_bytes(needed - budget)} short: with a cache of "
        f"{plan.kv_tokens:,} tokens the model takes {show_bytes(needed)}.",
        plan.table(fits=False),
    ]
    if needed == footprint.starting_bytes:
        lines.append("  Starting takes more than this, for the tokenizer and kernels.")
    return "\n".join(lines)


def _resizings(fit: Fit) -> Iterator[Change]:
    """A shorter context, a larger budget, or a cache that suits them."""
    options, total, wanted, stated = fit.options, fit.total_bytes, fit.wanted, fit.stated_blocks
    if longest := fit.longest_context():
        yield {"max_model_len": longest}
    needed = round_up(wanted.budget_for(max(wanted.context_blocks, stated or 0)), MIB)
    if total and needed > total:  # then only a shorter context can fit
        needed = total // MIB * MIB
    if stated is None and not options.memory_budget and total:
        yield {"gpu_memory_utilization": ceil_div(needed * 100, total) / 100}
    yield {"memory_budget": needed}
    if stated is not None:
        room = wanted.blocks_within(fit.budget_bytes or needed)
        blocks = max(min(stated, room), wanted.context_blocks)
        if options.num_gpu_blocks_override:
            yield {"num_gpu_blocks_override": blocks}
        else:
            yield {"kv_cache_memory_bytes": blocks * wanted.block_bytes}


def _remedies(fit: Fit) -> Iterator[str]:
    """Each is tried before it is offered."""
    offered: list[Change] = []
    weights = max(rank.arena.weights_bytes for rank in fit.wanted.ranks)
    hopeless = weights // 2 > (fit.budget_bytes or weights)  # an economy's trial records the model
    for change in (*_resizings(fit), *(() if hopeless else _ECONOMIES)):
        if any(smaller.items() <= change.items() for smaller in offered):
            continue
        with suppress(SetupError):  # such as a checkpoint that is quantized already
            options = replace(fit.options, **change)
            sizer = fit.sizer.under(options) if change in _ECONOMIES else fit.sizer
            useful = 1 if options.max_model_len or fit.cache_flag else _USEFUL_TOKENS
            if (length := Fit(options, sizer).context()) >= min(useful, fit.length):
                offered.append(change)
                words = " ".join(_spell(*entry) for entry in change.items())
                yield (
                    words if options.max_model_len else f"{words}  (a context of {length:,} tokens)"
                )


def _spell(name: str, value: Any) -> str:
    if name == "memory_budget":
        value = f"{value // MIB}MiB"
    return flag(name) if value is True else f"{flag(name)} {value}"
