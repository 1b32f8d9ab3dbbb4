"""Chooses a budget under one set of options, and finds the contexts and caches that it holds."""

from dataclasses import replace

from brim.config.options import Options
from brim.engine.grammar import UNIT_BYTES
from brim.errors import SetupError
from brim.memory.admission import GIB, MIB
from brim.memory.device import Device
from brim.memory.plan import Plan, show_bytes
from brim.memory.sizer import USUAL_STATES, Sizer
from brim.ops.buffers import Extent, round_up

GPU_SHARE = 0.92
# With no budget given, a CPU's cache holds USUAL_TOKENS or a stated context, within CPU_SHARE of
# the machine. For a longer context that nobody asked for, it grows only within CPU_MODEST_SHARE.
USUAL_TOKENS = 16384
CPU_SHARE = 0.8
CPU_MODEST_SHARE = 0.5
STATES_SHARE = 0.5


def _one_ranks_part(options: Options, device: Device) -> tuple[int | None, str]:
    """All that a rank could use, and words for it. CPU ranks divide one machine."""
    total, sharers = device.total_bytes, options.local_ranks if device.kind == "cpu" else 1
    words = f"{device.name}'s {show_bytes(total or 0)}" + f" over {sharers} ranks" * (sharers > 1)
    return total and total // sharers, words


class Fit:
    """`budget_bytes` is None only for a stated cache on a card of unknown size."""

    def __init__(self, options: Options, sizer: Sizer) -> None:
        self.options, self.sizer, self.device = options, sizer, sizer.device
        self.length = options.max_model_len or sizer.subject.model.max_length  # what is wanted
        self._usual_length = options.max_model_len or min(self.length, USUAL_TOKENS)
        self.wanted = sizer.footprint(self.length)
        self.total_bytes, self._whole = _one_ranks_part(options, self.device)
        self.stated_blocks, self.cache_flag = self._stated_cache()
        self.budget_bytes, self.origin = self._stated_budget()
        if self.wanted.state_bytes:
            self.sizer = sizer.with_states(self._affordable_states())
            self.wanted = self.sizer.footprint(self.length)
        self._is_default = not self.origin
        if self._is_default:
            self.budget_bytes, self.origin = self._modest_budget()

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
        options, device, total, whole = self.options, self.device, self.total_bytes, self._whole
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
        wanted, length, total = self.wanted, self._usual_length, self.total_bytes or 0
        usual = self.sizer.footprint(length).budget_for(
            wanted.blocks_for(max(length, USUAL_TOKENS))
        )
        full = min(wanted.budget_for(wanted.context_blocks), int(CPU_MODEST_SHARE * total))
        budget = min(round_up(max(usual, full), MIB), int(CPU_SHARE * total))
        return budget, f"the default for {self._whole} (see --memory-budget)"

    def _affordable_states(self) -> int:
        """States take STATES_SHARE of what the budget has to spare with the fewest of them."""
        fewest = self.sizer.with_states(0).footprint(self._usual_length)
        needed = fewest.budget_for(self.stated_blocks or fewest.context_blocks)
        spare = (self.budget_bytes or int(CPU_SHARE * (self.total_bytes or 0))) - needed
        count = fewest.limits.rows(Extent.STATES) + int(STATES_SHARE * spare) // fewest.state_bytes
        given = self.options.memory_budget or (self.budget_bytes and self.stated_blocks is None)
        return count if given else min(count, USUAL_STATES)

    def _blocks(self, length: int) -> int:
        budget, blocks = self.budget_bytes, self.stated_blocks
        room = self.sizer.footprint(length).blocks_within(budget) if budget else blocks or 0
        return room if blocks is None else blocks if blocks <= room else 0

    def _capacity(self, length: int) -> int:
        """The longest request that the cache holds, if the context is `length`."""
        tokens = self.sizer.footprint(length).tokens_within(self._blocks(length))
        return max(tokens - self.sizer.heard_tokens, 0)

    def _fits(self, length: int) -> bool:
        return self._capacity(length) >= length

    def context(self) -> int:
        """The stated length or else the longest, if that fits; otherwise zero."""
        if stated := self.options.max_model_len:
            return stated if self._fits(stated) else 0
        return self.longest_context()

    def longest_context(self) -> int:
        """Zero if none fits. A shorter context never leaves less cache: that bounds the search."""
        full, unit = self.length, self.sizer.block_size
        if self._fits(full):
            return full
        low = self._capacity(full) // unit
        high = min(self._capacity(max(low, 1) * unit), full - 1) // unit
        while low < high:  # the cache changes little with the context, so this takes few turns
            tried = (low + high + 1) // 2
            room = self._capacity(tried * unit) // unit
            low, high = (tried, min(high, room)) if room >= tried else (max(low, room), tried - 1)
        return low * unit

    def plan(self, length: int) -> Plan:
        footprint, blocks = self.sizer.footprint(length), self._blocks(length)
        if self.budget_bytes and (self.options.memory_budget or self.stated_blocks is None):
            plan = footprint.plan(self.budget_bytes, blocks, self.origin)
            return self._with_more_matchers(plan) if self._is_default else plan
        return footprint.plan(footprint.budget_for(blocks), blocks, f"from {self.cache_flag}")

    def _with_more_matchers(self, plan: Plan) -> Plan:
        """Within a modest share of the machine, every running sequence may have a grammar."""
        lacking = UNIT_BYTES * plan.blueprint.limits.max_num_seqs - plan.grammar_pool_bytes
        spare = int(CPU_MODEST_SHARE * (self.total_bytes or 0)) - plan.budget_bytes
        more = min(round_up(lacking, MIB), spare // MIB * MIB)
        if more <= 0 or "grammars" not in plan.lines:
            return plan
        line = {"grammars": plan.lines["grammars"] + more}
        return replace(
            plan,
            budget_bytes=plan.budget_bytes + more,
            lines={**plan.lines, **line},
            host_lines={**plan.host_lines, **line},
            grammar_pool_bytes=plan.grammar_pool_bytes + more,
        )
