"""What one model costs on one device, at a given context length."""

from dataclasses import dataclass
from typing import Any, Literal

from brim.config.options import Options
from brim.engine.build import build
from brim.engine.messages import Blueprint
from brim.errors import SetupError
from brim.memory import machine
from brim.memory.admission import front_end_bytes, media_bytes
from brim.memory.device import Device
from brim.memory.plan import GIB, MIB, Plan
from brim.memory.subject import Subject
from brim.ops.arena import Arena
from brim.ops.buffers import Extent, Limits, ceil_div, round_up
from brim.ops.cpu import layout as cpu
from brim.ops.cuda import layout as cuda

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


@dataclass(frozen=True)
class Footprint:
    blueprint: Blueprint
    arena: Arena
    tokenizer_entries: int

    @property
    def starting_bytes(self) -> int:
        """A CPU's peak before it serves. It decides the least budget only for a small model."""
        if self.blueprint.device == "cuda":
            return 0
        loading = max(COMPILER_BYTES, self.arena.size_bytes(0) + LOADER_BYTES)
        return self._runtime_bytes(0) + PARSING_ENTRY_BYTES * self.tokenizer_entries + loading

    @property
    def context_blocks(self) -> int:
        """The smallest cache that serves: one request of the full length."""
        return self.blocks_for(self.blueprint.limits.max_model_len)

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.blueprint.limits.block_size)

    def plan(self, budget_bytes: int, blocks: int, origin: str = "") -> Plan:
        limits = self.blueprint.limits
        front_end = front_end_bytes(budget_bytes, limits.max_model_len)
        media = media_bytes(budget_bytes, pictures=True) if limits.max_media_tokens else 0
        on_host = {"front_end": front_end, "media": media}
        lines = {
            "weights": self.arena.weights_bytes,
            "workspace": self.arena.workspace_bytes,
            "runtime": self._runtime_bytes(blocks),
            **({k: v for k, v in on_host.items() if v} if self.blueprint.device == "cpu" else {}),
            "kv_cache": blocks * self.arena.block_bytes,
        }
        return Plan(budget_bytes, lines, blocks, self.blueprint, front_end, media, origin)

    def blocks_within(self, budget_bytes: int) -> int:
        if budget_bytes < self.starting_bytes:
            return 0
        fixed = self._total_bytes(budget_bytes, 0)
        return max(budget_bytes - fixed, 0) // (self._total_bytes(budget_bytes, 1) - fixed)

    def budget_for(self, blocks: int) -> int:
        """The least that holds so many. The front end grows with the budget, but more slowly."""
        budget = self.starting_bytes
        while (needed := self._total_bytes(budget, blocks)) > budget:
            budget = needed
        return budget

    def _total_bytes(self, budget_bytes: int, blocks: int) -> int:
        return sum(self.plan(budget_bytes, blocks).lines.values())

    def _runtime_bytes(self, blocks: int) -> int:
        if self.blueprint.device == "cuda":
            return cuda.RUNTIME_BYTES
        limits = self.blueprint.limits
        return (
            PROCESSES_BYTES
            + DECODERS_BYTES * bool(limits.max_media_tokens)
            + TOKENIZER_ENTRY_BYTES * self.tokenizer_entries
            + THREAD_BYTES * self.blueprint.threads
            + (SEQUENCE_BYTES + limits.vocab_size // 8) * limits.max_num_seqs  # and its mask
            + TABLE_ENTRY_BYTES * limits.rows(Extent.BLOCKS)
            + STEP_TOKEN_BYTES * limits.max_num_batched_tokens
            + BLOCK_RECORD_BYTES * blocks
        )


def measure(options: Options, subject: Subject, device: Device, length: int) -> Footprint:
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
    blueprint = Blueprint(
        config,
        limits,
        device.kind,
        dtype=_dtype(options, config, on_cpu),
        quantization=options.quantization,
        kv_cache_dtype="fp8" if options.kv_cache_dtype == "fp8_e5m2" else options.kv_cache_dtype,
        threads=(options.threads or machine.usable_threads()) if on_cpu else 1,
    )
    return Footprint(
        blueprint, build(blueprint)[1], 0 if options.skip_tokenizer_init else vocab_size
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
