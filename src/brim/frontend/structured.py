"""From a request's schema, pattern or grammar to one checked grammar for the engine."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from brim.config.declare import Json
from brim.engine.grammar import COMPILE_UNITS, limits
from brim.engine.messages import Grammar
from brim.errors import RequestError
from brim.frontend.checker import Checker
from brim.inputs.tokenizer import Tokenizer
from brim.outputs.formats import MARKER

MAX_GRAMMAR_CHARS = 128 << 10
TEXT = "/(?s:.*)/"  # any text, but no special token
_SPACES = r"[ \t\n\r]{1,40}"  # with no limit, a model that is at a loss never stops
_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
_KINDS = "json", "regex", "choice", "grammar", "json_object", "structural_tag"


class StructuredOutputsParams(Struct, kw_only=True):
    """What the output must be. Give exactly one of the first six."""

    json: Json | str | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark
    json_object: bool | None = None
    structural_tag: Json | str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False  # brim's schemas are closed in any case
    whitespace_pattern: str | None = None


class Constrained(Struct, kw_only=True):
    """All the spellings of structured output, of which a request may use one."""

    response_format: Json | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Json | str | None = None


def _asked(params: Constrained) -> Iterator[tuple[str, StructuredOutputsParams]]:
    for field in ("structured_outputs", "guided_decoding"):
        if (given := getattr(params, field)) is not None:
            yield field, given
    spaces: Json = {"whitespace_pattern": params.guided_whitespace_pattern}
    for field in (
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "structural_tag",
    ):
        if (value := getattr(params, field)) is not None:
            yield field, StructuredOutputsParams(**{field.removeprefix("guided_"): value}, **spaces)
    match params.response_format:
        case None | {"type": "text"}:
            return
        case {"type": "json_object"}:
            kind: Json = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            kind = {"json": schema}
        case {"type": "structural_tag"}:
            kind = {"structural_tag": params.response_format}
        case _:
            raise RequestError(
                "`response_format` must be of type text, json_object, structural_tag, or "
                "json_schema with a `json_schema.schema`.",
                "response_format",
            )
    yield "response_format", StructuredOutputsParams(**kind, **spaces)


@dataclasses.dataclass(frozen=True)
class Grammars:
    """What all of one model's grammars have in common."""

    tokenizer: Tokenizer
    tokenizer_path: str
    eos_ids: tuple[int, ...]
    pool_bytes: int
    any_whitespace: bool
    checker: Checker = dataclasses.field(default_factory=lambda: Checker(limits(COMPILE_UNITS)))

    @cached_property
    def markers(self) -> dict[str, int]:
        """The tokens that no text in a grammar matches, and which have to be named by id."""
        added = self.tokenizer.backend.get_added_tokens_decoder()
        return {
            token.content: number
            for number, token in added.items()
            if token.special or (token.content[0], token.content[-1]) == ("<", ">")
        }

    def of(self, params: Constrained) -> Grammar | None:
        rules = Rules(self)
        start = rules.asked(params)
        return rules.grammar(start) if start else None


class Rules:
    """A grammar while it is put together. Methods return expressions, in llguidance's Lark."""

    def __init__(self, grammars: Grammars) -> None:
        self.field = "tools"  # the one that errors name
        self._grammars = grammars
        self._rules: dict[tuple[str, str], str] = {}  # each one's name, so that none is repeated
        self._others: dict[str, str] = {}  # likewise for whole grammars, as JSON
        self._spaces = _SPACES if grammars.any_whitespace else None

    def asked(self, params: Constrained) -> str | None:
        """What the request says that its answer must be, if anything."""
        asked = list(_asked(params))
        if not asked:
            return None
        self.field, wanted = asked[0]
        kinds = [kind for kind in _KINDS if getattr(wanted, kind) not in (None, False)]
        if len(asked) > 1 or len(kinds) != 1:
            raise self._error(f"give one constraint, which is one of {', '.join(_KINDS)}")
        self._spaces = wanted.whitespace_pattern or self._spaces
        if wanted.disable_any_whitespace:
            self._spaces = None
        if wanted.json is not None or wanted.json_object:
            return self.schema({"type": "object"} if wanted.json is None else wanted.json)
        if wanted.structural_tag is not None:
            return self._tagged(self._object(wanted.structural_tag))
        if wanted.choice is not None:
            if not wanted.choice:
                raise self._error("there must be something to choose from")
            return self.either(map(_quoted, wanted.choice))
        from llguidance import gbnf_to_lark, regex_to_lark

        self._check_length(source := wanted.regex or wanted.grammar or "")
        if wanted.regex is not None:  # Its digits and letters are ASCII, as in JSON schemas.
            return self._other({"lark_grammar": f"start: /{regex_to_lark(source, 'dw')}/"})
        if not _GBNF_ROOT.search(source):
            return self._other({"lark_grammar": source})
        try:
            return self._other({"lark_grammar": gbnf_to_lark.gbnf_to_lark(source)})
        except Exception as error:  # the library raises nothing narrower
            raise self._error(f"it is not valid GBNF: {error}") from None

    def either(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def rule(self, expression: str, options: str = "") -> str:
        return self._rules.setdefault((options, expression), f"rule{len(self._rules)}")

    def literal(self, text: str) -> str:
        markers = self._grammars.markers
        parts = MARKER.split(text)
        words = (f"<[{markers[it]}]>" if it in markers else _quoted(it) for it in parts if it)
        return " ".join(words) or '""'

    def through(self, marker: str) -> str:
        """Any text, as far as the end of the first `marker`."""
        if (first := MARKER.match(marker)) and first[0] in self._grammars.markers:
            return f"{TEXT} {self.literal(marker)}"
        return self.rule(f"{TEXT} {_quoted(marker)}", "[lazy]")

    def schema(self, schema: Json | str, lenient: bool = False) -> str:
        """With `lenient`, keywords that llguidance cannot enforce are passed over, not refused."""
        style: Json = {"whitespace_pattern": self._spaces}
        if self._spaces is None:
            style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        style |= {"lenient": lenient, "coerce_one_of": lenient}
        return self._other({"json_schema": _tidied(self._object(schema)) | {"x-guidance": style}})

    def arguments(self, function: Json) -> str:
        """A function's, as a JSON object."""
        schema = {"type": "object"} | (function.get("parameters") or {})
        if not schema.get("properties") and schema.keys() <= {"type", "properties", "required"}:
            schema["additionalProperties"] = False
        return self.schema(schema, lenient=not function.get("strict"))

    def _tagged(self, tag: Json) -> str:
        """Free text, in which each trigger starts one of the structures that begin with it."""
        try:
            choices = [
                self.through(trigger)
                + " "
                + self.either(
                    f"{self.literal(each['begin'].removeprefix(trigger))} "
                    f"{self.schema(each['schema'])} {self.literal(each['end'])}"
                    for each in tag["structures"]
                    if each["begin"].startswith(trigger)
                )
                for trigger in tag["triggers"]
            ]
        except (KeyError, TypeError, AttributeError):
            raise self._error(
                "a structural tag needs `triggers`, and `structures` with `begin`, `schema`, `end`"
            ) from None
        return f"{self.either(choices)}* {TEXT}"

    def grammar(self, start: str) -> Grammar:
        grammars = self._grammars
        grammars.tokenizer.require()
        if not grammars.eos_ids:
            raise self._error("this model has no EOS token with which to end")
        # Where only one text can follow, the model still chooses how to cut it into tokens.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        lines += (f"{name}{options}: {it}" for (options, it), name in self._rules.items())
        others = (json.loads(it) | {"name": name} for it, name in self._others.items())
        whole = {"grammars": [{"lark_grammar": "\n".join(lines)}, *others]}
        self._check_length(text := json.dumps(whole, separators=(",", ":")))
        if fault := grammars.checker.fault(text):
            raise self._error(fault)
        return Grammar(text, grammars.tokenizer_path, grammars.eos_ids, grammars.pool_bytes)

    def _other(self, grammar: Json) -> str:
        return "@" + self._others.setdefault(json.dumps(grammar), f"grammar{len(self._others)}")

    def _object(self, given: Json | str) -> Json:
        """A copy, which may be edited."""
        try:
            self._check_length(text := given if isinstance(given, str) else json.dumps(given))
            value = json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise self._error(f"it is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise self._error("it must be a JSON object")
        return value

    def _check_length(self, text: str) -> None:
        if len(text) > MAX_GRAMMAR_CHARS:
            raise self._error(f"it has over {MAX_GRAMMAR_CHARS:,} characters")

    def _error(self, why: str) -> RequestError:
        return RequestError(f"`{self.field}` cannot be enforced: {why}.", self.field)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _tidied(schema: Json) -> Json:
    """Descriptions go, and objects that list their properties get no others unless they ask to.

    The output is valid either way, but a model that may go on inventing keys often does. Schemas
    that combine several lists of properties are left as they are.
    """
    found, left, combined = [], [schema], False
    while left:
        node = left.pop()
        for key in ("description", "title", "default", "examples"):
            node.pop(key, None)
        combined |= "allOf" in node
        combined |= "properties" in node and not node.keys().isdisjoint(("anyOf", "oneOf", "$ref"))
        inner = [node.get("items"), node.get("additionalProperties")]
        for key in ("properties", "$defs", "definitions", "anyOf", "oneOf", "prefixItems"):
            group = node.get(key)
            if isinstance(group, dict | list):
                inner += group.values() if isinstance(group, dict) else group
        left += (each for each in inner if isinstance(each, dict))
        match node.get("properties"), node.get("required", []):
            case dict(listed), list(required) if listed and "minProperties" not in node:
                if all(isinstance(name, str) and name in listed for name in required):
                    found.append(node)
    for node in () if combined else found:
        node.setdefault("additionalProperties", False)
    return schema
