"""The options for what a model is asked to do beyond plain text."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from brim.config.declare import Json, Positive, option


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """Embeddings, speech and adapters"""

    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "Whether the model generates or pools. `auto` follows the checkpoint."
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "`embed` makes an embedder of a generating model."
    )
    task: Literal["auto", "generate", "embed", "classify", "transcribe"] = option(
        "auto",
        "The old spelling of those two.",
        means={"embedding": "embed", "score": "classify", "transcription": "transcribe"},
    )
    pooler_config: Json = option(
        {}, "Settings that replace the checkpoint's pooling files.", "--override-pooler-config"
    )
    max_audio_clip_filesize_mb: Positive = option(
        25, "The largest recording, in MiB.", env="VLLM_MAX_AUDIO_CLIP_FILESIZE_MB"
    )
    enable_lora: bool = option(False, "Plan slots for LoRA adapters.")
    lora_modules: tuple[str, ...] = option(
        (), "Adapters to serve, each `name=path` or JSON with `name` and `path`."
    )
    max_loras: Annotated[int, Meta(ge=1, le=256)] = option(1, "The most adapters in one step.")
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] = option(16, "The largest rank of one.")
    allow_runtime_lora_updating: bool = option(
        False, "Load and unload adapters while serving.", env="VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    )
