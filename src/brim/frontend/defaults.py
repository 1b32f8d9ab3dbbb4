"""What a request may leave out, from the checkpoint's files and the operator's overrides."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from brim.config.options import Options
from brim.errors import RequestError, SetupError
from brim.weights.files import ModelFiles, read_object

# Each field's neutral value, its range, and the range in words.
_FIELDS: dict[str, tuple[float, float, float, str]] = {
    "temperature": (1.0, 0, 2, "from 0 to 2"),
    "top_p": (1.0, 5e-324, 1, "above 0 and at most 1"),
    "top_k": (0, -1, float("inf"), "at least 1, or 0 or -1 for all tokens"),
    "min_p": (0.0, 0, 1, "from 0 to 1"),
    "repetition_penalty": (1.0, 1e-6, 1e6, "above 0, between 1e-6 and 1e6"),
    "frequency_penalty": (0.0, -2, 2, "from -2 to 2"),
    "presence_penalty": (0.0, -2, 2, "from -2 to 2"),
}


class _GenerationConfig(msgspec.Struct):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    max_new_tokens: int | None = None
    eos_token_id: int | list[int] | None = None


def resolve(given: object, defaults: dict[str, Any]) -> dict[str, Any]:
    """`defaults`, replaced by those attributes of `given` that are set, if they are in range."""
    values = dict(defaults)
    for name, (_, low, high, words) in _FIELDS.items():
        if (value := getattr(given, name)) is not None:
            if not low <= value <= high:
                raise RequestError(f"`{name}` must be {words}, not {value}.", name)
            values[name] = value
    return values


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]
    max_tokens: int | None  # for a request that gives none
    max_tokens_cap: int | None  # the operator's, for every request
    eos_ids: list[int]

    @classmethod
    def load(cls, options: Options, files: ModelFiles, model_config: dict[str, Any]) -> "Defaults":
        own = files.json("generation_config.json") or {}
        operators = options.override_generation_config
        if options.generation_config not in ("auto", "vllm"):
            path = Path(options.generation_config, "generation_config.json")
            if not path.is_file():
                raise SetupError(f"--generation-config must be auto, vllm or a folder with {path}.")
            operators = read_object(path) | operators
        eos = {"eos_token_id": own.get("eos_token_id", model_config.get("eos_token_id"))}
        merged = (own if options.generation_config == "auto" else {}) | eos | operators
        try:
            config = msgspec.convert(merged, _GenerationConfig, strict=False)
            sampling = resolve(config, {name: field[0] for name, field in _FIELDS.items()})
            if config.max_new_tokens is not None and config.max_new_tokens < 1:
                raise RequestError("`max_new_tokens` must be at least 1.")
        except (msgspec.ValidationError, RequestError) as error:
            raise SetupError(
                f"The generation config: {error} (--override-generation-config replaces a value)"
            ) from None
        ids = config.eos_token_id
        return cls(
            sampling,
            max_tokens=config.max_new_tokens,
            max_tokens_cap=config.max_new_tokens if "max_new_tokens" in operators else None,
            eos_ids=[ids] if isinstance(ids, int) else ids or [],
        )
