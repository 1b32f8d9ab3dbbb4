"""The workloads, and the prompts that every server gets for them."""

import random
import re
import sys
from dataclasses import dataclass

from tokenizers import Tokenizer


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt: int
    output: int
    prefix: int = 0


WORKLOADS = {
    "solo": Workload(clients=1, requests=4, prompt=32, output=128),
    "chat": Workload(clients=16, requests=32, prompt=128, output=64),
    "crowd": Workload(clients=64, requests=64, prompt=32, output=64),
    "long": Workload(clients=1, requests=3, prompt=2048, output=16),
    "shared": Workload(clients=8, requests=16, prompt=32, output=32, prefix=1024),
}


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: int


@dataclass(frozen=True)
class Plan:
    workload: Workload
    warmup: list[Prompt]
    timed: list[Prompt]


def make_plans(tokenizer: Tokenizer, text: str, seed: int, names: list[str]) -> dict[str, Plan]:
    """Cuts prompts from the shuffled prose paragraphs of `text`, using no passage twice."""
    unique = dict.fromkeys(" ".join(p.split()) for p in re.split(r"\n\s*\n", text))
    prose = [p for p in unique if len(p) > 80 and len(re.findall(r"[\w ]", p)) > 0.85 * len(p)]
    random.Random(seed).shuffle(prose)
    ids = tokenizer.encode("\n\n".join(prose), add_special_tokens=False).ids

    def take(count: int) -> str:
        if len(ids) < count:
            sys.exit("the text has too little prose: about 30,000 tokens are needed")
        piece = tokenizer.decode(ids[:count])
        del ids[:count]
        return piece

    def prompts(count: int, length: int, prefix: str = "") -> list[Prompt]:
        texts = [prefix + take(length) for _ in range(count)]
        return [Prompt(text, len(tokenizer.encode(text).ids)) for text in texts]

    # Every workload is cut, so that its prompts do not depend on which others are chosen.
    plans = {
        name: Plan(w, prompts(w.clients, w.prompt), prompts(w.requests, w.prompt, take(w.prefix)))
        for name, w in WORKLOADS.items()
    }
    return {name: plans[name] for name in names}
