"""From a blueprint to a recording and its arena. The planner and the engine both come this way."""

from brim.engine.messages import Blueprint
from brim.models import build_model
from brim.ops.arena import Arena, Layout, place
from brim.ops.cpu.layout import CpuLayout
from brim.ops.cuda.layout import CudaLayout
from brim.ops.recorder import Recording, record


def layout_for(blueprint: Blueprint) -> Layout:
    if blueprint.device == "cuda":
        return CudaLayout(blueprint.dtype, blueprint.kv_cache_dtype)
    return CpuLayout(blueprint.threads, blueprint.kv_cache_dtype)


def build(blueprint: Blueprint) -> tuple[Recording, Arena]:
    round_head = blueprint.device == "cpu"  # there it is much of what a small model reads a step
    model = build_model(blueprint.config, blueprint.quantization, round_head)
    recording = record(model, blueprint.limits)
    return recording, place(recording, layout_for(blueprint))
