"""Where every request is checked, tokenized and priced before it can cost anything."""

import asyncio
import hashlib
from array import array
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from brim.config.harmony import uses_harmony
from brim.engine.messages import Grammar, Sampling
from brim.errors import RequestError
from brim.frontend.adapters import Adapter, Adapters
from brim.frontend.defaults import Defaults
from brim.frontend.params import Common, Params, Prompt, Request, Step
from brim.frontend.sampling import Sampler, check_phrases, check_range
from brim.frontend.structured import Grammars
from brim.frontend.trained import saved_texts
from brim.inputs.attachments import Rendered
from brim.inputs.chat import ChatTemplate, Conversation, read_template, template_sources
from brim.inputs.tokenizer import PieceCache, Tokenizer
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
    from brim.inputs.harmony import Harmony

Text = str | Sequence[int]
Input = Text | Rendered


class Door:
    """Its plain methods keep no state, and may be called from any thread."""

    def __init__(self, launch: Launch) -> None:
        options, plan = launch.options, launch.plan
        self._options, self.task, self.context = options, plan.blueprint.task, plan.max_model_len
        if self.task in ("embed", "classify") and not options.max_model_len:
            trained_length = saved_texts(launch.files).max_seq_length
            self.context = min(self.context, trained_length or self.context)
        self.limits = replace(plan.blueprint.limits, max_model_len=self.context)
        self.draft_tokens = plan.blueprint.speculation.tokens if plan.blueprint.speculation else 0
        self.adapters = Adapters(options)
        self.shares = Shares.of(
            plan.front_end_bytes, plan.media_bytes, options.enable_responses_api_store
        )
        self.defaults = Defaults.load(options, launch.files, plan.blueprint.config)
        self.tokenizer, sources = Tokenizer(None, {}), {}
        if not options.skip_tokenizer_init:
            self.tokenizer = Tokenizer.load(launch.tokenizer_files)
            if options.enable_prefix_caching:  # a hit in either cache can be timed
                self.tokenizer.cache = PieceCache(self.shares.pieces)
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
        self.harmony: Harmony | None = None
        if uses_harmony(options, plan.blueprint.config):
            from brim.inputs import harmony

            self.harmony = harmony.Harmony(self.tokenizer, options.default_chat_template_kwargs)
            eos += self.harmony.stop_ids
        eos_ids = [i for i in eos if i is not None and 0 <= i < self.limits.vocab_size]
        self.sampler = Sampler(self.limits, self.defaults, self.tokenizer, eos_ids)
        self.check_ids, self.check_logprobs = self.sampler.check_ids, self.sampler.check_logprobs
        self.grammars = Grammars(
            self.tokenizer,
            "" if self.tokenizer.absent else str(launch.tokenizer_files.find("tokenizer.json")),
            tuple(dict.fromkeys(eos_ids)),
            plan.grammar_pool_bytes,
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
        if self.harmony and not self._options.chat_template:
            return self.harmony.render(chat)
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
        if isinstance(given, Rendered) and given.ids:
            return given.ids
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
        sampling = self.sampler.fit(prompt.sampling, len(seen.ids), "messages")
        extras = request.extras | {"media": seen.media, "positions": seen.positions}
        return replace(request, prompts=[Prompt(seen.ids, None, sampling)], extras=extras)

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
        adapter: Adapter | None = None,
    ) -> Request:
        """`echo` keeps the prompts' text, and allows a request that generates nothing.

        `kept_chars` is other text that the caller holds until the end. `field` is the protocol's
        name for the inputs. `grammar` replaces any that `params` ask for.
        """
        options = self._options
        if self.task != "generate":
            raise RequestError(f"This model does not generate text: its task is to {self.task}.")
        if not 0 < len(inputs) <= options.max_completion_prompts:
            raise RequestError(
                f"`{field}` must hold 1 to {options.max_completion_prompts} prompts.", field
            )
        grammar = grammar or self.grammars.of(params)
        sampling = self.sampler.check(params, logprobs, grammar, least_tokens=0 if echo else 1)
        n = check_range("n", 1 if params.n is None else params.n, 1, options.max_n_sequences)
        if n > 1 and sampling.temperature == 0:
            raise RequestError(f"`n` must be 1 when `temperature` is 0, not {n}.", "n")
        stop = [params.stop] if isinstance(params.stop, str) else params.stop or []
        if check_phrases("stop", stop, options.max_stop_strings):
            self.tokenizer.require()

        lists = sampling.logit_bias, sampling.stop_token_ids, stop, *sampling.bad_words
        allowed = len(sampling.allowed_token_ids or ()) // 2  # 41 bytes in each process's list
        entries = len(inputs) * (sum(map(len, lists)) + allowed)
        kept_chars += sum(map(len, stop)) + 2 * n * len(inputs) * max(map(len, stop), default=0)
        kept_chars += len(grammar.text) * len(inputs) if grammar else 0
        prompts, work = [], 0
        for each in inputs:
            given = (each.ids or each.text) if isinstance(each, Rendered) else each
            ids = self._prompt_ids(given, params, sampling, add_special_tokens, field)
            fitted = self.sampler.fit(sampling, len(ids), field)
            attached = self._attach(each, ids, params)
            assert not attached or len(inputs) == 1
            as_given = echo and params.truncate_prompt_tokens is None
            text = given if as_given and isinstance(given, str) else None
            prompts.append(Prompt(ids, text, fitted))
            kept_chars += len(text or "")
            work += work_bytes(len(ids), n, fitted.max_tokens, logprobs, fitted.prompt_logprobs)
            cost = request_bytes(work, entries, kept_chars)
            remedy = "Lower `max_tokens`, `n`, the logprobs or the number of prompts"
            self.check_cost(cost, remedy, "n" if n > 1 else "max_tokens")
        return self.request(
            prompts,
            params,
            cost,
            adapter,
            steps=(partial(self._see, attached),) if attached else (),
            n=n,
            stop=stop,
            include_stop=bool(params.include_stop_str_in_output),
            skip_special_tokens=params.skip_special_tokens,
            silent_stop_id=None if params.ignore_eos else next(iter(self.sampler.eos_ids), None),
        )

    def check_cost(self, cost_bytes: int, remedy: str, field: str) -> None:
        if cost_bytes > self.shares.work:
            raise RequestError(
                f"This request could need {cost_bytes / MIB:,.1f} MiB or more for its tokens and "
                f"results, and the limit is {self.shares.work / MIB:,.1f} MiB. {remedy}, or raise "
                "--memory-budget.",
                field,
            )

    def request(
        self,
        prompts: list[Prompt],
        params: Common,
        cost_bytes: int,
        adapter: Adapter | None = None,
        steps: tuple[Step, ...] = (),
        **fields: Any,
    ) -> Request:
        """What every request has. A protocol's `params` name an adapter as their `model`."""
        priority = check_range("priority", params.priority or 0, -(2**63), 2**63 - 1)
        if priority and self._options.scheduling_policy != "priority":
            raise RequestError("`priority` needs --scheduling-policy priority.", "priority")
        if (salt := params.cache_salt) == "":
            raise RequestError("`cache_salt` must not be empty.", "cache_salt")
        adapter = adapter or self.adapters.named.get(getattr(params, "model", None) or "")
        return Request(
            prompts,
            cost_bytes,
            priority=priority,
            salt=hashlib.sha256(salt.encode()).digest() if salt else b"",
            steps=(partial(self.adapters.use, adapter), *steps) if adapter else steps,
            **fields,
        )

    def tokenize(
        self,
        given: Text,
        special: bool,
        most: int,
        from_end: bool,
        field: str,
        salt: str | None = None,
    ) -> "array[int]":
        """The first or the last `most` ids. No more of a text is read than that needs."""
        ids = array("i")
        runs: Iterable[Sequence[int]]
        if isinstance(given, str):
            self._check_size(given)
            runs = self.tokenizer.encode(given, special, salt)
        else:
            runs = [given]
        for run in runs:
            self.check_ids(field, run)
            ids.extend(run)
            if from_end:
                del ids[:-most]
            elif len(ids) >= most:
                return ids[:most]
        return ids

    def _prompt_ids(
        self, given: Text, params: Params, sampling: Sampling, special: bool, field: str
    ) -> "array[int]":
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = max(self.context - (1 if params.max_tokens is None else sampling.max_tokens), 1)
        elif keep is not None:
            check_range("truncate_prompt_tokens", keep, 1, self.context, " (--max-model-len)")
        from_end = keep is not None and params.truncation_side != "right"
        most, salt = keep or self.context + 1, params.cache_salt or ""
        if ids := self.tokenize(given, special, most, from_end, field, salt):
            return ids
        raise RequestError(f"`{field}` must not be empty.", field)
