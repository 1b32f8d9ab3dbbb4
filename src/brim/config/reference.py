"""Writes the tables of docs/options.md: `python -m brim.config.reference docs/options.md`."""

import sys
from collections.abc import Iterator
from dataclasses import fields
from itertools import groupby
from pathlib import Path

from brim.config.declare import flag
from brim.config.flags import is_shown, placeholder
from brim.config.foreign import FOREIGN, Foreign
from brim.config.options import SECTIONS, about

MARK = "<!-- The rest is written by `python -m brim.config.reference docs/options.md`. -->\n"


def _spell(foreign: Foreign) -> str:
    also = [f"`{short}`" for short in foreign.also]
    if foreign.harmless:
        also.append(f"`{'`, `'.join(foreign.harmless)}` passes")
    return f"`{flag(foreign.name)}`" + (f" ({'; '.join(also)})" if also else "")


def _lines() -> Iterator[str]:
    for section in SECTIONS:
        yield f"\n## {section.__doc__}\n\n| Option | Default | Meaning |\n|---|---|---|"
        for each in fields(section):
            spelling = about(each.name)
            first = f"{flag(each.name)} {placeholder(each.name)}".strip()
            names = ", ".join(f"`{x}`" for x in (first, *spelling.also, spelling.env) if x)
            default = f"`{each.default}`" if is_shown(each.default) else ""
            if isinstance(each.default, bool):
                default = "on" if each.default else "off"
            yield f"| {names} | {default} | {spelling.help} |"
    yield "\n## Accepted, with no effect\n"
    yield ", ".join(_spell(each) for each in FOREIGN.values() if each.lack is None)
    yield "\n## Refused\n\n| Flags | Why |\n|---|---|"
    for lack, group in groupby(FOREIGN.values(), key=lambda each: each.lack):
        if lack:
            yield f"| {', '.join(map(_spell, group))} | {lack} |"


def refreshed(page: str) -> str:
    return page.partition(MARK)[0] + MARK + "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
