"""Chooses the budget, the context's length and the cache, or says what would fit instead."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from brim.config.declare import Json, flag
from brim.config.options import Options
from brim.errors import SetupError
from brim.memory.device import Device
from brim.memory.footprint import Footprint
from brim.memory.plan import GIB, MIB, Plan, show_bytes
from brim.memory.sizer import USUAL_STATES, Sizer
from brim.memory.subject import Read, study
from brim.ops.buffers import Extent, ceil_div

GPU_SHARE = 0.92
# With no budget given, a CPU's cache holds USUAL_TOKENS or a stated context, within CPU_SHARE of
# the machine. For a longer context that nobody asked for, it grows only within CPU_MODEST_SHARE.
USUAL_TOKENS = 16384
CPU_SHARE = 0.8
CPU_MODEST_SHARE = 0.5
STATES_SHARE = 0.5
_ECONOMIES: tuple[dict[str, Any], ...] = (
    {"kv_cache_dtype": "int8"},
    {"quantization": "int8"},
    {"quantization": "int8", "kv_cache_dtype": "int8"},
    {"max_num_batched_tokens": 128, "max_num_seqs": 32},
    {"language_model_only": True},
)


def make_plan(options: Options, config: Json, device: Device, read: Read = lambda _: None) -> Plan:
    """`config` is the checkpoint's config.json, and `read` gives its other small files."""
    if options.batch_invariant and device.kind == "cuda":
        raise SetupError(
            "VLLM_BATCH_INVARIANT: on a GPU the last bits of an answer depend on its batch. "
            "Unset it, or pass --device cpu."
        )
    planner = _Planner(options, Sizer(options, study(options, config, read), device))
    length = options.max_model_len or planner.longest_context()
    if length > planner.model.max_length and not options.allow_long_max_model_len:
        raise SetupError(
            f"--max-model-len {length} is more than the {planner.model.max_length:,} tokens that "
            "the model was made for. Lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1."
        )
    if not length or not planner.fits(length):
        raise SetupError(planner.explain_shortfall())
    plan = replace(planner.plan(length), heard_tokens=planner.sizer.heard_tokens)
    return replace(plan, notes=tuple(planner.notes(plan)))


def _one_ranks_part(options: Options, device: Device) -> tuple[int | None, str]:
    """All that a rank could use, and words for it. CPU ranks divide one machine."""
    total, sharers = device.total_bytes, options.local_ranks if device.kind == "cpu" else 1
    words = f"{device.name}'s {show_bytes(total or 0)}" + f" over {sharers} ranks" * (sharers > 1)
    return total and total // sharers, words


class _Planner:
    def __init__(self, options: Options, sizer: Sizer) -> None:
        self.options, self.device, self.subject = options, sizer.device, sizer.subject
        self.sizer = self._first_sizer = sizer
        self.model, self.block_size = sizer.subject.model, sizer.block_size
        self.total_bytes, self.whole = _one_ranks_part(options, self.device)
        self.stated_blocks, self.cache_flag = self._stated_cache()
        self.budget_bytes, self.origin = self._stated_budget()
        if self.wanted.state_bytes:
            self.sizer = sizer.with_states(self._affordable_states())
        if not self.origin:
            self.budget_bytes, self.origin = self._modest_budget()

    def footprint(self, length: int) -> Footprint:
        return self.sizer.footprint(length)

    @property
    def wanted(self) -> Footprint:
        return self.footprint(self.options.max_model_len or self.model.max_length)

    @property
    def usual_length(self) -> int:
        return self.options.max_model_len or min(self.model.max_length, USUAL_TOKENS)

    def _stated_cache(self) -> tuple[int | None, str]:
        options, block_bytes = self.options, self.wanted.block_bytes
        if options.num_gpu_blocks_override:
            return options.num_gpu_blocks_override, "--num-gpu-blocks-override"
        if options.kv_cache_memory_bytes:
            return options.kv_cache_memory_bytes // block_bytes, "--kv-cache-memory-bytes"
        if options.cpu_kvcache_space and self.device.kind == "cpu":
            return int(options.cpu_kvcache_space * GIB) // block_bytes, "VLLM_CPU_KVCACHE_SPACE"
        return None, ""

    def _stated_budget(self) -> tuple[int | None, str]:
        """The most that may be used, if anything says so, and words for what does."""
        options, device, total, whole = self.options, self.device, self.total_bytes, self.whole
        if options.memory_budget:
            if total and options.memory_budget > total and not options.on_ray:
                raise SetupError(
                    f"--memory-budget is {show_bytes(options.memory_budget)}, more than {whole}. "
                    "Lower it, or plan for another device with `brim plan --device-memory SIZE`."
                )
            return options.memory_budget, "from --memory-budget"
        if self.stated_blocks is not None:
            return total, f"all of {whole}"
        if total is None:
            raise SetupError(
                "No NVIDIA GPU is visible, so its size is unknown. "
                "Give one, as in --device-memory 23.68GiB, or give --memory-budget."
            )
        if options.gpu_memory_utilization or device.kind == "cuda":
            share = options.gpu_memory_utilization or GPU_SHARE
            return max(int(share * total), 1), f"{share:g} of {whole}"
        return None, ""

    def _modest_budget(self) -> tuple[int, str]:
        wanted, length, total = self.wanted, self.usual_length, self.total_bytes or 0
        usual = self.footprint(length).budget_for(wanted.blocks_for(max(length, USUAL_TOKENS)))
        full = min(wanted.budget_for(wanted.context_blocks), int(CPU_MODEST_SHARE * total))
        budget = min(ceil_div(max(usual, full), MIB) * MIB, int(CPU_SHARE * total))
        return budget, f"the default for {self.whole} (see --memory-budget)"

    def _affordable_states(self) -> int:
        """States take STATES_SHARE of what the budget has to spare with the fewest of them."""
        fewest = self.sizer.with_states(0).footprint(self.usual_length)
        needed = fewest.budget_for(self.stated_blocks or fewest.context_blocks)
        spare = (self.budget_bytes or int(CPU_SHARE * (self.total_bytes or 0))) - needed
        count = fewest.limits.rows(Extent.STATES) + int(STATES_SHARE * spare) // fewest.state_bytes
        given = self.options.memory_budget or (self.budget_bytes and self.stated_blocks is None)
        return count if given else min(count, USUAL_STATES)

    def blocks(self, length: int) -> int:
        budget, blocks = self.budget_bytes, self.stated_blocks
        room = self.footprint(length).blocks_within(budget) if budget else blocks or 0
        return room if blocks is None else blocks if blocks <= room else 0

    def capacity(self, length: int) -> int:
        """The longest request that the cache holds, if the context is `length`."""
        tokens = self.footprint(length).tokens_within(self.blocks(length))
        return max(tokens - self.sizer.heard_tokens, 0)

    def fits(self, length: int) -> bool:
        return self.capacity(length) >= length

    def longest_context(self) -> int:
        """Zero if none fits. A shorter context never leaves less cache: that bounds the search."""
        full = self.options.max_model_len or self.model.max_length
        if self.fits(full):
            return full
        unit = self.block_size
        low = self.capacity(full) // unit
        high = min(self.capacity(max(low, 1) * unit), full - 1) // unit
        while low < high:  # the cache changes little with the context, so this takes few turns
            tried = (low + high + 1) // 2
            room = self.capacity(tried * unit) // unit
            low, high = (tried, min(high, room)) if room >= tried else (max(low, room), tried - 1)
        return low * unit

    def plan(self, length: int) -> Plan:
        footprint, blocks = self.footprint(length), self.blocks(length)
        if self.budget_bytes and (self.options.memory_budget or self.stated_blocks is None):
            return footprint.plan(self.budget_bytes, blocks, self.origin)
        return footprint.plan(footprint.budget_for(blocks), blocks, f"from {self.cache_flag}")

    def notes(self, plan: Plan) -> Iterator[str]:
        options, length = self.options, plan.max_model_len
        if not options.max_model_len and length < self.model.max_length:
            yield (
                f"The context is {length:,} tokens, the longest that fits; "
                f"the model allows {self.model.max_length:,}."
            )
        if (largest := plan.blueprint.limits.max_media_tokens) < self.subject.picture_tokens:
            yield f"Pictures are scaled down to fit the context, to at most {largest:,} tokens."
        step = plan.blueprint.limits.max_num_batched_tokens
        if step > (options.max_num_batched_tokens or step):
            yield f"--max-num-batched-tokens is raised to {step:,}: the model reads an input whole."
        if options.device_ids and self.device.kind == "cpu":
            yield "--device-ids has no effect on a CPU."
        if options.block_size not in (None, self.block_size):
            yield f"--block-size {options.block_size} is rounded up to {self.block_size}."
        if self.device.kind == "cpu" and options.dtype != "auto":
            yield (
                f"--dtype {options.dtype}: a CPU uses 16-bit integer weights and float32 "
                "activations, which is closer to float32."
            )
        if self.device.kind == "cpu" and options.kv_cache_dtype.startswith("fp8"):
            yield f"--kv-cache-dtype {options.kv_cache_dtype}: a CPU uses scaled 8-bit integers."
        elif options.kv_cache_dtype == "fp8_e5m2":
            yield "--kv-cache-dtype fp8_e5m2: brim uses scaled e4m3, which has one more bit."

    def explain_shortfall(self) -> str:
        length = self.options.max_model_len or min(self.block_size, self.model.max_length)
        footprint, stated = self.footprint(length), self.stated_blocks
        if stated is not None and stated < footprint.context_blocks:
            problem = (
                f"{self.cache_flag} gives a cache of {footprint.tokens_within(stated):,} tokens, "
                f"and one request may need {footprint.limits.max_model_len:,}."
            )
        else:
            budget, blocks = self.budget_bytes or 0, stated or footprint.context_blocks
            needed, plan = footprint.budget_for(blocks), footprint.plan(budget, blocks, self.origin)
            problem = (
                f"The budget is {show_bytes(needed - budget)} short: with a cache of "
                f"{plan.kv_tokens:,} tokens the model takes {show_bytes(needed)}.\n"
                + plan.table(fits=False)
            )
            if needed == footprint.starting_bytes:
                problem += "\n  Starting takes more than this, for the tokenizer and kernels."
        remedies = list(self._remedies())
        if not remedies:
            return f"{problem}\nIt needs a larger device, more ranks, or a smaller model."
        return "\n  ".join([f"{problem}\nAny one of these fits:", *remedies])

    def _remedies(self) -> Iterator[str]:
        """Each is tried before it is offered."""
        options, total = self.options, self.total_bytes
        longest = self.longest_context()
        changes: list[dict[str, Any]] = [{"max_model_len": longest}] if longest else []
        blocks = max(self.wanted.context_blocks, self.stated_blocks or 0)
        needed = ceil_div(self.wanted.budget_for(blocks), MIB) * MIB
        if total and needed > total:  # then only a shorter context can fit
            needed = total // MIB * MIB
        if self.stated_blocks is None and not options.memory_budget and total:
            changes.append({"gpu_memory_utilization": ceil_div(needed * 100, total) / 100})
        changes.append({"memory_budget": needed})
        if self.stated_blocks is not None:
            room = self.wanted.blocks_within(self.budget_bytes or needed)
            blocks = max(min(self.stated_blocks, room), self.wanted.context_blocks)
            if options.num_gpu_blocks_override:
                changes.append({"num_gpu_blocks_override": blocks})
            else:
                changes.append({"kv_cache_memory_bytes": blocks * self.wanted.block_bytes})

        offered: list[dict[str, Any]] = []
        weights = max(rank.arena.weights_bytes for rank in self.wanted.ranks)
        hopeless = weights // 2 > (self.budget_bytes or weights)  # each trial records the model
        for change in (*changes, *(() if hopeless else _ECONOMIES)):
            if any(smaller.items() <= change.items() for smaller in offered):
                continue
            with suppress(SetupError):  # such as a checkpoint that is quantized already
                changed = replace(options, **change)
                sizer = self._first_sizer
                other = _Planner(changed, sizer.under(changed) if change in _ECONOMIES else sizer)
                length = other.options.max_model_len or other.longest_context()
                if length and other.fits(length):
                    offered.append(change)
                    words = " ".join(_spell(*entry) for entry in change.items())
                    stated = other.options.max_model_len
                    yield words if stated else f"{words}  (a context of {length:,} tokens)"


def _spell(name: str, value: Any) -> str:
    if name == "memory_budget":
        value = f"{value // MIB}MiB"
    return flag(name) if value is True else f"{flag(name)} {value}"
