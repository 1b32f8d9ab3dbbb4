"""The classes that config.json may name, each a kind of network and a task."""

from typing import Any, Literal, NamedTuple, TypeAlias

from msgspec import Struct

from brim.errors import SetupError
from brim.weights.fields import read_fields

Task: TypeAlias = Literal["generate", "embed", "classify", "transcribe"]


class Architecture(NamedTuple):
    name: str
    model_type: str
    task: Task


_DECODERS = {
    "DeepseekV2": "deepseek_v2",
    "DeepseekV3": "deepseek_v3",
    "Gemma3": "gemma3",
    "Gemma4": "gemma4",
    "Glm4Moe": "glm4_moe",
    "GptOss": "gpt_oss",
    "Granite": "granite",
    "GraniteMoe": "granitemoe",
    "Llama": "llama",
    "Ministral": "ministral",
    "Mistral": "mistral",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3Moe": "qwen3_moe",
    "Qwen3_5": "qwen3_5",
    "Qwen3_5Moe": "qwen3_5_moe",
}
_ENCODERS = {"Bert": "bert", "Roberta": "roberta", "XLMRoberta": "xlm-roberta"}
_VISION = {
    "Idefics3": "idefics3",
    "Qwen2VL": "qwen2_vl",
    "Qwen2_5_VL": "qwen2_5_vl",
    "Qwen3VL": "qwen3_vl",
    "Qwen3VLMoe": "qwen3_vl_moe",
} | {name: _DECODERS[name] for name in ("Gemma3", "Gemma4", "Qwen3_5", "Qwen3_5Moe")}
_HEADS: tuple[tuple[dict[str, str], str, Task], ...] = (
    (_DECODERS, "ForCausalLM", "generate"),
    (_VISION, "ForConditionalGeneration", "generate"),
    ({"Whisper": "whisper"}, "ForConditionalGeneration", "transcribe"),
    (_ENCODERS | _DECODERS, "Model", "embed"),
    (_ENCODERS, "ForMaskedLM", "embed"),
    (_ENCODERS | _DECODERS, "ForSequenceClassification", "classify"),
)
ARCHITECTURES = [
    Architecture(stem + head, model_type, task)
    for stems, head, task in _HEADS
    for stem, model_type in stems.items()
]


class _Identity(Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def read_architecture(config: dict[str, Any]) -> Architecture:
    identity = read_fields(config, _Identity, "config.json")
    names, kind = identity.architectures or [], (identity.model_type or "").removesuffix("_text")
    for known in ARCHITECTURES:
        if known.name in names or (not names and known.model_type == kind):
            return known
    asked = ", ".join(names) or identity.model_type
    problem = f"The architecture {asked} is not supported" if asked else "No architecture is named"
    families = ", ".join(sorted({stem for stems, _, _ in _HEADS for stem in stems}))
    heads = ", ".join(dict.fromkeys(head for _, head, _ in _HEADS))
    raise SetupError(f"{problem} (config.json). Supported: {families}; with the endings {heads}.")
