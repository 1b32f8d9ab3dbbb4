"""Turns what a user wrote, as text or as a Python value, into the type that an option declares."""

import os
import re
from collections.abc import Collection
from decimal import Decimal
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import msgspec

from brim.config.declare import Json
from brim.config.options import DECLARED, about

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:e\d{1,2})?) ?(?:([kmgt])(i?b|i)?|b)?", re.I | re.A)


def parse_size(text: str) -> int:
    """`k` and `kB` count in thousands; `K`, `Ki` and `KiB` in 1024s; likewise M, G and T."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError("expected a number with an optional unit, such as 32k, 32K or 1200MiB")
    digits, letter, suffix = match.groups("")
    if not letter and Decimal(digits) != int(Decimal(digits)):
        raise ValueError(f"a fraction needs a unit, such as {digits}GiB")
    binary = "i" in suffix.lower() or (letter.isupper() and not suffix)
    power = "kmgt".index(letter.lower()) + 1 if letter else 0
    unit: int = (1024 if binary else 1000) ** power
    return int(Decimal(digits) * unit)


def parse_loosely(text: str) -> Any:
    """A value with no declared type: JSON if it is that, or else a size, or else text."""
    for parse in (msgspec.json.decode, parse_size):
        try:
            return parse(text)
        except (ValueError, RecursionError):
            continue
    return text


def _kind(name: str) -> Any:
    """An option's type, less any `| None`."""
    kind = DECLARED[name].type
    return get_args(kind)[0] if NoneType in get_args(kind) else kind


def choices(name: str) -> tuple[str, ...]:
    return get_args(_kind(name)) if get_origin(_kind(name)) is Literal else ()


def is_list(name: str) -> bool:
    return get_origin(DECLARED[name].type) is tuple


def is_json(name: str) -> bool:
    return about(name).json or _kind(name) == Json or isinstance(_kind(name), msgspec.StructMeta)


def _without(value: Any, spare: Collection[str], found: list[str], path: str = "") -> Any:
    """`value` less the dotted keys in `spare`. Those that it had are added to `found`."""
    if not isinstance(value, dict) or not any(key.startswith(path) for key in spare):
        return value
    found += [f"{path}{key}" for key in value if f"{path}{key}" in spare]
    return {
        key: _without(inner, spare, found, f"{path}{key}.")
        for key, inner in value.items()
        if f"{path}{key}" not in spare
    }


def convert(name: str, value: Any, spare_keys: list[str]) -> Any:
    """None stands for the default. Raises ValueError, with what was expected."""
    kind, spelling = DECLARED[name].type, about(name)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if name == "api_key" and value is not None:
        value = [value] if isinstance(value, str) else value
        if isinstance(value, list | tuple) and "" in value:  # an unset shell variable, most likely
            raise ValueError("a key cannot be empty; leave the option out for an open server")
    elif value in (None, "", "None", [""], ["None"]):
        return None
    if spelling.respell:
        value = spelling.respell(value)
    if choices(name):
        value = str(value).lower().removeprefix("torch.")
    if isinstance(value, str | int):
        value = spelling.means.get(str(value), value)
    if choices(name) and value not in choices(name):
        raise ValueError(f"choose from {', '.join(choices(name))}")
    if isinstance(value, str):
        if spelling.size:
            value = parse_size(value)
        elif is_json(name):
            value = _parse_json(value)
        elif is_list(name):
            value = [value]
        elif str not in (kind, *get_args(kind)) and value.startswith("."):
            value = "0" + value
    if name in ("memory_budget", "device_memory") and type(value) is int and 0 < value < 10**6:
        raise ValueError(f"that is {value} bytes; give a unit, as in 24GiB")
    return _checked(_without(value, spelling.spare, spare_keys), kind)


def _checked(value: Any, kind: Any) -> Any:
    """As `kind`, and fit to be a path, to be sent to the engine and to be shown to clients."""
    try:
        value = msgspec.convert(value, kind, strict=False)
        msgspec.json.encode(value)
    except UnicodeError:
        raise ValueError("expected UTF-8 text") from None
    except (msgspec.ValidationError, TypeError) as error:
        words = str(error).replace("Expected", "expected").replace(" | null", "")
        raise ValueError(words) from None
    if isinstance(value, str) and "\0" in value:
        raise ValueError("expected text with no null character")
    return value


def _parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"expected JSON ({error})") from None
