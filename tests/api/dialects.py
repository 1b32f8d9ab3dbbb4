"""A model's dialect and grammars, with no server."""

import threading
from array import array
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from brim.config.options import Options
from brim.engine.grammar import UNIT_BYTES, Guide, Guides, limits
from brim.engine.messages import Sampling
from brim.frontend.checker import Checker
from brim.frontend.dialect import Budget, ToolChoice
from brim.frontend.params import Params, Prompt, Request
from brim.frontend.structured import Grammars
from brim.frontend.templated import TemplateDialect
from brim.inputs.chat import ChatTemplate, Conversation
from brim.inputs.tokenizer import Tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "note": {"type": "string"},
    },
    "required": ["unit", "days"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
TOOLS = [
    {"function": {"name": "f", "parameters": SCHEMA, "strict": True}},
    {"function": {"name": "g"}},
]
CHECKER = Checker(limits(16))
HI = [{"role": "user", "content": "Hi"}]


class Model:
    """A dialect and guides around a vocabulary of bytes, and of `markers` if they are tokens."""

    def __init__(self, folder, template, markers=(), special=True):
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        vocab = {token: at for at, token in enumerate(["<end>", *sorted(spelling.alphabet())])}
        self.backend = backend = Backend(models.BPE(vocab, []))
        backend.pre_tokenizer, backend.decoder = spelling, decoders.ByteLevel()
        backend.add_special_tokens(["<end>"])
        (backend.add_special_tokens if special else backend.add_tokens)(list(markers))
        backend.save(path := str(folder / "tokenizer.json"))
        variables = {"bos_token": "", "eos_token": "</s>"}
        tokenizer, template = Tokenizer(backend, {}), ChatTemplate(template, variables)
        door = SimpleNamespace(
            tokenizer=tokenizer,
            templates={"default": template},
            render=template.render,
            grammars=Grammars(tokenizer, path, (0,), 16 * UNIT_BYTES, False, CHECKER),
            prepare=lambda *given, grammar, **how: Request(
                [Prompt([1], None, Sampling(99, grammar=grammar))], 0
            ),
        )
        self.dialect = TemplateDialect(door, Options())

    def ask(self, mode, thinking_tokens=-1, **params):
        self.params, chat = Params(**params), Conversation(HI, tools=TOOLS)
        request, self.syntax = self.dialect.prepare(
            chat, self.params, ToolChoice(mode), budget=Budget(thinking_tokens)
        )
        self.sampling = request.prompts[0].sampling

    def walk(self, choose):
        """The tokens that `choose` takes from those allowed, or None if it has to give up."""
        woken, tokens = threading.Event(), array("i", [1])
        guide = Guide(
            Guides(self.backend.get_vocab_size(), woken.set), self.sampling.grammar, tokens
        )
        while tokens[-1]:
            while not guide.ready():
                assert woken.wait(30)
                woken.clear()
            bits = np.unpackbits(np.frombuffer(guide.masks[0], np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            if (token := choose(allowed)) not in allowed:
                return None
            tokens.append(token)
        return tokens[1:-1].tolist()

    def allows(self, text):
        wanted = iter([*self.backend.encode(text).ids, 0])
        return self.walk(lambda allowed: next(wanted)) is not None
