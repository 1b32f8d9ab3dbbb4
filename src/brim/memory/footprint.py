"""What a model costs on each of its ranks, at a given context length."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

from brim.cluster.sizes import collective_bytes, host_bytes
from brim.config.harmony import uses_harmony
from brim.config.options import Options
from brim.engine.blocks import most_blocks
from brim.engine.build import speculation_bytes
from brim.engine.messages import Blueprint
from brim.memory.admission import MIB, front_end_bytes, media_bytes
from brim.memory.plan import Plan
from brim.ops.arena import Arena
from brim.ops.buffers import Buffer, Extent, Limits
from brim.ops.cuda import layout as cuda
from brim.ops.recorder import Recording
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
GRAMMAR_COMPILER_BYTES = 36 * MIB  # the library in three processes, and a grammar compiling in two
HARMONY_BYTES = 128 * MIB  # 77 for the library and its vocabulary; the rest to encode instructions
NIXL_BYTES = 32 * MIB


def _grammar_pool_bytes(front_end_bytes: int) -> int:
    return front_end_bytes // 4


@dataclass(frozen=True)
class Rank:
    """One rank's lines. Each is charged a whole front end, though several may share one."""

    blueprint: Blueprint
    recording: Recording
    arena: Arena
    options: Options

    @property
    def tokenizer_entries(self) -> int:
        return 0 if self.options.skip_tokenizer_init else self.blueprint.limits.vocab_size

    @property
    def takes_media(self) -> bool:
        return bool(self.blueprint.limits.max_media_tokens) or self.blueprint.task == "transcribe"

    @cached_property
    def states_bytes(self) -> int:
        """The part of the arena's workspace that recurrent layers keep from step to step."""
        return sum(
            tensors["values"].tensor.size_bytes
            for owner, tensors in self.arena.places.items()
            if isinstance(owner, Buffer) and owner.rows is Extent.STATES
        )

    @cached_property
    def _speculation_bytes(self) -> tuple[int, int]:
        """Among the arena's weights, and on the host."""
        return speculation_bytes(self.blueprint, self.recording, self.arena)

    @property
    def starting_bytes(self) -> int:
        """A CPU's peak before it serves. It decides the least budget only for a small model."""
        if self.blueprint.device == "cuda":
            return 0
        loading = max(COMPILER_BYTES, self.arena.size_bytes(0) + LOADER_BYTES)
        return self._runtime_bytes(0) + PARSING_ENTRY_BYTES * self.tokenizer_entries + loading

    def plan(self, budget_bytes: int, blocks: int) -> Plan:
        host, head_bytes = self._host_lines(budget_bytes), self._speculation_bytes[0]
        lines = {
            "weights": self.arena.weights_bytes - head_bytes,
            "workspace": self.arena.workspace_bytes - self.states_bytes,
            "states": self.states_bytes,
            "collectives": collective_bytes(self.blueprint),
            "runtime": self._runtime_bytes(blocks),
            **(host if self.blueprint.device == "cpu" else {}),
        }
        lines["speculation"] = lines.get("speculation", 0) + head_bytes
        lines = {name: size for name, size in lines.items() if size}
        lines["kv_cache"] = blocks * self.arena.block_bytes
        pool = _grammar_pool_bytes(host["front_end"])
        return Plan(budget_bytes, lines, blocks, self.blueprint, host, pool)

    def total_bytes(self, budget_bytes: int, blocks: int) -> int:
        return sum(self.plan(budget_bytes, blocks).lines.values())

    def blocks_within(self, budget_bytes: int) -> int:
        if budget_bytes < self.starting_bytes:
            return 0
        fixed = self.total_bytes(budget_bytes, 0)
        return max(budget_bytes - fixed, 0) // (self.total_bytes(budget_bytes, 1) - fixed)

    def _host_lines(self, budget_bytes: int) -> dict[str, int]:
        limits, entries = self.blueprint.limits, self.tokenizer_entries
        own_port = self.options.data_parallel_mode == "multi_port"
        seats = limits.max_num_seqs * (1 if own_port else len(self.options.local_replicas))
        pools = self.blueprint.task in ("embed", "classify")
        front_end = front_end_bytes(budget_bytes, limits.max_model_len, seats, pools)
        grammars = (
            GRAMMAR_COMPILER_BYTES + GRAMMAR_ENTRY_BYTES * entries + _grammar_pool_bytes(front_end)
        )
        recording_bytes = self.options.max_audio_clip_filesize_mb * MIB
        media = media_bytes(budget_bytes, bool(limits.max_media_tokens), recording_bytes)
        return {
            "front_end": front_end,
            "media": media if self.takes_media else 0,
            "grammars": grammars if entries and self.blueprint.task == "generate" else 0,
            "harmony": HARMONY_BYTES * uses_harmony(self.options, self.blueprint.config),
            "speculation": self._speculation_bytes[1],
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
            + DECODERS_BYTES * self.takes_media
            + TOKENIZER_ENTRY_BYTES * self.tokenizer_entries
            + THREAD_BYTES * self.blueprint.threads
            + (SEQUENCE_BYTES + limits.vocab_size // 8) * limits.max_num_seqs  # and its mask
            + TABLE_ENTRY_BYTES * limits.rows(Extent.BLOCKS) * (1 + len(self.recording.lanes))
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
    def state_bytes(self) -> int:
        """Of one sequence or snapshot."""
        return max(rank.states_bytes for rank in self.ranks) // self.limits.rows(Extent.STATES)

    @property
    def context_blocks(self) -> int:
        """The smallest cache that serves: one request of the full length."""
        return self.blocks_for(self.limits.max_model_len)

    def blocks_for(self, tokens: int) -> int:
        return max(most_blocks(rank.recording, tokens) for rank in self.ranks)

    def tokens_within(self, blocks: int) -> int:
        """The longest sequence, of a whole number of blocks, that so many can serve."""
        lengths = range(0, (blocks + 1) * self.limits.block_size, self.limits.block_size)
        return lengths[bisect_right(lengths, blocks, lo=1, key=self.blocks_for) - 1]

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
        return replace(
            fullest.plan(budget_bytes, blocks), origin=origin, request_blocks=self.context_blocks
        )
