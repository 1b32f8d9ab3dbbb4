"""Rotary positions: each kind of scaling comes down to frequencies, a gain and a length."""

import math
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from brim.errors import SetupError
from brim.models.settings import Settings
from brim.ops.buffers import Batch, Buffer
from brim.ops.parameters import Constant
from brim.ops.program import Ops
from brim.weights.fields import Count, Positive, Size, read_fields


@dataclass(frozen=True)
class Rope:
    frequencies: Constant
    scale: float
    max_length: int
    score_scale: float  # DeepSeek's YaRN also sharpens attention as a whole
    axes: Constant | None  # which of time, row and column turns each pair

    def angles(self, ops: Ops, batch: Batch) -> Buffer:
        axes = self.axes if batch.positions.width > 1 else None
        return ops.angles(batch.positions, self.frequencies, self.scale, axes)


class _Fields(Struct, frozen=True):
    original_max_position_embeddings: Size
    rope_type: str = "default"
    rope_theta: Annotated[float, Meta(gt=1, lt=1e30)] = 10_000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Annotated[float, Meta(ge=1, lt=2**31)] | None = None
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: Annotated[float, Meta(ge=0, lt=1e6)] = 0.0
    mrope_section: tuple[Count, Count, Count] | None = None


def _fields(settings: Settings) -> _Fields:
    """Later layers win, so an old-style override of a new-style file keeps the file's theta."""
    layers = (
        {
            "rope_theta": settings.rope_theta,
            "partial_rotary_factor": settings.partial_rotary_factor,
            "original_max_position_embeddings": settings.max_position_embeddings,
        },
        settings.rope_parameters or {},
        settings.rope_scaling or {},
        {"original_max_position_embeddings": settings.original_max_position_embeddings},
    )
    values: dict[str, object] = {}
    for layer in layers:
        named = {"rope_type": layer.get("type")} | layer
        values |= {name: value for name, value in named.items() if value is not None}
    if any(isinstance(value, dict) for value in values.values()):
        raise SetupError("rope_parameters that differ by layer type are not supported.")
    return read_fields(values, _Fields, "the RoPE parameters in config.json")


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 0.001), 0.0), 1.0)


def _llama3_shares(rope: _Fields, frequencies: list[float]) -> list[float]:
    turns = (f * rope.original_max_position_embeddings / math.tau for f in frequencies)
    return [1 - _ramp(count, rope.low_freq_factor, rope.high_freq_factor) for count in turns]


def _yarn_shares(rope: _Fields, pairs: int) -> list[float]:
    # The pairs that turn `beta` times over the original context bound the ramp.
    low, high = (
        pairs * math.log(rope.original_max_position_embeddings / math.tau / beta, rope.rope_theta)
        for beta in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    return [_ramp(pair, max(low, 0), min(high, 2 * pairs - 1)) for pair in range(pairs)]


def _yarn_scale(rope: _Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth


def _axes(section: tuple[int, ...], pairs: int, interleaved: bool) -> Constant:
    if interleaved:
        return Constant(tuple(i % 3 if i < 3 * section[i % 3] else 0 for i in range(pairs)))
    if sum(section) != pairs:
        raise SetupError(f"mrope_section {list(section)} must add up to half a head, {pairs}.")
    return Constant(tuple(axis for axis, count in enumerate(section) for _ in range(count)))


def read_rope(settings: Settings) -> Rope:
    rope, pairs = _fields(settings), settings.rotated_size // 2
    rotated_pairs = int(pairs * rope.partial_rotary_factor)
    if settings.partial_rope and rotated_pairs:
        pairs = rotated_pairs
    elif rotated_pairs < pairs and rope.rope_type != "proportional":
        raise SetupError(f"partial_rotary_factor {rope.partial_rotary_factor} is not supported.")
    if rope.rope_type in ("linear", "llama3") and rope.factor is None:
        raise SetupError(f"RoPE scaling of type {rope.rope_type!r} needs a `factor`.")

    frequencies = [rope.rope_theta ** (-pair / pairs) for pair in range(pairs)]
    length, scale = settings.max_position_embeddings, 1.0
    factor = rope.factor or length / rope.original_max_position_embeddings
    match rope.rope_type:  # a pair's share is how much of it is slowed by the factor
        case "default" | "mrope":
            shares = [0.0] * pairs
        case "proportional":  # the slower pairs stand still
            frequencies[rotated_pairs:] = [0.0] * (pairs - rotated_pairs)
            shares, factor = [1.0] * pairs, rope.factor or 1
        case "linear":
            shares, length = [1.0] * pairs, int(length * factor)
        case "llama3":
            shares = _llama3_shares(rope, frequencies)
        case "yarn":
            shares, scale = _yarn_shares(rope, pairs), _yarn_scale(rope, factor)
            length = round(rope.original_max_position_embeddings * factor)
        case other:
            raise SetupError(
                f"RoPE scaling of type {other!r} is not supported. Supported: linear, llama3, yarn."
            )
    slowed = (
        f * (1 - share + share / factor) for f, share in zip(frequencies, shares, strict=True)
    )
    sharpening = 1 + 0.1 * rope.mscale_all_dim * math.log(max(factor, 1)) if any(shares) else 1
    section, layout = rope.mrope_section or settings.mrope_section, settings.multimodal_rope
    axes = _axes(section, pairs, layout == "interleaved") if layout else None
    return Rope(Constant(tuple(slowed)), scale, length, sharpening**2, axes)
