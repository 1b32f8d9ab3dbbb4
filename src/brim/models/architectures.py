"""What config.json names: a class, which is a family and a task, and that family's settings."""

from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from brim.errors import SetupError
from brim.models.families import FAMILIES
from brim.models.family import Family
from brim.models.settings import Settings, check_heads
from brim.weights.fields import Json, read_fields

Task: TypeAlias = Literal["generate", "embed", "classify", "transcribe"]


class Architecture(NamedTuple):
    name: str
    model_type: str
    task: Task


ENCODERS = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_DECODERS = {kind: family.stem for kind, family in FAMILIES.items() if family.text_classes}
_VISION = {kind: family.stem for kind, family in FAMILIES.items() if family.tower}
_HEADS: tuple[tuple[dict[str, str], str, Task], ...] = (
    (_DECODERS, "ForCausalLM", "generate"),
    (_VISION, "ForConditionalGeneration", "generate"),
    ({"whisper": "Whisper"}, "ForConditionalGeneration", "transcribe"),
    (ENCODERS | _DECODERS, "Model", "embed"),
    (ENCODERS, "ForMaskedLM", "embed"),
    (ENCODERS | _DECODERS, "ForSequenceClassification", "classify"),
)
ARCHITECTURES = [
    Architecture(stem + head, model_type, task)
    for stems, head, task in _HEADS
    for model_type, stem in stems.items()
]


class _Identity(Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def read_architecture(config: Json) -> Architecture:
    identity = read_fields(config, _Identity, "config.json")
    names, kind = identity.architectures or [], (identity.model_type or "").removesuffix("_text")
    for known in ARCHITECTURES:
        if known.name in names or (not names and known.model_type == kind):
            return known
    asked = ", ".join(names) or identity.model_type
    problem = f"The architecture {asked} is not supported" if asked else "No architecture is named"
    families = ", ".join(sorted({stem for stems, _, _ in _HEADS for stem in stems.values()}))
    heads = ", ".join(dict.fromkeys(head for _, head, _ in _HEADS))
    raise SetupError(f"{problem} (config.json). Supported: {families}; with the endings {heads}.")


_FAMILY_FIELDS = {name for family in FAMILIES.values() for name in family.own}
# These are brim's own, which only a family may set.
_NEVER_READ = {"partial_rope", "multimodal_rope", "mrope_section", "gain_offset", "gemma4"}
_TIED = "tie_word_embeddings"


def _language_model(config: Json) -> tuple[Family, Json]:
    """A vision model may nest its decoder's fields. The outer ones win, so overrides reach it."""
    model_type, where = read_architecture(config).model_type, "text_config in config.json"
    text = read_fields(config.get("text_config") or {}, Json, where)
    if not text:
        return FAMILIES[model_type], config
    if config.get("rope_theta") and isinstance(rope := text.get("rope_parameters"), dict):
        text = text | {"rope_parameters": rope | {"rope_theta": config["rope_theta"]}}
    if model_type == "idefics3":
        decoder = str(text.get("model_type", "llama"))
        if decoder not in ("llama", "mistral", "qwen2", "qwen3"):
            raise SetupError(f"A decoder of model_type {decoder} is not supported ({where}).")
        model_type = decoder
    fields = text | {name: value for name, value in config.items() if value is not None}
    if text.get(_TIED) and model_type in ("qwen2_vl", "qwen2_5_vl"):  # for these, either will do
        fields[_TIED] = True
    return FAMILIES[model_type], fields


def read_settings(config: Json) -> Settings:
    """A field that belongs to other families has no effect, as in transformers."""
    family, config = _language_model(config)
    kind = family.decoder.fields
    config = {family.renamed.get(name, name): value for name, value in config.items()}
    unread = _FAMILY_FIELDS - family.own | _NEVER_READ
    given = {name: value for name, value in config.items() if name not in unread}
    settings = read_fields(family.defaults | given | family.fixed, kind, "config.json")
    layers = settings.num_hidden_layers

    check_heads(settings)
    if settings.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {settings.hidden_act!r} is not supported. Supported: silu.")
    if settings.layer_types and len(settings.layer_types) < layers:
        raise SetupError(
            f"layer_types has {len(settings.layer_types)} entries for {layers} layers."
        )
    plain = kind is Settings and not settings.kv_lora_rank
    if not settings.is_causal and (not plain or any(map(settings.window, range(layers)))):
        raise SetupError("is_causal: false is only supported in plain attention, with no windows.")
    return settings
