"""Where every request is checked, tokenized and priced before it can cost anything."""

import asyncio
import dataclasses
import hashlib
from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from brim.config.options import Options
from brim.engine.messages import Grammar, Sampling
from brim.errors import RequestError
from brim.frontend.defaults import Defaults, resolve
from brim.frontend.params import UNSUPPORTED, Params, Prompt, Request, asks_for_something
from brim.frontend.structured import Grammars
from brim.inputs.attachments import Rendered
from brim.inputs.chat import ChatTemplate, Conversation, read_template, template_sources
from brim.inputs.tokenizer import Tokenizer
from brim.memory.admission import (
    MIB,
    POSITION_BYTES,
    Shares,
    parsing_bytes,
    prompt_token_bytes,
    request_bytes,
    work_bytes,
)
from brim.startup import Launch

if TYPE_CHECKING:
    from brim.frontend.vision import Attached, Vision

Input = str | list[int] | Rendered

MAX_PHRASE_CHARS = 1024  # a stop string or a bad word
MAX_BAD_WORDS = 1024
_LOWEST_TEMPERATURE = 0.01


def refuse_unsupported(fields: Iterable[tuple[str, Any]]) -> None:
    for field, value in fields:
        if value is not None and field in UNSUPPORTED and asks_for_something(field, value):
            raise RequestError(f"`{field}`: brim does not support {UNSUPPORTED[field]}.", field)


def _check_range(field: str, value: int, low: int, high: int, source: str = "") -> int:
    if not low <= value <= high:
        raise RequestError(f"`{field}` must be from {low} to {high}{source}, not {value}.", field)
    return value


def _check_phrases(field: str, phrases: list[str], most: int) -> list[str]:
    if len(phrases) > most:
        raise RequestError(f"`{field}` has {len(phrases)} entries; the limit is {most}.", field)
    if not all(0 < len(phrase) <= MAX_PHRASE_CHARS for phrase in phrases):
        raise RequestError(f"Each of `{field}` needs 1 to {MAX_PHRASE_CHARS} characters.", field)
    return phrases


class Door:
    """Its plain methods keep no state, and may be called from any thread."""

    def __init__(self, launch: Launch) -> None:
        options: Options = launch.options
        self._options = options
        self.limits = launch.plan.blueprint.limits
        self.shares = Shares.of(
            launch.plan.front_end_bytes, launch.plan.media_bytes, options.enable_responses_api_store
        )
        self.defaults = Defaults.load(options, launch.files, launch.plan.blueprint.config)
        self.tokenizer, sources = Tokenizer(None, {}), {}
        if not options.skip_tokenizer_init:
            self.tokenizer = Tokenizer.load(launch.tokenizer_files)
            sources = template_sources(launch.tokenizer_files, self.tokenizer.config)
        self.vision: Vision | None = None
        if self.limits.max_media_tokens:
            from brim.frontend import vision

            self.vision = vision.Vision(launch, self.tokenizer, self.shares)
        self.templates = {name: self.template(source) for name, source in sources.items()}
        if options.chat_template:
            self.templates = {"default": self.template(read_template(options.chat_template))}
            self.templates["default"].check()
        self._counting = asyncio.Lock()
        eos = [self.tokenizer.eos_id, *self.defaults.eos_ids]
        self._eos_ids = [i for i in eos if i is not None and 0 <= i < self.limits.vocab_size]
        self.grammars = Grammars(
            self.tokenizer,
            "" if self.tokenizer.absent else str(launch.tokenizer_files.find("tokenizer.json")),
            tuple(dict.fromkeys(self._eos_ids)),
            launch.plan.grammar_pool_bytes,
            not options.structured_outputs_config.disable_any_whitespace,
        )

    def template(self, source: str) -> ChatTemplate:
        variables = self.tokenizer.special_tokens | self._options.default_chat_template_kwargs
        form = self._options.chat_template_content_format
        if self.vision is None:
            return ChatTemplate(source, variables, form)
        placeholders = self.vision.processor.placeholders
        return ChatTemplate(source, variables, form, placeholders, self._check_size)

    def _check_size(self, given: Any) -> None:
        """A body may be larger by its files. This refuses one whose "files" turn out to be text."""
        if not self.shares.files:
            return
        with suppress(UnicodeError):  # the tokenizer has words for that
            if parsing_bytes(msgspec.json.encode(given, enc_hook=str)) > self.shares.parsing:
                raise RequestError(
                    f"The prompt's text is over the limit of about {self.shares.max_text_bytes:,} "
                    "bytes. Send less at once, or raise --memory-budget.",
                    status=413,
                )

    def render(self, chat: Conversation) -> Rendered:
        name = "tool_use" if chat.tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise RequestError(
                "This model has no chat template. Give one with --chat-template, or send a "
                "plain prompt.",
                "messages",
            )
        return self.templates[name].render(chat)

    async def ids(self, given: str | Rendered, add_special_tokens: bool) -> "array[int]":
        """All the ids that the engine would get, however many."""
        text = given if isinstance(given, str) else given.text
        self._check_size(text)
        encode = partial(self.tokenizer.encode_all, text, add_special_tokens)
        async with self._counting:  # the plan has room for one piece of text in the tokenizer
            ids = encode() if len(text) < 8192 else await asyncio.to_thread(encode)
        if self.vision is None or not (attached := self._attach(given, ids, Params())):
            return ids
        with ExitStack() as held:
            return (await self.vision.see(ids, attached, POSITION_BYTES, held)).ids

    def _attach(self, given: Input, ids: "array[int]", params: Params) -> "Attached | None":
        for name in ("mm_processor_kwargs", "media_io_kwargs"):
            if getattr(params, name) and not self._options.trust_request_mm_kwargs:
                raise RequestError(f"`{name}` needs --trust-request-mm-kwargs.", name)
        if not isinstance(given, Rendered) or not given.attachments:
            return None
        if self.vision is None:
            raise RequestError("This model, as it was started, takes no images or videos.")
        if params.truncate_prompt_tokens is not None:
            raise RequestError(
                "`truncate_prompt_tokens` cannot cut a prompt that has images or videos.",
                "truncate_prompt_tokens",
            )
        return self.vision.check(given.attachments, ids, params)

    async def _see(self, attached: "Attached", request: Request, held: ExitStack) -> Request:
        """Until now, the prompt has had one placeholder for each attachment."""
        assert self.vision
        [prompt] = request.prompts
        each = POSITION_BYTES + prompt_token_bytes(request.n, prompt.sampling.prompt_logprobs)
        seen = await self.vision.see(prompt.ids, attached, each, held)
        sampling = self._fit(prompt.sampling, len(seen.ids), "messages")
        extras = request.extras | {"media": seen.media, "positions": seen.positions}
        return dataclasses.replace(
            request, prompts=[Prompt(seen.ids, None, sampling)], extras=extras
        )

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
        return _check_range(field, count, 0, self.limits.max_logprobs, " (--max-logprobs)")

    def prepare(
        self,
        inputs: Sequence[Input],
        params: Params,
        *,
        add_special_tokens: bool,
        logprobs: int | None = None,
        echo: bool = False,
        kept_chars: int = 0,
        field: str = "prompt",
        grammar: Grammar | None = None,
    ) -> Request:
        """`echo` keeps the prompts' text, and allows a request that generates nothing.

        `kept_chars` is other text that the caller holds until the end. `field` is the protocol's
        name for the inputs. `grammar` replaces any that `params` ask for.
        """
        options = self._options
        if not 0 < len(inputs) <= options.max_completion_prompts:
            raise RequestError(
                f"`{field}` must hold 1 to {options.max_completion_prompts} prompts.", field
            )
        grammar = grammar or self.grammars.of(params)
        sampling = self._sampling(params, logprobs, grammar, least_tokens=0 if echo else 1)
        n = _check_range("n", 1 if params.n is None else params.n, 1, options.max_n_sequences)
        if n > 1 and sampling.temperature == 0:
            raise RequestError(f"`n` must be 1 when `temperature` is 0, not {n}.", "n")
        stop = [params.stop] if isinstance(params.stop, str) else params.stop or []
        if _check_phrases("stop", stop, options.max_stop_strings):
            self.tokenizer.require()
        priority = _check_range("priority", params.priority or 0, -(2**63), 2**63 - 1)
        if priority and options.scheduling_policy != "priority":
            raise RequestError("`priority` needs --scheduling-policy priority.", "priority")
        if params.cache_salt == "":
            raise RequestError("`cache_salt` must not be empty.", "cache_salt")

        lists = sampling.logit_bias, sampling.allowed_token_ids or (), sampling.stop_token_ids
        entries = len(inputs) * (sum(map(len, (*lists, *sampling.bad_words))) + len(stop))
        kept_chars += sum(map(len, stop)) + 2 * n * len(inputs) * max(map(len, stop), default=0)
        kept_chars += len(grammar.text) * len(inputs) if grammar else 0
        prompts, work = [], 0
        for each in inputs:
            given = each.text if isinstance(each, Rendered) else each
            ids = self._tokenize(given, params, sampling, add_special_tokens, field)
            fitted = self._fit(sampling, len(ids), field)
            attached = self._attach(each, ids, params)
            assert not attached or len(inputs) == 1
            as_given = echo and params.truncate_prompt_tokens is None
            text = given if as_given and isinstance(given, str) else None
            prompts.append(Prompt(ids, text, fitted))
            kept_chars += len(text or "")
            work += work_bytes(len(ids), n, fitted.max_tokens, logprobs, fitted.prompt_logprobs)
            cost = request_bytes(work, entries, kept_chars)
            if cost > self.shares.work:
                raise RequestError(
                    f"This request could need {cost / MIB:,.1f} MiB or more for its tokens and "
                    f"log-probabilities, and the limit is {self.shares.work / MIB:,.1f} MiB. Lower "
                    "`max_tokens`, `n`, the logprobs or the number of prompts, or raise "
                    "--memory-budget.",
                    "n" if n > 1 else "max_tokens",
                )
        salt = params.cache_salt
        return Request(
            prompts,
            n,
            stop,
            include_stop=bool(params.include_stop_str_in_output),
            skip_special_tokens=params.skip_special_tokens,
            silent_stop_id=self._eos_ids[0] if self._eos_ids and not params.ignore_eos else None,
            priority=priority,
            salt=hashlib.sha256(salt.encode()).digest() if salt else b"",
            cost_bytes=cost,
            steps=(partial(self._see, attached),) if attached else (),
        )

    def _sampling(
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
            max_tokens = _check_range(
                "max_tokens", params.max_tokens, least_tokens, context, " (--max-model-len)"
            )
        max_tokens = min(max_tokens, self.defaults.max_tokens_cap or context)
        min_tokens = _check_range(
            "min_tokens", params.min_tokens or 0, 0, max_tokens, " (`max_tokens`)"
        )
        seed = None if params.seed == -1 else params.seed
        _check_range("seed", seed or 0, -(2**63), 2**64 - 1)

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
        stop_ids = stop_ids if params.ignore_eos and not grammar else stop_ids.union(self._eos_ids)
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
        for word in _check_phrases("bad_words", words, MAX_BAD_WORDS):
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

    def _tokenize(
        self, given: str | list[int], params: Params, sampling: Sampling, special: bool, field: str
    ) -> "array[int]":
        """Unless it is to be truncated, an over-long prompt is read only until that is certain."""
        context, keep = self.limits.max_model_len, params.truncate_prompt_tokens
        if keep == -1:
            keep = max(context - (1 if params.max_tokens is None else sampling.max_tokens), 1)
        elif keep is not None:
            _check_range("truncate_prompt_tokens", keep, 1, context, " (--max-model-len)")
        ids = array("i")
        if isinstance(given, str):
            self._check_size(given)
        for run in self.tokenizer.encode(given, special) if isinstance(given, str) else [given]:
            self.check_ids(field, run)
            ids.extend(run)
            if keep is None:
                if len(ids) > context:
                    break
            elif params.truncation_side != "right":
                del ids[:-keep]
            elif len(ids) >= keep:
                return ids[:keep]
        if not ids:
            raise RequestError(f"`{field}` must not be empty.", field)
        return ids

    def _fit(self, sampling: Sampling, prompt_tokens: int, field: str) -> Sampling:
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
