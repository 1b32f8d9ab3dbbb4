"""What a model costs on each of its ranks, at a given context length."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

from brim.cluster.sizes import collective_bytes, host_bytes
from brim.config.options import Options
from brim.engine.build import build, distinct_ranks
from brim.engine.messages import Blueprint
from brim.errors import SetupError
from brim.memory import machine
from brim.memory.admission import front_end_bytes, media_bytes
from brim.memory.device import Device
from brim.memory.plan import GIB, MIB, Plan, pool_bytes
from brim.memory.subject import Subject
from brim.ops.arena import Arena
from brim.ops.buffers import Extent, Limits, ceil_div, round_up
from brim.ops.cpu import layout as cpu
from brim.ops.cuda import layout as cuda
from brim.transfer.bounds import transfer_bytes

# The CPU's `runtime` line. docs/memory.md has the measurements, and tests/memory repeats them.
PROCESSES_BYTES = 140 * MIB  # two interpreters with their libraries and the kernels
DECODERS_BYTES = 48 * MIB  # Pillow and FFmpeg, for a model that sees or hears
TOKENIZER_ENTRY_BYTES = 360
THREAD_BYTES = 256 << 10
BLOCK_RECORD_BYTES = 700  # the pool's, for each block: 625 at the moment that its dicts grow
TABLE_ENTRY_BYTES = 80  # a sequence's own number and key for a block, even a shared one
SEQUENCE_BYTES = 4 << 10  # the scheduler's, for each sequence that runs
STEP_TOKEN_BYTES = 512  # index arrays and results, for each token of a step
# What starting takes besides, while the cache and the front end are still empty.
PARSING_ENTRY_BYTES = 1500  # reading tokenizer.json; this much if it has two merges an entry
COMPILER_BYTES = 240 * MIB  # a child process, which ends before any weight is read
LOADER_BYTES = 32 * MIB  # the piece of a checkpoint that is being packed
# The `grammars` line, besides the matchers' pool.
GRAMMAR_ENTRY_BYTES = 560  # llguidance's tries of the vocabulary, at their peak
GRAMMAR_COMPILER_BYTES = 14 * MIB  # the library in both processes, and one grammar being checked
NIXL_BYTES = 32 * MIB


@dataclass(frozen=True)
class Rank:
    """One rank's lines. Each is charged a whole front end, though several may share one."""

    blueprint: Blueprint
    arena: Arena
    tokenizer_entries: int
    options: Options

    @property
    def starting_bytes(self) -> int:
        """A CPU's peak before it serves. It decides the least budget only for a small model."""
        if self.blueprint.device == "cuda":
            return 0
        loading = max(COMPILER_BYTES, self.arena.size_bytes(0) + LOADER_BYTES)
        return self._runtime_bytes(0) + PARSING_ENTRY_BYTES * self.tokenizer_entries + loading

    def plan(self, budget_bytes: int, blocks: int) -> Plan:
        host = self._host_lines(budget_bytes)
        lines = {
            "weights": self.arena.weights_bytes,
            "workspace": self.arena.workspace_bytes,
            "collectives": collective_bytes(self.blueprint),
            "runtime": self._runtime_bytes(blocks),
            **(host if self.blueprint.device == "cpu" else {}),
        }
        lines = {name: size for name, size in lines.items() if size}
        lines["kv_cache"] = blocks * self.arena.block_bytes
        return Plan(budget_bytes, lines, blocks, self.blueprint, host)

    def total_bytes(self, budget_bytes: int, blocks: int) -> int:
        return sum(self.plan(budget_bytes, blocks).lines.values())

    def blocks_within(self, budget_bytes: int) -> int:
        if budget_bytes < self.starting_bytes:
            return 0
        fixed = self.total_bytes(budget_bytes, 0)
        return max(budget_bytes - fixed, 0) // (self.total_bytes(budget_bytes, 1) - fixed)

    def _host_lines(self, budget_bytes: int) -> dict[str, int]:
        limits, entries = self.blueprint.limits, self.tokenizer_entries
        front_end = front_end_bytes(budget_bytes, limits.max_model_len)
        grammars = GRAMMAR_COMPILER_BYTES + GRAMMAR_ENTRY_BYTES * entries + pool_bytes(front_end)
        return {
            "front_end": front_end,
            "media": media_bytes(budget_bytes, pictures=True) if limits.max_media_tokens else 0,
            "grammars": grammars if entries else 0,
            "transfer": self._transfer_bytes(),
        }

    def _transfer_bytes(self) -> int:
        if (settings := self.options.kv_transfer_config) is None:
            return 0
        team, on_gpu = len(self.blueprint.ranks.team()), self.blueprint.device == "cuda"
        nixl = NIXL_BYTES * (settings.kv_connector_extra_config.transport == "nixl")
        return transfer_bytes(self.arena.block_bytes, team, on_gpu) + nixl

    def _runtime_bytes(self, blocks: int) -> int:
        if self.blueprint.device == "cuda":
            return cuda.RUNTIME_BYTES
        limits = self.blueprint.limits
        return (
            PROCESSES_BYTES
            + host_bytes(self.options.on_ray, self.options.data_parallel_mode == "multi_port")
            + DECODERS_BYTES * bool(limits.max_media_tokens)
            + TOKENIZER_ENTRY_BYTES * self.tokenizer_entries
            + THREAD_BYTES * self.blueprint.threads
            + (SEQUENCE_BYTES + limits.vocab_size // 8) * limits.max_num_seqs  # and its mask
            + TABLE_ENTRY_BYTES * limits.rows(Extent.BLOCKS)
            + STEP_TOKEN_BYTES * limits.max_num_batched_tokens
            + BLOCK_RECORD_BYTES * blocks
        )


@dataclass(frozen=True)
class Footprint:
    """Every rank has the same budget and the same number of blocks, so the fullest decides."""

    ranks: tuple[Rank, ...]  # one of each kind

    @property
    def limits(self) -> Limits:
        return self.ranks[0].blueprint.limits

    @property
    def block_bytes(self) -> int:
        return max(rank.arena.block_bytes for rank in self.ranks)

    @property
    def starting_bytes(self) -> int:
        return max(rank.starting_bytes for rank in self.ranks)

    @property
    def context_blocks(self) -> int:
        """The smallest cache that serves: one request of the full length."""
        return self.blocks_for(self.limits.max_model_len)

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.limits.block_size)

    def blocks_within(self, budget_bytes: int) -> int:
        return min(rank.blocks_within(budget_bytes) for rank in self.ranks)

    def budget_for(self, blocks: int) -> int:
        """The least that holds so many. The host's lines grow with the budget, but more slowly."""
        budget = self.starting_bytes
        while (needed := max(rank.total_bytes(budget, blocks) for rank in self.ranks)) > budget:
            budget = needed
        return budget

    def plan(self, budget_bytes: int, blocks: int, origin: str) -> Plan:
        fullest = max(self.ranks, key=lambda rank: rank.total_bytes(budget_bytes, blocks))
        return replace(fullest.plan(budget_bytes, blocks), origin=origin)


class Sizer:
    """Footprints under one set of options, whatever they say of the budget."""

    def __init__(self, options: Options, subject: Subject, device: Device) -> None:
        self.subject, self.device = subject, device
        self.footprint = cache(partial(_measure, options, subject, device))

    def under(self, options: Options) -> "Sizer":
        pictures = self.subject.picture_tokens * options.takes_pictures
        return Sizer(options, replace(self.subject, picture_tokens=pictures), self.device)


def _measure(options: Options, subject: Subject, device: Device, length: int) -> Footprint:
    """Fills in the device's defaults, records the model and lays it out."""
    config, vocab_size, tower = subject.config, subject.model.vocab_size, subject.model.tower
    on_cpu = device.kind == "cpu"
    layout = cpu if on_cpu else cuda
    large = (device.total_bytes or 0) >= 70 * GIB
    sequences = options.max_num_seqs or (128 if on_cpu else 1024 if large else 256)
    usual_tokens = max(layout.DEFAULT_BATCHED_TOKENS, sequences)
    wanted_logprobs = vocab_size if options.max_logprobs < 0 else options.max_logprobs
    limits = Limits(
        max_num_batched_tokens=min(
            options.max_num_batched_tokens or usual_tokens, sequences * length
        ),
        max_num_seqs=sequences,
        max_model_len=length,
        max_logprobs=min(wanted_logprobs, vocab_size),
        block_size=round_up(options.block_size or 1, layout.BLOCK_UNIT),
        tile_rows=layout.TILE_ROWS,
        vocab_size=vocab_size,
        max_media_tokens=min(subject.picture_tokens, length),
        patches_per_token=tower.patching.merge**2 if tower else 1,
    )
    threads = max(machine.usable_threads() // options.local_ranks, 1)
    blueprint = Blueprint(
        config,
        limits,
        device.kind,
        dtype=_dtype(options, config, on_cpu),
        quantization=options.quantization,
        kv_cache_dtype="fp8" if options.kv_cache_dtype == "fp8_e5m2" else options.kv_cache_dtype,
        threads=(options.threads or threads) if on_cpu else 1,
        ranks=options.ranks,
    )
    entries = 0 if options.skip_tokenizer_init else vocab_size
    return Footprint(
        tuple(Rank(each, build(each)[1], entries, options) for each in distinct_ranks(blueprint))
    )


def _dtype(
    options: Options, config: dict[str, Any], on_cpu: bool
) -> Literal["bfloat16", "float16", "float32"]:
    if options.dtype == "float32" and on_cpu:
        raise SetupError(
            "--dtype float32: on a CPU brim holds weights as 16-bit integers, with float32 "
            "activations. That is closer to float32 than either half type, but it is not float32. "
            "Leave out --dtype to accept it."
        )
    if options.dtype != "auto":
        return options.dtype
    stored = config.get("dtype") or config.get("torch_dtype")
    return "float16" if stored == "float16" else "bfloat16"
