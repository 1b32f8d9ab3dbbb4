"""gpt-oss's dialect: reasoning, calls and the answer are each a message on a channel."""

from openai_harmony import HarmonyEncoding

from brim.config.options import Options
from brim.errors import RequestError
from brim.frontend.dialect import Dialect, Expected, Thought, Wanted
from brim.frontend.door import Door
from brim.frontend.structured import TEXT, Rules
from brim.inputs.attachments import Rendered
from brim.inputs.chat import Conversation
from brim.outputs.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START, HarmonySyntax

_THOUGHT = Thought(f"{CHANNEL}analysis{MESSAGE}", END)


class HarmonyDialect(Dialect):
    def __init__(self, door: Door, options: Options, encoding: HarmonyEncoding) -> None:
        super().__init__(door, options)
        self._encoding = encoding

    def render(self, chat: Conversation) -> Rendered:
        return self._door.render(chat)

    def _expect(
        self, chat: Conversation, prompt: Rendered, wanted: Wanted, rules: Rules
    ) -> Expected:
        begun, apart = chat.continue_final_message, self._reasoning_parser != "none"
        if begun and wanted.instead_of_calls is None:
            raise RequestError("No call can follow an answer that has begun.", "tool_choice")
        start = wanted.answer
        if not begun and (wanted.answer or wanted.constrains_calls):
            start = _reply(rules, wanted)
        names = frozenset(wanted.functions)
        return Expected(
            HarmonySyntax(self._encoding, apart, begun, names, wanted.parallel),
            start,
            None if begun else _THOUGHT,
            special=True,
            syntax_chars=sum(32 + len(name) for name in names),
            parser_chars=1024,
        )


def _reply(rules: Rules, wanted: Wanted) -> str:
    """Reasoning, then an answer or one call. The model's stop token ends either."""
    word = rules.literal
    onward = rules.rule(f"{word(MESSAGE)} {TEXT} {word(f'{END}{START}assistant')}")
    as_json = rules.rule(f"({word(f' {CONSTRAIN}json')} | {word(' json')})? {word(MESSAGE)}")
    endings = []
    if wanted.instead_of_calls:
        endings.append(f"{word(f'{CHANNEL}final')} {as_json} {wanted.instead_of_calls}")
    if wanted.functions:
        commentary, calls = word(f"{CHANNEL}commentary"), []
        for name, function in wanted.functions.items():
            to = word(f" to=functions.{name}")  # which may come before the channel or after it
            header = f"({commentary} {to} | {to} {commentary}) {as_json}"
            calls.append(f"{header} {rules.arguments(function)}")
        endings.append(f"({commentary} {onward})? {rules.either(calls)}")
    return f"({word(f'{CHANNEL}analysis')} {onward})? {rules.either(endings)}"
