"""Checked reading of a checkpoint's JSON."""

from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from brim.errors import SetupError

Json: TypeAlias = dict[str, Any]
Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, le=4096)]
Depth = Annotated[int, msgspec.Meta(gt=0, le=1024)]  # in layers
Positive = Annotated[float, msgspec.Meta(gt=1e-9, lt=1e15)]
Fields = TypeVar("Fields")


def read_fields(values: object, kind: type[Fields], where: str) -> Fields:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"Cannot use {where}: {error}.".replace("`$.", "`")) from None
