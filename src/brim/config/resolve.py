"""From named values and the environment to `Options`, or to every objection at once."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from brim.config import parallel
from brim.config.declare import flag
from brim.config.foreign import FOREIGN
from brim.config.options import DECLARED, Options, about
from brim.config.values import convert
from brim.errors import UsageError

_SECRETS = "api_key", "hf_token"


def unknown(spelling: str) -> str:
    from difflib import get_close_matches

    known = [flag(name) for name in (*DECLARED, *FOREIGN)]
    guess = get_close_matches(spelling, known, n=1, cutoff=0.8)
    return f"{spelling}: brim has no such option" + (f"; is it {guess[0]}?" if guess else "")


def _show(label: str, name: str, value: Any) -> str:
    if name in _SECRETS or value is True:
        return label
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"{label} {text}" if len(text) <= 40 and text.isprintable() else label


def _conflicts(options: Options) -> Iterator[str]:
    yield from parallel.conflicts(options, options.port, options.uds)
    transfer = options.kv_transfer_config
    if transfer and transfer.p2p and options.data_parallel_size > 1:
        yield (
            "--kv-transfer-config: P2pNcclConnector's request id names one engine, so "
            "--data-parallel-size needs NixlConnector"
        )
    if options.lora_modules and not options.enable_lora:
        yield "--lora-modules: it needs --enable-lora"
    if options.runner == "generate" and options.convert in ("embed", "classify"):
        yield f"--convert {options.convert}: it cannot go with --runner generate"


def resolve(given: Mapping[str, Any], objections: Iterable[str] = ()) -> Options:
    refused = list(objections)
    variables = {env: name for name in DECLARED if (env := about(name).env)}
    entries = [
        (env, name, os.environ[env])
        for env, name in variables.items()
        if os.environ.get(env) and name not in given
    ]
    entries += [(flag(name), name, value) for name, value in given.items()]

    values: dict[str, Any] = {}
    unused = []
    for label, name, value in entries:
        if name in DECLARED:
            try:
                spare_keys: list[str] = []
                values[name] = convert(name, value, spare_keys)
                unused += [f"{label}.{key}" for key in spare_keys]
            except (ValueError, RecursionError) as error:
                refused.append(f"{_show(label, name, value)}: {error}")
        elif name not in FOREIGN:
            refused.append(unknown(label))
        elif not FOREIGN[name].accepts(value):
            refused.append(f"{_show(label, name, value)}: {FOREIGN[name].lack}")
        elif FOREIGN[name].lack is None:
            unused.append(label)

    unused += sorted(env for env in os.environ if env.startswith("VLLM_") and env not in variables)
    stated = {name: value for name, value in values.items() if value is not None}
    if stated.get("tokens_only"):
        stated |= {"skip_tokenizer_init": True, "enable_scale_out": True}
    options = Options(**stated, unused=tuple(unused), stated=frozenset(stated))
    if values.keys() >= DECLARED.keys() & given.keys():  # or a default would stand for a bad value
        refused += _conflicts(options)
    if len(refused) > 1:
        raise UsageError("\n  ".join([f"{len(refused)} options are refused:", *refused]))
    if refused:
        raise UsageError(refused[0])
    return options


def options_from_keywords(model: str | os.PathLike[str], **keywords: Any) -> Options:
    """`LLM()`'s arguments: the flags with underscores, and dicts for JSON."""
    if keywords.get("kv_transfer_config"):
        raise UsageError("kv_transfer_config: only `brim serve` passes its cache to other servers")
    return resolve({"model": model, **keywords})
