"""Embedding, classifying and scoring: from texts to a request, and from its rows to results."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from brim.config.declare import Json
from brim.engine.messages import Pooling, Sampling
from brim.errors import RequestError, SetupError
from brim.frontend.door import Door
from brim.frontend.generation import Generation
from brim.frontend.params import Prompt, Request
from brim.frontend.trained import saved_activation, saved_pooling, saved_texts
from brim.memory.admission import pooling_bytes, request_bytes
from brim.models import build_model, count_labels
from brim.startup import Launch
from brim.weights.fields import read_fields

Vector = Any  # a NumPy array of float32: one row, or one for each token
Text = str | list[int]
Task = Literal["embed", "classify", "token_embed", "token_classify"]

_MOST_TEXTS = 2048  # OpenAI's limit
_NO_TOKENS = Sampling(max_tokens=0)
_MODES: dict[str, Pooling] = {
    "cls": "CLS",
    "cls_token": "CLS",
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "lasttoken": "LAST",
}


class PoolingParams(msgspec.Struct, kw_only=True):
    truncate_prompt_tokens: int | None = None  # -1 is the context
    truncation_side: Literal["left", "right"] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    max_tokens_per_query: Annotated[int, msgspec.Meta(ge=0)] | None = None  # when scoring
    max_tokens_per_doc: Annotated[int, msgspec.Meta(ge=0)] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    use_activation: bool | None = None  # normalising, or a sigmoid or softmax
    normalize: bool | None = None  # its older names
    activation: bool | None = None


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    """--pooler-config"""

    pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass(frozen=True)
class Job:
    """`result` gives the one for each input, or pair, from the finished generation."""

    request: Request
    count: int
    result: Callable[[Generation, int], Vector]


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _normalised(rows: Vector) -> Vector:
    if rows.ndim == 1:  # in a quarter of the time
        return rows / max(float(rows.dot(rows)) ** 0.5, 1e-12)
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def _sigmoid(logits: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: Vector) -> Vector:
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))


def _head_activation(named: str, config: Json) -> Callable[[Vector], Vector]:
    problem = config.get("problem_type")
    if named.endswith("Identity") or (not named and problem == "regression"):
        return lambda logits: logits
    if named and not named.endswith(("Sigmoid", "Softmax")):
        raise SetupError(f"The model asks for the activation {named}, which brim lacks.")
    alone = count_labels(config) == 1 or problem == "multi_label_classification"
    return _sigmoid if alone or named.endswith("Sigmoid") else _softmax


class Pooler:
    def __init__(self, launch: Launch, door: Door) -> None:
        options, blueprint, files = launch.options, launch.plan.blueprint, launch.files
        self._door, self._config = door, blueprint.config
        self.task: Task = "embed" if blueprint.task == "embed" else "classify"
        self._settings = read_fields(options.pooler_config, _Settings, "--pooler-config")
        self._most_prompts = max(options.max_completion_prompts, _MOST_TEXTS)
        causal = build_model(self._config, blueprint.quantization, task=blueprint.task).causal
        pooling: Pooling = self._settings.pooling_type or ("LAST" if causal else "CLS")
        if self.task == "embed":
            modes, normalises = saved_pooling(files)
            if modes and not self._settings.pooling_type:
                if len(modes) > 1 or modes[0] not in _MODES:
                    raise SetupError(
                        f"The model pools by {' and '.join(modes)}. brim has CLS, LAST and MEAN: "
                        'to use one all the same, pass --pooler-config \'{"pooling_type":"MEAN"}\'.'
                    )
                pooling = _MODES[modes[0]]
            self.width: int = self._config.get("text_config", self._config)["hidden_size"]
            self._activation: Callable[[Vector], Vector] = _normalised
        else:
            if pooling == "MEAN":
                raise SetupError("--pooler-config: a classifier pools by CLS or LAST.")
            self.width, normalises = count_labels(self._config), None
            self._activation = _head_activation(saved_activation(files, self._config), self._config)
        self._pooling = pooling
        given = self._settings.use_activation, self._settings.normalize, self._settings.activation
        self._activates = _first(*given, normalises, True)
        self._lower_case, self._context = saved_texts(files).do_lower_case, door.context

    def label(self, number: int) -> str | None:
        return (self._config.get("id2label") or {}).get(str(number))

    def pool(
        self, inputs: Sequence[Text], params: PoolingParams, task: Task, special: bool = True
    ) -> Job:
        if task.removeprefix("token_") != self.task:
            raise RequestError(f"This model can {self.task}, and cannot {task}.", "task")
        self._check_count(len(inputs), "input")
        prompts = (self._prompt([(given, None)], params, special, "input") for given in inputs)
        request = self._request(prompts, params, "ALL" if task != self.task else self._pooling)
        return Job(request, len(inputs), self._reader(params, several=task != self.task))

    def score(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams, kept: int = 0
    ) -> Job:
        """One query for all the documents, or one for each. The caller keeps `kept` characters."""
        self._check_count(len(documents), "documents")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries for {len(documents)} documents. Give one, or "
                "one for each.",
                "queries",
            )
        read = self._reader(params, several=False)
        asking = [(text, params.max_tokens_per_query) for text in queries]
        answering = [(text, params.max_tokens_per_doc) for text in documents]
        if self.task == "embed":
            texts = (*asking, *answering)
            prompts = (self._prompt([text], params, True, "documents") for text in texts)

            def cosine(generation: Generation, at: int) -> Vector:
                query, document = read(generation, at % len(queries)), read(generation, first + at)
                return (_normalised(query) * _normalised(document)).sum(keepdims=True)

            first = len(queries)
            return Job(self._request(prompts, params, self._pooling, kept), len(documents), cosine)
        if self.width != 1:
            raise RequestError(f"A score needs a model with one label, and this has {self.width}.")
        pairs = ([asking[at % len(asking)], text] for at, text in enumerate(answering))
        prompts = (self._prompt(pair, params, True, "documents") for pair in pairs)
        return Job(self._request(prompts, params, self._pooling, kept), len(documents), read)

    def _check_count(self, count: int, field: str) -> None:
        if not 0 < count <= self._most_prompts:
            limit = f"1 to {self._most_prompts} texts (VLLM_MAX_COMPLETION_PROMPTS)"
            raise RequestError(f"`{field}` must hold {limit}.", field)

    def _reader(self, params: PoolingParams, several: bool) -> Callable[[Generation, int], Vector]:
        asked = params.use_activation, params.normalize, params.activation
        activate = _first(*asked, self._activates)
        width = self._dimensions(params.dimensions or self._settings.dimensions or self.width)

        def read(generation: Generation, at: int) -> Vector:
            values = np.frombuffer(generation.choices[at].pooled, np.float32)
            rows = values.reshape(-1, self.width)[:, :width] if several else values[:width]
            return self._activation(rows) if activate else rows

        return read

    def _dimensions(self, asked: int) -> int:
        allowed = self._config.get("matryoshka_dimensions")
        allowed = allowed or range(1, self.width * bool(self._config.get("is_matryoshka")))
        if asked != self.width and (self.task != "embed" or asked not in allowed):
            raise RequestError(
                f"`dimensions` cannot be {asked}. The model has {self.width}, and gives fewer only "
                "if its config.json, or --hf-overrides, has `is_matryoshka` or lists them in "
                "`matryoshka_dimensions`.",
                "dimensions",
            )
        return asked

    def _request(
        self, made: Iterable[Prompt], params: PoolingParams, pooling: Pooling, kept: int = 0
    ) -> Request:
        prompts, work = [], 0
        for prompt in made:
            prompts.append(prompt)
            rows = len(prompt.ids) if pooling == "ALL" else 1
            work += pooling_bytes(len(prompt.ids), rows * self.width)
            self._door.check_cost(request_bytes(work, 0, kept), "Send fewer texts at once", "input")
        cost = request_bytes(work, 0, kept)
        return self._door.request(prompts, params, cost, extras={"pooling": pooling})

    def _prompt(
        self,
        texts: Sequence[tuple[Text, int | None]],
        params: PoolingParams,
        special: bool,
        field: str,
    ) -> Prompt:
        """One text or a pair, each with any limit of its own. Truncating takes from the longer."""
        door, keep = self._door, params.truncate_prompt_tokens
        frame = door.tokenizer.frame(len(texts), special and isinstance(texts[0][0], str))
        added = sum(map(len, frame.around))
        keep = self._context if keep == -1 else keep
        if keep is not None and not added + len(texts) <= keep <= self._context:
            raise RequestError(
                f"`truncate_prompt_tokens` must be -1, or {added + len(texts)} to {self._context}.",
                "truncate_prompt_tokens",
            )
        room, from_end = (keep or self._context) - added, params.truncation_side == "left"
        parts = []
        for text, most in texts:
            text = text.lower() if self._lower_case and isinstance(text, str) else text
            parts.append(
                door.tokenize(text, False, min(most or room + 1, room + 1), from_end, field)
            )
        if sum(map(len, parts)) > room:
            if keep is None:
                raise RequestError(
                    f"This model's maximum context length is {self._context} tokens, and one of "
                    f"`{field}` has more. Shorten it, or set `truncate_prompt_tokens` to -1.",
                    field,
                )
            for at, part in enumerate(sorted(parts, key=len)):
                share = min(len(part), room // (len(parts) - at))
                part[:] = part[len(part) - share :] if from_end else part[:share]
                room -= share
        ids, second = array("i", frame.around[0]), 0
        for part, after in zip(parts, frame.around[1:], strict=True):
            if part is not parts[0] and frame.typed:
                second = len(ids)
            ids += part
            ids.extend(after)
        if not ids:
            raise RequestError(f"`{field}` must not be empty.", field)
        return Prompt(ids, None, _NO_TOKENS, second)
