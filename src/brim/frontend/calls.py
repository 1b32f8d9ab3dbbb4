"""A request's functions, and the grammar that holds a model's calls to them."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from brim.engine.messages import Grammar
from brim.errors import RequestError
from brim.frontend.structured import TEXT, Constrained, Rules
from brim.outputs.formats import ARGUMENTS, NAME, ToolFormat
from brim.outputs.parser import Syntax

Json = dict[str, Any]

_FUNCTION_NAME = re.compile(r"[^\s<>\[\]{}\"\\]{1,128}")


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the only functions that may be called
    parallel: bool = True


def reply_grammar(
    rules: Rules,
    params: Constrained,
    choice: ToolChoice,
    functions: dict[str, Json],
    syntax: Syntax | None,
) -> Grammar | None:
    """Calls are constrained if they are required or strict, or may stand in place of a schema."""
    start, marks = rules.asked(params), syntax.reasoning if syntax else None
    channel = rules.literal(marks.answer) if marks and marks.answer else ""
    start = start and f"{channel} {start}"
    strict = choice.names is not None or any(each.get("strict") for each in functions.values())
    if syntax and (form := syntax.tools) and (start or strict or choice.mode == "required"):
        before, after = form.call.partition(NAME)[0], form.call.partition(ARGUMENTS)[2]
        named = rules.either([_call_rule(rules, form, each) for each in functions.values()])
        rest = f"{named} {rules.literal(after)}"  # of the calls, from the first one's name on
        if choice.parallel and not form.alone:
            rest += f" ({rules.literal(form.separator + before)} {rest})*"
        rest = rules.rule(f"{rest} {rules.literal(form.closing)}")
        calls = f"{rules.literal(form.opening + before)} {rest}"
        if choice.mode == "required":
            start = calls
        elif start or channel or form.bare:  # either calls or an answer
            free = f"{channel} {TEXT}" if channel else r"/\s*[^{\s](?s:.*)/"
            start = rules.either([calls, start or free])
        else:  # text, which calls may follow
            lead = rules.literal((form.opening + before).removeprefix(form.triggers[0]))
            start = rules.either([TEXT, f"{rules.through(form.triggers[0])} {lead} {rest}"])
    if start and syntax and marks:
        thought = rf"{rules.through(marks.closing)} /\n{{1,2}}/?"
        if not syntax.thinking:
            thought = rf'("\n"? {rules.literal(marks.opening)} {thought})?'
        start = f"{thought} {start}"
    return rules.grammar(start) if start else None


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
    schema = {"type": "object"} | (function.get("parameters") or {})
    lenient = not function.get("strict")
    words = [rules.literal(function["name"] + between)]
    if (tags := form.elements) is None:
        if not schema.get("properties") and schema.keys() <= {"type", "properties", "required"}:
            schema["additionalProperties"] = False
        return f"{words[0]} {rules.schema(schema, lenient)}"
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


def functions_of(tools: list[Json]) -> dict[str, Json]:
    functions = {}
    for tool in tools:
        match tool:
            case {"function": {"name": str(name)} as function} if _FUNCTION_NAME.fullmatch(
                name
            ) and isinstance(function.get("parameters") or {}, dict):
                functions[name] = function
            case _:
                raise RequestError(
                    "Each of `tools` needs a `function`, with a `name` of up to 128 characters, "
                    "without spaces, quotes or brackets, and a JSON schema as its `parameters`.",
                    "tools",
                )
    return functions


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
