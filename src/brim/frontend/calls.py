"""How a model that follows its template spells a call, and the grammar that holds it to that."""

import json
from typing import Any

from brim.config.declare import Json
from brim.errors import RequestError
from brim.frontend.structured import TEXT, Rules
from brim.outputs.formats import ARGUMENTS, NAME, ToolFormat


def calls_or_answer(
    rules: Rules, form: ToolFormat, functions: dict[str, Json], several: bool, answer: str | None
) -> str:
    """`answer` is what may stand in place of calls. If it is `TEXT`, calls may also follow it."""
    before, after = form.call.partition(NAME)[0], form.call.partition(ARGUMENTS)[2]
    named = rules.either([_call_rule(rules, form, each) for each in functions.values()])
    rest = f"{named} {rules.literal(after)}"  # of the calls, from the first one's name on
    if several and not form.alone:
        rest += f" ({rules.literal(form.separator + before)} {rest})*"
    rest = rules.rule(f"{rest} {rules.literal(form.closing)}")
    calls = f"{rules.literal(form.opening + before)} {rest}"
    if answer is None:
        return calls
    if answer != TEXT:
        return rules.either([calls, answer])
    if form.bare:
        return rules.either([calls, r"/\s*[^{\s](?s:.*)/"])
    lead = rules.literal((form.opening + before).removeprefix(form.triggers[0]))
    return rules.either([TEXT, f"{rules.through(form.triggers[0])} {lead} {rest}"])


def spell(form: ToolFormat, name: str, arguments: Json) -> str:
    """One call, as a model of this format writes it."""
    text = json.dumps(arguments, ensure_ascii=False)
    if tags := form.elements:
        text = "".join(
            f"{tags.opening}{key}{tags.middle}{it if isinstance(it, str) else json.dumps(it)}"
            f"{tags.closing}{tags.separator}"
            for key, it in arguments.items()
        )
    return form.call.replace(NAME, name).replace(ARGUMENTS, text)


def _call_rule(rules: Rules, form: ToolFormat, function: Json) -> str:
    """From the function's name to the end of its arguments."""
    between = form.call.partition(NAME)[2].partition(ARGUMENTS)[0]
    words = [rules.literal(function["name"] + between)]
    if (tags := form.elements) is None:
        return f"{words[0]} {rules.arguments(function)}"
    schema, lenient = function.get("parameters") or {}, not function.get("strict")
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    typed, end, required = not_strings(function), tags.closing, schema.get("required")
    for name, inner in _properties(function).items():
        if name in typed:
            whole = shared | inner if "$ref" in str(inner) else inner
            value = f"{rules.schema(whole, lenient)} {rules.literal(end)}"
        elif isinstance(inner.get("enum"), list):
            value = rules.either(rules.literal(f"{each}{end}") for each in inner["enum"])
        elif not lenient and inner.keys() & {"pattern", "format", "minLength", "maxLength"}:
            raise RequestError(
                "This model writes strings without quotes, so brim cannot hold those of a `strict` "
                "function to a pattern, format or length.",
                "tools",
            )
        else:
            value = rules.through(end)
        opening = rules.literal(tags.opening + name + tags.middle)
        optional = "" if isinstance(required, list) and name in required else "?"
        words.append(f"({opening} {value} {rules.literal(tags.separator)}){optional}")
    return " ".join(words)


def _properties(function: Json) -> dict[str, Json]:
    listed = (function.get("parameters") or {}).get("properties")
    items = listed.items() if isinstance(listed, dict) else ()
    return {name: inner if isinstance(inner, dict) else {} for name, inner in items}


def not_strings(function: Json) -> frozenset[str]:
    def takes_string(schema: Any) -> bool:
        match schema:
            case {"type": "string"} | {"enum": [str(), *_]}:
                return True
            case {"type": [*types]}:
                return "string" in types
            case {"anyOf": [*choices]} | {"oneOf": [*choices]}:
                return any(map(takes_string, choices))
        return False

    return frozenset(name for name, it in _properties(function).items() if not takes_string(it))
