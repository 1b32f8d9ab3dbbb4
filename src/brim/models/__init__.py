"""From a config.json to a model that can be recorded. No weight is read, and no array made."""

from dataclasses import replace
from typing import TypeAlias

from msgspec import Struct

from brim.errors import SetupError
from brim.models.architectures import ENCODERS, Task, read_architecture, read_settings
from brim.models.bert import Bert, BertSettings
from brim.models.decoder import Decoder, Pooler
from brim.models.families import FAMILIES
from brim.models.whisper import Whisper, WhisperSettings
from brim.ops.buffers import Limits
from brim.ops.recorder import Recording, record
from brim.weights.fields import Json, Size, read_fields
from brim.weights.formats import choose_format

AnyModel: TypeAlias = Decoder | Pooler | Bert | Whisper


class _Labels(Struct):
    num_labels: Size | None = None
    id2label: Json | None = None


def count_labels(config: Json) -> int:
    labels = read_fields(config, _Labels, "config.json")
    return len(labels.id2label or ()) or labels.num_labels or 2


def native_task(config: Json) -> Task:
    return read_architecture(config).task


def build_model(
    config: Json,
    quantization: str | None = None,
    round_head: bool = True,
    task: Task | None = None,
) -> AnyModel:
    """`round_head` is whether quantizing on load takes in the output head, as a CPU's int10.

    Besides its own task, any model but Whisper can embed.
    """
    name, kind, native = read_architecture(config)
    if (task := task or native) != native and (task != "embed" or kind == "whisper"):
        raise SetupError(
            f"A {name} cannot {task}: it was made to {native}. See --runner, --convert."
        )
    stored = choose_format(config, quantization, round_head)
    labels = count_labels(config) if task == "classify" else 0
    if kind == "whisper":
        return Whisper(read_fields(config, WhisperSettings, "config.json"), stored)
    if kind in ENCODERS:
        fields = read_fields(config, BertSettings, "config.json")
        return Bert(fields, stored, roberta=kind != "bert", labels=labels)
    family, settings = FAMILIES[kind], read_settings(config)
    if task != "generate":
        return Pooler(family.decoder(settings, stored), stored, labels)
    if not settings.is_causal:
        raise SetupError("is_causal: false is not supported: such a model does not generate text.")
    tower = family.tower(config, stored, settings.hidden_size) if family.tower else None
    return family.decoder(settings, stored, tower)


def ties_head(model: AnyModel) -> bool:
    return isinstance(model, Decoder | Whisper) and model.lm_head.parts == model.table.parts


def record_model(model: AnyModel, limits: Limits) -> Recording:
    """The programs that a model's own task needs."""
    if isinstance(model, Whisper):
        recording = record(model, limits, (model.spans, model.slots))
        return replace(recording, listener=model.listener(recording.batch))
    if isinstance(model, Bert):
        return replace(record(model, limits, (model.kinds,), sampling=False), kinds=model.kinds)
    decoder = model.decoder if isinstance(model, Pooler) else model
    return record(model, limits, sampling=model is decoder, recurrent=decoder.recurrent)
