"""How an option is declared: a dataclass field, whose type says how its text is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from brim.weights.fields import Json as Json

T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, le=2**60)]
Positive = Annotated[int, Meta(ge=1, le=2**60)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Period = Annotated[float, Meta(gt=0, le=1e9)]


@dataclass(frozen=True)
class About:
    help: str
    also: tuple[str, ...] = ()  # other spellings of the flag
    env: str | None = None  # the variable that is read when the option is not given
    size: bool = False  # whether the value may have a unit: 32k, 32K, 1200MiB
    json: bool = False  # whether a list is written as one JSON array, not as several words
    means: dict[str, str | None] = field(default_factory=dict)  # other spellings of values
    respell: Callable[[Any], Any] | None = None  # from any other form of a value to the usual one
    spare: tuple[str, ...] = ()  # an object's dotted keys that are accepted, with no effect


def option(default: T, help: str, *also: str, **about: Any) -> T:
    metadata = {"about": About(help, also, **about)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
