"""From a blueprint to a recording and its arena. The planner and the engine both come this way."""

from collections.abc import Iterable

from msgspec.structs import replace

from brim.engine.messages import Blueprint
from brim.errors import SetupError
from brim.models import AnyModel, build_model, record_model
from brim.models.mtp import with_predictor
from brim.ops.adapters import adapt
from brim.ops.arena import Arena, Layout, place
from brim.ops.buffers import Extent, ceil_div
from brim.ops.cpu.layout import CpuLayout
from brim.ops.cuda.layout import CudaLayout
from brim.ops.lanes import split_windows
from brim.ops.opset import operands
from brim.ops.parameters import Parameter
from brim.ops.program import Program
from brim.ops.recorder import Recording
from brim.ops.sharding import shard
from brim.ops.tail import narrow_tail

_MATCH_BYTES = 1 << 10
_SEARCH_TOKEN_BYTES = 40  # a lookup's arrays, if every token matches


def layout_for(blueprint: Blueprint) -> Layout:
    if blueprint.device == "cuda":
        return CudaLayout(blueprint.dtype, blueprint.kv_cache_dtype)
    return CpuLayout(blueprint.threads, blueprint.kv_cache_dtype)


def model_for(blueprint: Blueprint) -> AnyModel:
    round_head = blueprint.device == "cpu"  # there it is much of what a small model reads a step
    return build_model(blueprint.config, blueprint.quantization, round_head, blueprint.task)


def build(blueprint: Blueprint, model: AnyModel | None = None) -> tuple[Recording, Arena]:
    """One rank's share. `model` is `model_for` a blueprint that differs only in limits or rank."""
    model = model or model_for(blueprint)
    recording = record_model(model, blueprint.limits)
    if blueprint.speculation and recording.vectors:
        raise SetupError(
            f"--speculative-config is for generating, and this model would {blueprint.task}."
        )
    if blueprint.speculation and blueprint.speculation.method == "mtp":
        if blueprint.ranks.stages > 1:
            raise SetupError(
                "--speculative-config: mtp cannot go with --pipeline-parallel-size. Use "
                '--tensor-parallel-size, or "method": "ngram".'
            )
        recording = with_predictor(recording, model, blueprint.config)
    recording = split_windows(recording)
    if not blueprint.ranks.alone:
        recording = shard(recording, blueprint.ranks)
    if blueprint.max_loras:
        recording = adapt(recording, blueprint.max_loras, blueprint.max_lora_rank)
    # A predictor reads every row, a pipeline would wait for its other stages, and neither BERT nor
    # Whisper has rows to spare.
    if not (
        recording.predictor or blueprint.ranks.stages > 1 or recording.kinds or recording.listener
    ):
        recording = narrow_tail(recording)
    return recording, place(recording, layout_for(blueprint))


def speculation_bytes(blueprint: Blueprint, recording: Recording, arena: Arena) -> tuple[int, int]:
    """The weights that only drafting reads, and the most that it holds on the host."""
    if not blueprint.speculation:
        return 0, 0
    limits, head = recording.limits, recording.predictor.programs if recording.predictor else ()
    own = _parameters(head) - _parameters((recording.body, recording.head))
    weights = sum(place.tensor.size_bytes for each in own for place in arena.places[each].values())
    masks = blueprint.ranks.stages * limits.rows(Extent.OUTPUTS) * ceil_div(limits.vocab_size, 8)
    matches = _MATCH_BYTES * limits.max_num_seqs + _SEARCH_TOKEN_BYTES * limits.max_model_len
    return weights, masks + matches


def _parameters(programs: Iterable[Program]) -> set[Parameter]:
    used = (x for program in programs for op in program.ops for x in operands(op))
    return {x for x in used if isinstance(x, Parameter)}


def distinct_ranks(blueprint: Blueprint) -> list[Blueprint]:
    """No rank needs more than one of these.

    The first shard has the most of everything, but a later one may start inside a group of
    quantized weights, and so hold more scales.
    """
    grouped = "quantization_config" in blueprint.config
    ranks = (rank for rank in blueprint.ranks.team() if grouped or not rank.shard)
    return [replace(blueprint, ranks=rank) for rank in ranks]
