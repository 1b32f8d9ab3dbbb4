"""Tools and reasoning in one model's own terms: what it is told, and what it may answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import msgspec

from brim.config.declare import Json
from brim.config.options import Options
from brim.engine.messages import ThinkingBudget
from brim.errors import RequestError
from brim.frontend.door import Door
from brim.frontend.params import Params, Request
from brim.frontend.structured import TEXT, Rules
from brim.inputs.attachments import Rendered
from brim.inputs.chat import Conversation, functions_of
from brim.outputs.parser import Syntax


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the only functions that may be called
    parallel: bool = True


@dataclass(frozen=True)
class Wanted:
    """What a request asks of its reply. Expressions are those of `Rules`."""

    functions: dict[str, Json]  # that may be called
    parallel: bool
    answer: str | None  # the expression for its structured output
    constrains_calls: bool  # whether a grammar must hold calls to their schemas
    instead_of_calls: str | None  # the expression for what it then allows in their place


class Budget(NamedTuple):
    """A limit on reasoning. One that is not `strict` is passed over if it cannot be enforced."""

    tokens: int  # -1 is no limit
    strict: bool = True


class Thought(NamedTuple):
    """The markers around reasoning."""

    opening: str  # empty if the prompt has opened it
    closing: str
    call: str = ""  # what starts a call, if that ends the reasoning too


@dataclass(frozen=True)
class Expected:
    """What follows one prompt."""

    syntax: Syntax | None  # None if it can only be text
    grammar: str | None  # the expression for the whole reply, if it is constrained
    thought: Thought | None = None
    special: bool = False  # whether the parser needs to see special tokens
    syntax_chars: int = 0  # held for the request
    parser_chars: int = 0  # and for each of its choices


class Dialect(ABC):
    def __init__(self, door: Door, options: Options) -> None:
        self._door, self._options = door, options
        settings = options.structured_outputs_config
        self._reasoning_parser = options.reasoning_parser or settings.reasoning_parser

    @abstractmethod
    def render(self, chat: Conversation) -> Rendered: ...

    @abstractmethod
    def _expect(
        self, chat: Conversation, prompt: Rendered, wanted: Wanted, rules: Rules
    ) -> Expected: ...

    def prepare(
        self,
        chat: Conversation,
        params: Params,
        choice: ToolChoice,
        field: str = "messages",
        kept_chars: int = 0,
        budget: Budget | None = None,
        **how: Any,
    ) -> tuple[Request, Syntax | None]:
        """The request, and how to parse its replies if they may be more than text."""
        prompt, form = self.render(chat), (params.response_format or {}).get("type", "text")
        if chat.continue_final_message and form != "text":
            raise RequestError(
                "A format holds for a whole message, so it cannot continue one.", "response_format"
            )
        rules, functions = Rules(self._door.grammars), self._callable(chat, choice)
        answer, required = rules.asked(params), choice.mode == "required"
        strict = choice.names is not None or any(it.get("strict") for it in functions.values())
        constrains_calls = bool(functions and (answer or strict or required))
        instead = None if required else answer or TEXT
        wanted = Wanted(functions, choice.parallel, answer, constrains_calls, instead)
        expected = self._expect(chat, prompt, wanted, rules)
        params.skip_special_tokens &= not expected.special
        kept_chars += expected.syntax_chars + expected.parser_chars * max(params.n or 1, 1)
        grammar = rules.grammar(expected.grammar) if expected.grammar else None
        request = self._door.prepare(
            [prompt], params, grammar=grammar, field=field, kept_chars=kept_chars, **how
        )
        if budget and budget.tokens >= 0 and expected.thought:
            request = self._with_budget(request, expected.thought, budget)
        return request, expected.syntax

    def _callable(self, chat: Conversation, choice: ToolChoice) -> dict[str, Json]:
        functions = functions_of(chat.tools or []) if choice.mode != "none" else {}
        if unknown := set(choice.names or ()) - functions.keys():
            name = min(unknown)[:200]
            raise RequestError(
                f"`tool_choice` names `{name}`, which is not in `tools`.", "tool_choice"
            )
        if choice.names is not None:
            functions = {name: functions[name] for name in choice.names}
        if choice.mode == "required" and not functions:
            raise RequestError("`tool_choice` needs a function in `tools`.", "tool_choice")
        if choice.mode == "auto" and functions and not self._options.enable_auto_tool_choice:
            raise RequestError(
                '`tool_choice` "auto" needs --enable-auto-tool-choice.', "tool_choice"
            )
        return functions

    def _with_budget(self, request: Request, thought: Thought, budget: Budget) -> Request:
        [prompt] = request.prompts
        opening, closing, call = map(self._door.tokenizer.encode_all, thought)
        at = len(opening) + max(budget.tokens, 1)  # a new line may come before the opening
        if at + 1 >= prompt.sampling.max_tokens or (len(closing) != 1 and not budget.strict):
            return request
        if len(closing) != 1:
            raise RequestError(
                f"A budget for reasoning needs `{thought.closing}` to be one token, and in this "
                "model it is not. Use `max_tokens`.",
                "thinking_token_budget",
            )
        # Two tokens tell `<|channel|>analysis`. A later one may merge with the text after it.
        opened = opening[:2].tolist() or None
        thinking = ThinkingBudget(at, closing[0], opened, call[0] if len(call) == 1 else None)
        sampling = msgspec.structs.replace(prompt.sampling, thinking=thinking)
        return replace(request, prompts=[replace(prompt, sampling=sampling)])
