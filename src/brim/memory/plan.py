"""A plan: the budget, the lines that it is divided into, and how they are shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from brim.engine.messages import Blueprint
from brim.memory.admission import GIB, MIB
from brim.ops.buffers import round_up

_LABELS = {"front_end": "front end", "kv_cache": "KV cache"}
_BAR_WIDTH = 30


def show_bytes(count: int) -> str:
    if count >= 2 * GIB:
        return f"{count / GIB:,.2f} GiB"
    if count >= MIB:
        return f"{count / MIB:,.1f} MiB".replace(".0 ", " ")
    if count >= 10_000:
        return f"{count / 1024:,.0f} KiB"
    return f"{count:,} bytes"


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    lines: Mapping[str, int]  # bytes on the device. They add up to at most the budget
    blocks: int
    blueprint: Blueprint
    host_lines: Mapping[str, int]  # among the lines on a CPU; beside a GPU, bounds on host memory
    grammar_pool_bytes: int  # of the `grammars` line, for the matchers of running sequences
    origin: str = ""  # where the budget came from
    notes: tuple[str, ...] = ()  # what was decided for the user
    request_blocks: int = 1  # the most that a request of the full length holds
    heard_tokens: int = 0  # of the engine's context, those that hold a speech model's audio
    tied: bool = False  # whether the embeddings are also the output head

    @property
    def max_model_len(self) -> int:
        return self.blueprint.limits.max_model_len - self.heard_tokens

    @property
    def front_end_bytes(self) -> int:
        return self.host_lines["front_end"]

    @property
    def media_bytes(self) -> int:
        return self.host_lines["media"]

    @property
    def kv_tokens(self) -> int:
        """In requests of the full length, since layers with a window keep only that much."""
        limits = self.blueprint.limits
        return (
            self.blocks * round_up(limits.max_model_len, limits.block_size) // self.request_blocks
        )

    @property
    def ranks(self) -> int:
        return self.blueprint.ranks.replicas * len(self.blueprint.ranks.team())

    def as_json(self) -> dict[str, Any]:
        limits = self.blueprint.limits
        return {
            "budget_bytes": self.budget_bytes,
            "lines": dict(self.lines),
            "kv_tokens": self.kv_tokens,
            "device": self.blueprint.device,
            "task": self.blueprint.task,
            "ranks": self.ranks,
            "host_lines": dict(self.host_lines),
            "max_media_tokens": limits.max_media_tokens,
            "blocks": self.blocks,
            "block_size": limits.block_size,
            "max_model_len": self.max_model_len,
            "max_num_seqs": limits.max_num_seqs,
            "max_num_batched_tokens": limits.max_num_batched_tokens,
        }

    def table(self, fits: bool = True) -> str:
        """Each line's bar starts where the last one ended, so together they span the budget."""
        blueprint, length = self.blueprint, self.blueprint.limits.max_model_len
        threads = f"CPU, {blueprint.threads} thread{'s' * (blueprint.threads > 1)}"
        device = threads if blueprint.device == "cpu" else f"GPU, {blueprint.dtype}"
        rows = [f"Memory plan ({device}): {show_bytes(self.budget_bytes)}, {self.origin}"]
        span, before = max(self.budget_bytes, sum(self.lines.values())), 0
        for name, size in self.lines.items():
            start = min(round(before / span * _BAR_WIDTH), _BAR_WIDTH - 1)
            before += size
            width = max(round(before / span * _BAR_WIDTH) - start, 1)
            bar = ("." * start + "#" * width).ljust(_BAR_WIDTH, ".")
            share = size / self.budget_bytes
            rows.append(
                f"  {_LABELS.get(name, name):<12}{show_bytes(size):>12}  {bar} {share:4.0%}"
            )
        if fits:
            rows.append(
                f"  The cache holds {self.kv_tokens:,} tokens: {self.kv_tokens / length:,.1f} "
                f"requests of the full {self.max_model_len:,}."
            )
        if fits and "states" in self.lines:
            limits = blueprint.limits
            rows.append(
                f"  States are kept for {limits.max_num_seqs:,} running sequences and "
                f"{limits.snapshots:,} cached prefixes."
            )
        if self.ranks > 1:
            replicas = blueprint.ranks.replicas
            caches = f", and each of the {replicas} replicas this cache" * (replicas > 1)
            rows.append(
                f"  This is the fullest of {self.ranks} ranks. Each has this budget{caches}."
            )
        if largest := blueprint.limits.max_media_tokens:
            rows.append(f"  The encoder takes a picture or tile of up to {largest:,} tokens.")
        if "front_end" not in self.lines:
            host = show_bytes(sum(self.host_lines.values()))
            rows.append(f"  Requests may hold {host} of host memory.")
        return "\n".join(rows)
