"""Checks a request's sampling fields, and fills in the defaults."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from brim.engine.messages import Grammar, Sampling
from brim.errors import RequestError
from brim.frontend.defaults import Defaults, resolve
from brim.frontend.params import Params
from brim.inputs.tokenizer import Tokenizer
from brim.ops.buffers import Limits

MAX_PHRASE_CHARS = 1024  # a stop string or a bad word
MAX_BAD_WORDS = 1024
_LOWEST_TEMPERATURE = 0.01


def check_range(field: str, value: int, low: int, high: int, source: str = "") -> int:
    if not low <= value <= high:
        raise RequestError(f"`{field}` must be from {low} to {high}{source}, not {value}.", field)
    return value


def check_phrases(field: str, phrases: list[str], most: int) -> list[str]:
    if len(phrases) > most:
        raise RequestError(f"`{field}` has {len(phrases)} entries; the limit is {most}.", field)
    if not all(0 < len(phrase) <= MAX_PHRASE_CHARS for phrase in phrases):
        raise RequestError(f"Each of `{field}` needs 1 to {MAX_PHRASE_CHARS} characters.", field)
    return phrases


@dataclass(frozen=True)
class Sampler:
    limits: Limits
    defaults: Defaults
    tokenizer: Tokenizer
    eos_ids: list[int]

    def check_ids(self, field: str, ids: Collection[int]) -> None:
        size = self.limits.vocab_size
        if ids and (min(ids) < 0 or max(ids) >= size):
            wrong = next(token for token in ids if not 0 <= token < size)
            raise RequestError(
                f"`{field}` has the token id {wrong}, outside the vocabulary (0 to {size - 1}).",
                field,
            )

    def check_logprobs(self, field: str, count: int | None) -> int | None:
        if count is None:
            return None
        count = self.limits.vocab_size if count == -1 else count
        return check_range(field, count, 0, self.limits.max_logprobs, " (--max-logprobs)")

    def check(
        self, params: Params, logprobs: int | None, grammar: Grammar | None, least_tokens: int
    ) -> Sampling:
        values = resolve(params, self.defaults.sampling)
        if values["temperature"]:
            values["temperature"] = max(values["temperature"], _LOWEST_TEMPERATURE)
        if not 0 < values["top_k"] < self.limits.vocab_size:
            values["top_k"] = 0

        context = self.limits.max_model_len
        max_tokens = self.defaults.max_tokens or context
        if params.max_tokens is not None:
            max_tokens = check_range(
                "max_tokens", params.max_tokens, least_tokens, context, " (--max-model-len)"
            )
        max_tokens = min(max_tokens, self.defaults.max_tokens_cap or context)
        min_tokens = check_range(
            "min_tokens", params.min_tokens or 0, 0, max_tokens, " (`max_tokens`)"
        )
        seed = None if params.seed == -1 else params.seed
        check_range("seed", seed or 0, -(2**63), 2**64 - 1)

        bias, allowed = params.logit_bias or {}, params.allowed_token_ids
        self.check_ids("logit_bias", bias)
        self.check_ids("allowed_token_ids", allowed or ())
        self.check_ids("stop_token_ids", params.stop_token_ids or ())
        if any(value != value for value in bias.values()):
            raise RequestError("`logit_bias` has a value that is not a number.", "logit_bias")
        if allowed == []:
            raise RequestError("`allowed_token_ids` must not be empty.", "allowed_token_ids")
        if allowed and grammar:
            raise RequestError(
                "`allowed_token_ids` cannot go with structured output.", "allowed_token_ids"
            )
        stop_ids = frozenset(params.stop_token_ids or ())
        stop_ids = stop_ids if params.ignore_eos and not grammar else stop_ids.union(self.eos_ids)
        if min_tokens and allowed and stop_ids.issuperset(allowed):
            raise RequestError(
                "`allowed_token_ids` holds only stop tokens, which `min_tokens` forbids.",
                "allowed_token_ids",
            )
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            seed=seed,
            stop_token_ids=stop_ids,
            logit_bias={token: min(max(value, -100.0), 100.0) for token, value in bias.items()},
            allowed_token_ids=allowed,
            bad_words=self._bad_words(params.bad_words or []),
            logprobs=logprobs,
            prompt_logprobs=self.check_logprobs("prompt_logprobs", params.prompt_logprobs),
            grammar=grammar,
            **values,
        )

    def _bad_words(self, words: list[str]) -> list[list[int]]:
        """Each word as it starts a text, and as it follows a space."""
        forms: set[tuple[int, ...]] = set()
        total = 0
        for word in check_phrases("bad_words", words, MAX_BAD_WORDS):
            for text in {word.lstrip() or word, " " + word.lstrip()}:
                ids = self.tokenizer.encode_all(text)
                self.check_ids("bad_words", ids)
                forms.add(tuple(ids))
                total += len(ids)
            if total > 16 * MAX_BAD_WORDS:
                raise RequestError(
                    f"`bad_words` comes to over {16 * MAX_BAD_WORDS} tokens.", "bad_words"
                )
        return [list(form) for form in sorted(forms) if form]

    def fit(self, sampling: Sampling, prompt_tokens: int, field: str) -> Sampling:
        """Cut `max_tokens` down to the room that the prompt leaves."""
        context = self.limits.max_model_len
        room = context - prompt_tokens
        needed = max(sampling.min_tokens, min(sampling.max_tokens, 1))
        if room < needed:
            raise RequestError(
                f"This model's maximum context length is {context} tokens, but the prompt has at "
                f"least {prompt_tokens} and the output needs {needed}. Shorten the prompt, set "
                "`truncate_prompt_tokens`, or raise --max-model-len.",
                field,
            )
        return replace(sampling, max_tokens=room) if room < sampling.max_tokens else sampling
