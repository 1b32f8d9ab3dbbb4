"""What sentence-transformers saves beside a model's weights, in its older and newer layouts."""

from pathlib import Path
from typing import Any

import msgspec

from brim.errors import SetupError
from brim.weights.fields import Size, read_fields
from brim.weights.files import ModelFiles

_TEXTS = "sentence_bert_config.json"


class Texts(msgspec.Struct):
    """How the model was given its texts."""

    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def _read_modules(path: Path) -> list[_Module]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Module])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise SetupError(f"{path} is not a list of modules: {error}.") from None


def saved_texts(files: ModelFiles) -> Texts:
    saved = files.json(_TEXTS)
    texts = read_fields(saved or {}, Texts, _TEXTS)
    if saved is not None and texts.max_seq_length is None:  # newer versions tell the tokenizer
        length = (files.json("tokenizer_config.json") or {}).get("model_max_length")
        texts.max_seq_length = length if isinstance(length, int) and length > 0 else None
    return texts


def saved_pooling(files: ModelFiles) -> tuple[list[str], bool | None]:
    """An embedder's modes of pooling, and whether it then normalises."""
    if (modules := files.read("modules.json", _read_modules)) is None:
        return [], None
    folders = {module.type.rpartition(".")[2]: module.path for module in modules}
    if others := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise SetupError(f"modules.json has a {min(others)} module, which brim does not run.")
    saved = files.json(f"{folders['Pooling']}/config.json") if "Pooling" in folders else None
    old = [key for key, on in (saved or {}).items() if key.startswith("pooling_mode_") and on]
    modes = (saved or {}).get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in old]
    return [modes] if isinstance(modes, str) else modes, "Normalize" in folders


def saved_activation(files: ModelFiles, config: dict[str, Any]) -> str:
    """The PyTorch class that a cross-encoder's logits go through, if it names one."""
    places = files.json("config_sentence_transformers.json"), config.get("sentence_transformers")
    names = (place.get("activation_fn") for place in places if isinstance(place, dict))
    return str(next(filter(None, names), config.get("sbert_ce_default_activation_function")) or "")
