"""Reads a command line, and the YAML file that it names, in all of vLLM's spellings."""

import argparse
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from brim.config.declare import Json, flag
from brim.config.foreign import FOREIGN
from brim.config.options import DECLARED, SECTIONS, Options, about
from brim.config.resolve import resolve, unknown
from brim.config.values import choices, is_json, is_list, parse_loosely
from brim.errors import UsageError

log = logging.getLogger("brim")
_FLAG = re.compile(r"(--?[a-zA-Z][\w-]*)(\.[^=]+)?(=.*)?", re.S)


class _Store(argparse.Action):
    def __call__(self, parser: Any, given: Any, value: Any, spelling: str | None = None) -> None:
        if self.dest in given:
            log.warning("%s is given more than once; the last one counts.", flag(self.dest))
        setattr(given, self.dest, value)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def placeholder(name: str) -> str:
    """What stands for an option's value in the help and the docs."""
    if DECLARED[name].type is bool:
        return ""
    if is_json(name):
        return "JSON"
    if choices(name):
        return "{" + ",".join(choices(name)) + "}"
    return "SIZE" if about(name).size else name.rpartition("_")[2].upper()


def options_parser(command: str, description: str) -> Parser:
    parser = Parser(
        prog=f"brim {command}",
        usage=f"brim {command} [MODEL] [options]",
        description=description,
        epilog="vLLM's other flags are accepted where they cannot matter, and otherwise refused.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="YAML", help="A file of options. Flags beat it.")
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    for section in SECTIONS:
        group = parser.add_argument_group(section.__doc__)
        for each in fields(section):
            name, spelling = each.name, about(each.name)
            nargs = "+" if _takes_several(name) else None
            valued = {"action": _Store, "metavar": placeholder(name), "nargs": nargs}
            if name == "hf_token":  # alone, it means the saved login, which is the default
                valued["nargs"] = "?"
            default = f" Default: {each.default}." if is_shown(each.default) else ""
            group.add_argument(
                flag(name),
                *spelling.also,
                help=spelling.help.replace("`", "") + default,
                **(switch if each.type is bool else valued),
            )
    for name, foreign in FOREIGN.items():
        valued = {"action": _Store, "nargs": "+" if foreign.several else None}
        parser.add_argument(
            flag(name),
            *foreign.also,
            help=argparse.SUPPRESS,
            **(switch if foreign.switch else valued),
        )
    return parser


def _takes_several(name: str) -> bool:
    if name in DECLARED:
        return is_list(name) and not about(name).json
    return name in FOREIGN and FOREIGN[name].several


def is_shown(default: object) -> bool:
    return isinstance(default, str | int | float) and default is not False


def hyphenated(words: Sequence[str]) -> list[str]:
    """The same flags with hyphens for underscores, and dotted keys gathered into JSON."""
    plain: list[str] = []
    objects: dict[str, Json] = {}
    rest = iter(words)
    for word in rest:
        if not (match := _FLAG.fullmatch(word)):
            plain.append(word)
            continue
        name, keys, value = match[1].replace("_", "-"), match[2], match[3] or ""
        if not keys:
            plain.append(name + value)
            continue
        text = value[1:] if value else next(rest, None)
        if text is None:
            raise UsageError(f"{word} needs a value")
        *parents, key = keys[1:].split(".")
        node = objects.setdefault(name, {})
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        if key.endswith("+"):
            before = node.get(key[:-1])
            items = [parse_loosely(item) for item in text.split(",")]
            node[key[:-1]] = before + items if isinstance(before, list) else items
        else:
            node[key] = parse_loosely(text)
    return plain + [f"{name}={json.dumps(value)}" for name, value in objects.items()]


def _words_in(path: Path) -> Iterator[str]:
    import yaml

    if path.suffix.lower() not in (".yaml", ".yml"):
        raise UsageError("expected a .yaml or .yml file")
    try:
        data = path.read_bytes()
        # Read as written too, or the revision 1.10 would become 1.1 and the key 0123 become 83.
        values, written = yaml.safe_load(data) or {}, yaml.load(data, yaml.BaseLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(" ".join(str(error).split())) from None
    if not isinstance(values, dict) or not set(values) <= set(written or ()):
        raise UsageError("expected lines such as `max-model-len: 4096`")
    for key, value in values.items():
        if value is None or value == []:
            continue
        if isinstance(value, bool) and "." not in key:
            yield f"--{key}" if value else f"--no-{key}"
        elif isinstance(value, list) and _takes_several(key.replace("-", "_")):
            yield from (f"--{key}", *map(str, written[key]))
        elif isinstance(value, dict | list):
            yield f"--{key}={json.dumps(value, default=str)}"
        else:
            yield f"--{key}={written[key]}"


def _read(parser: Parser, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values that the words give, and what is wrong with the others."""
    namespace, extra = parser.parse_known_args(hyphenated(words))
    given, objections = vars(namespace), []
    after_unknown = False
    for word in extra:
        if word.startswith("-"):
            objections.append(unknown(word.partition("=")[0]))
            after_unknown = True
        elif "model" not in given and not after_unknown:
            given["model"] = word
        elif not after_unknown:
            objections.append(f"{word}: expected one model, and it is {given['model']}")
    return given, objections


def options_from_flags(parser: Parser, words: Sequence[str]) -> tuple[Options, dict[str, Any]]:
    """The options, and the values of any flags that the command added to `parser`."""
    given, objections = _read(parser, words)
    if path := given.pop("config", None):
        try:
            from_file, more = _read(parser, list(_words_in(Path(path))))
        except UsageError as error:
            raise UsageError(f"--config {path}: {error}") from None
        given = from_file | given
        objections += [f"{objection} (in {path})" for objection in more]
    own = {name: given.pop(name) for name in list(given) if name not in DECLARED | FOREIGN}
    if "config" in own:
        objections.append(f"--config {path}: it cannot name another file")
    return resolve(given, objections), own
