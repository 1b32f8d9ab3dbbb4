"""A model's files, from a folder or the Hub."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from brim.errors import SetupError
from brim.weights.safetensors import (
    INDEX,
    SINGLE,
    read_header,
    refuse_pointer,
    shard_names,
    unindexed_names,
    weight_files,
)

if TYPE_CHECKING:
    from brim.weights.hub import HubModel

Read = TypeVar("Read")
_QUANTIZERS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_FIELDS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_file() else None


class ModelFiles:
    """`model` is a folder if there is one of that name, and otherwise a name on the Hub."""

    def __init__(
        self,
        model: str | Path,
        revision: str | None = None,
        token: str | None = None,
        download_dir: str | None = None,
    ) -> None:
        self.model = str(model)
        self._place: _Folder | HubModel
        path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises for an unknown user)
        if self.model and os.path.isdir(path):  # noqa: PTH112 (and for a name that is too long)
            self._place = _Folder(path.absolute())
        elif os.path.isfile(path):  # noqa: PTH113
            raise SetupError(
                f"{model} is a file. Give the folder of config.json and the safetensors weights."
            )
        elif re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", self.model):
            from brim.weights import hub

            self._place = hub.HubModel(self.model, revision or "main", token, download_dir)
        else:
            raise SetupError(
                f"There is no folder {self.model!r}, and that is not the name of a model on the "
                "Hugging Face Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )

    def find(self, name: str) -> Path | None:
        """One small file, fetched if need be, or None if the model has no such file."""
        if path := self._place.find(name):
            try:
                with path.open("rb") as file:
                    refuse_pointer(path, file.read(64))
            except OSError as error:
                raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
        return path

    def json(self, name: str) -> dict[str, Any] | None:
        return self.read(name, read_object)

    def read(self, name: str, parse: Callable[[Path], Read]) -> Read | None:
        """None if the model has no such file. `parse` raises SetupError for a damaged one."""
        path = self.find(name)
        return self._mended(path, parse) if path else None

    def _mended(self, path: Path, read: Callable[[Path], Read]) -> Read:
        """A damaged file in the Hub's cache is fetched again, once."""
        try:
            return read(path)
        except SetupError as damage:
            if isinstance(place := self._place, _Folder):
                raise
            try:
                place.download(str(path.relative_to(place.folder)), again=True)
            except SetupError as failure:
                raise SetupError(f"{damage} {failure}") from None
        return read(path)

    def config(self) -> dict[str, Any]:
        """config.json, with `quantization_config` at its top wherever a quantizer wrote it."""
        if (config := self.json("config.json")) is None:
            if self.find("adapter_config.json"):
                raise SetupError(
                    f"{self.model} is a LoRA adapter. Serve its base model, with --enable-lora "
                    f"--lora-modules NAME={self.model}."
                )
            raise SetupError(
                f"{self.model} has no config.json, so it is not a model brim can read."
            )
        if config.get("quantization_config") or config.get("compression_config"):
            return config
        match config:
            case {"text_config": {"quantization_config": dict(described)}}:
                return config | {"quantization_config": described}
        for name, method in _QUANTIZERS.items():
            if saved := self.json(name):
                fields = {_OLD_FIELDS.get(key, key): value for key, value in saved.items()}
                return config | {"quantization_config": {"quant_method": method} | fields}
        return config

    def weights(self) -> Path:
        """The folder, once every safetensors file that is needed is in it and whole."""
        if not isinstance(place := self._place, _Folder) and not place.find(SINGLE):
            for name in self.read(INDEX, shard_names) or unindexed_names(self.model, place.names):
                if not place.find(name):
                    raise SetupError(
                        f"{name} of {self.model} is not cached, and the Hub is out of reach or "
                        "lacks it."
                    )
        for path in weight_files(place.folder):
            self._mended(path, read_header)
        return place.folder


def is_altered(path: Path) -> bool:
    """Whether it is in the Hub's cache, and no longer has the digest that it is named by."""
    blob = path.resolve()
    if blob.parent.name != "blobs" or not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
        return False
    data = blob.read_bytes()
    in_git = hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False)
    return blob.name not in (in_git.hexdigest(), hashlib.sha256(data).hexdigest())


def read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return values
