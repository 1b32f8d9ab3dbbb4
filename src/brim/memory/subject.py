"""What a plan needs to know of a checkpoint, from its small JSON files alone."""

from collections.abc import Callable
from dataclasses import dataclass

from brim.config.declare import Json
from brim.config.options import Options
from brim.errors import SetupError
from brim.models import AnyModel, build_model, native_task
from brim.models.architectures import Task
from brim.ops.encoder import Patching

Read = Callable[[str], Json | None]  # one of the checkpoint's files, if it has one of that name

USUAL_PICTURE_TOKENS = 16384  # what Qwen's published checkpoints allow
USUAL_SOFT_TOKENS = 280  # Gemma 4's default


@dataclass(frozen=True)
class Subject:
    config: Json  # after overrides
    task: Task
    model: AnyModel
    picture_tokens: int  # the most that the encoder takes at once; zero if it is left out


def study(options: Options, config: Json, read: Read) -> Subject:
    old = {"rope_scaling": options.rope_scaling, "rope_theta": options.rope_theta}
    changes = {key: value for key, value in old.items() if value not in (None, {})}
    config = _overridden(config, changes | options.hf_overrides)
    task = _task(options, native_task(config), read)
    if options.kv_transfer_config and task != "generate":
        raise SetupError(f"--kv-transfer-config is for generating, and this model would {task}.")
    model = build_model(config, options.quantization, task=task)
    tower = model.tower if options.takes_pictures else None
    tokens = _picture_tokens(options, config, tower.patching, read) if tower else 0
    return Subject(config, task, model, tokens)


def _task(options: Options, native: Task, read: Read) -> Task:
    if options.task != "auto":
        return options.task
    if options.convert == "embed" or options.convert == "classify":
        return options.convert
    if options.runner == "generate":
        return "transcribe" if native == "transcribe" else "generate"
    if options.runner == "pooling":
        return "classify" if native == "classify" else "embed"
    if native == "generate" and options.convert == "auto" and read("1_Pooling/config.json"):
        return "embed"  # sentence-transformers saved it
    return native


def _overridden(config: Json, changes: Json) -> Json:
    """A part such as `vision_config` is edited, not replaced. `text_config` gets every change."""
    parts = {key for key in ("text_config", "vision_config") if isinstance(config.get(key), dict)}
    plain = {key: value for key, value in changes.items() if key not in parts}
    edited = config | plain
    if "rope_theta" in plain and isinstance(nested := edited.get("rope_parameters"), dict):
        # Newer files keep theta there, where it would beat the override.
        edited["rope_parameters"] = nested | {"rope_theta": plain["rope_theta"]}
    for part in parts:
        if not isinstance(own := changes.get(part, {}), dict):
            raise SetupError(f"--hf-overrides: {part} must be an object.")
        shared = plain if part == "text_config" else {}
        edited[part] = _overridden(config[part], shared | own)
    return edited


def _picture_tokens(options: Options, config: Json, patching: Patching, read: Read) -> int:
    token_pixels = (patching.size * patching.merge) ** 2
    asked, model_type = options.mm_processor_kwargs, config.get("model_type", "")
    if objection := asked.objection(model_type):
        raise SetupError(f"--mm-processor-kwargs: {objection}")
    if model_type == "idefics3":
        return int(config["vision_config"].get("image_size", 224) ** 2 // token_pixels)
    if asked.max_soft_tokens:
        return asked.max_soft_tokens
    if pixels := asked.max_pixels or asked.size.longest_edge:
        return max(pixels // token_pixels, 1)
    nested = (read("processor_config.json") or {}).get("image_processor")
    match nested or read("preprocessor_config.json"):
        case {"max_soft_tokens": int(tokens)}:
            return max(tokens, 1)
        case {"max_pixels": int(pixels)} | {"size": {"longest_edge": int(pixels)}}:
            return max(pixels // token_pixels, 1)
    return USUAL_SOFT_TOKENS if model_type.startswith("gemma4") else USUAL_PICTURE_TOKENS
