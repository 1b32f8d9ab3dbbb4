"""From a blueprint to a recording and its arena. The planner and the engine both come this way."""

from msgspec.structs import replace

from brim.engine.messages import Blueprint
from brim.models import AnyModel, build_model, record_model
from brim.ops.adapters import adapt
from brim.ops.arena import Arena, Layout, place
from brim.ops.cpu.layout import CpuLayout
from brim.ops.cuda.layout import CudaLayout
from brim.ops.lanes import split_windows
from brim.ops.recorder import Recording
from brim.ops.sharding import shard


def layout_for(blueprint: Blueprint) -> Layout:
    if blueprint.device == "cuda":
        return CudaLayout(blueprint.dtype, blueprint.kv_cache_dtype)
    return CpuLayout(blueprint.threads, blueprint.kv_cache_dtype)


def model_for(blueprint: Blueprint) -> AnyModel:
    round_head = blueprint.device == "cpu"  # there it is much of what a small model reads a step
    return build_model(blueprint.config, blueprint.quantization, round_head, blueprint.task)


def build(blueprint: Blueprint, model: AnyModel | None = None) -> tuple[Recording, Arena]:
    """One rank's share. `model` is `model_for` a blueprint that differs only in limits or rank."""
    recording = record_model(model or model_for(blueprint), blueprint.limits)
    if blueprint.lanes:
        recording = split_windows(recording)
    if not blueprint.ranks.alone:
        recording = shard(recording, blueprint.ranks)
    if blueprint.max_loras:
        recording = adapt(recording, blueprint.max_loras, blueprint.max_lora_rank)
    return recording, place(recording, layout_for(blueprint))


def distinct_ranks(blueprint: Blueprint) -> list[Blueprint]:
    """No rank needs more than one of these.

    The first shard has the most of everything, but a later one may start inside a group of
    quantized weights, and so hold more scales.
    """
    grouped = "quantization_config" in blueprint.config
    ranks = (rank for rank in blueprint.ranks.team() if grouped or not rank.shard)
    return [replace(blueprint, ranks=rank) for rank in ranks]
