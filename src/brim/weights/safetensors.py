"""The headers of a folder's safetensors files: which tensors there are, and where."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from brim.errors import SetupError

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Count = Annotated[int, Meta(ge=0)]


class _Entry(Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    offset_bytes: int
    size_bytes: int
    steps: tuple[int, int] | None = None  # if it is woven into another: values to a row, a column

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class _Index(Struct):
    weight_map: dict[str, str]


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise SetupError(
            f"{path} is a Git LFS pointer, not the real file. Run `git lfs pull` in {path.parent}."
        )


def shard_names(index: Path) -> list[str]:
    try:
        text = index.read_text("utf-8-sig")
        names = sorted(set(msgspec.json.decode(text, type=_Index).weight_map.values()))
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Cannot read {index}: {error}.") from None
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise SetupError(f"{index} names a file outside the model's folder: {name!r}.")
    return names


def unindexed_names(model: object, names: Collection[str]) -> list[str]:
    """Which of a model's files hold its weights, when it has no index."""
    if SINGLE in names:
        return [SINGLE]
    found = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    if found:
        return found
    others = sorted(n for n in names if n.endswith((".bin", ".pt", ".pth", ".gguf")))
    if others:
        raise SetupError(
            f"{model} has no safetensors weights, only {others[0]}, which brim does not read. "
            "Load the model in transformers and call save_pretrained() to convert it."
        )
    raise SetupError(f"{model} has no safetensors weights. For random ones: --load-format dummy.")


def weight_files(folder: Path) -> list[Path]:
    # Saving one file over a sharded checkpoint leaves the index behind, so the file comes first.
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        names = unindexed_names(folder, [path.name for path in folder.glob("*")])
    else:
        names = shard_names(folder / INDEX)
    return [folder / name for name in names]


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            refuse_pointer(path, start := file.read(64))
            length = int.from_bytes(start[:8], "little")
            file.seek(8)
            text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
        size = path.stat().st_size
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(value, type=_Entry) for name, value in raw.items()}
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise SetupError(
            f"{path} is cut short or is not a safetensors file. Delete it and fetch it again."
        ) from None

    needed = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < needed:
        raise SetupError(
            f"{path} is cut short: it has {size:,} of {needed:,} bytes. "
            "Delete it and fetch it again."
        )
    return {
        name: Stored(path, entry.dtype, entry.shape, 8 + length + first, last - first)
        for name, entry in entries.items()
        for first, last in [entry.data_offsets]
    }
