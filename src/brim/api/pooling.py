"""POST /v1/embeddings, /pooling, /classify, /score and /rerank"""

import base64
import json
import time
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np

from brim.api import lazy
from brim.api.exchange import Raw
from brim.api.fields import request_name, several_inputs
from brim.api.routes import Headers, Json, Post, Reply, Site
from brim.errors import RequestError
from brim.frontend.door import Door
from brim.frontend.generation import Generation
from brim.frontend.params import refuse_unsupported
from brim.frontend.pooling import Job, Pooler, PoolingParams, Task, Vector
from brim.inputs.chat import Conversation
from brim.startup import Launch

Texts = str | list[str]

_SHORT_VECTOR = 1024  # it is written in one go, and so is an answer that has only one


class _Body(PoolingParams, kw_only=True):
    model: str | None = None
    instruction: str | None = None  # here to be refused


class ClassifyRequest(_Body, kw_only=True):
    input: str | list[str | int | list[int]] | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None  # by default for `input`, and not for `messages`
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    chat_template: str | None = None


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] | None = None
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


class PoolingRequest(EmbeddingRequest, kw_only=True):
    task: Task | None = None


class ScoreRequest(_Body, kw_only=True):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class Document(msgspec.Struct):
    text: str


class RerankRequest(_Body, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: int | None = None  # 0 is all


class _Pooled(Reply):
    """`write` makes the answer from what all of them have, and the result for each index."""

    def __init__(
        self, job: Job, head: Json, write: Callable[[Json, Callable[[int], Vector], range], Any]
    ) -> None:
        self.request = job.request
        self._job, self._head, self._write = job, head, write

    def whole(self, generation: Generation) -> Any:
        tokens = self.request.prompt_tokens
        head = self._head | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        for choice in generation.choices:
            choice.refuse_if_aborted()
        return self._write(
            head, lambda at: self._job.result(generation, at), range(self._job.count)
        )


def _head(site: Site, body: _Body, headers: Headers, prefix: str) -> Json:
    site.check_model(body.model)
    if body.instruction:
        raise RequestError("`instruction`: write it into the query's text.", "instruction")
    return {
        "id": f"{prefix}-{request_name(headers)}",
        "object": "list",
        "created": int(time.time()),
        "model": site.model_name(body.model),
    }


def _numbers(values: Vector) -> Any:
    if values.ndim > 1:
        return lazy.LongList(map(_numbers, values))
    return lazy.numbers(values.data, _SHORT_VECTOR)


def _several(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


class PoolingRoutes:
    def __init__(self, launch: Launch, door: Door) -> None:
        self._pooler = pooler = Pooler(launch, door)
        served: list[tuple[str, str, type, Any]] = [
            ("/pooling", "A vector for each text, or each token.", PoolingRequest, self._pool)
        ]
        if pooler.task == "embed":
            served.append(("/v1/embeddings", "Embed texts.", EmbeddingRequest, self._embed))
        else:
            served.append(("/classify", "Classify texts.", ClassifyRequest, self._classify))
        if pooler.task == "embed" or pooler.width == 1:
            for prefix in ("", "/v1"):
                served.append((f"{prefix}/score", "Score pairs.", ScoreRequest, self._score))
            for prefix in ("", "/v1", "/v2"):
                served.append((f"{prefix}/rerank", "Order documents.", RerankRequest, self._rerank))
        self.routes = [Post(*route, generates=True) for route in served]

    def _job(self, site: Site, body: ClassifyRequest, task: Task) -> Job:
        refuse_unsupported([("chat_template", body.chat_template)])
        if (body.input is None) == (body.messages is None):
            raise RequestError("Give either `input` or `messages`.", "input")
        if body.messages is not None:
            how = body.add_generation_prompt, body.continue_final_message
            chat = Conversation(body.messages, *how, variables=body.chat_template_kwargs or {})
            if (rendered := site.door.render(chat)).attachments:
                raise RequestError("Only text can be pooled.", "messages")
            text = rendered.ids.tolist() if rendered.ids else rendered.text
            return self._pooler.pool([text], body, task, bool(body.add_special_tokens))
        inputs = several_inputs(body.input, "input")
        return self._pooler.pool(inputs, body, task, body.add_special_tokens is not False)

    def _embed(self, site: Site, body: EmbeddingRequest, headers: Headers) -> Reply:
        head, write = _head(site, body, headers, "embd"), _vectors(body, "embedding", "embedding")
        return _Pooled(self._job(site, body, "embed"), head, write)

    def _pool(self, site: Site, body: PoolingRequest, headers: Headers) -> Reply:
        head, write = _head(site, body, headers, "pool"), _vectors(body, "pooling", "data")
        return _Pooled(self._job(site, body, body.task or self._pooler.task), head, write)

    def _classify(self, site: Site, body: ClassifyRequest, headers: Headers) -> Reply:
        def write(head: Json, result: Callable[[int], Vector], indices: range) -> Json:
            def row(at: int) -> Json:
                probs = result(at)
                label = self._pooler.label(int(probs.argmax()))
                return {
                    "index": at,
                    "label": label,
                    "probs": _numbers(probs),
                    "num_classes": len(probs),
                }

            return head | {"data": lazy.rows(row, indices)}

        head = _head(site, body, headers, "classify")
        return _Pooled(self._job(site, body, "classify"), head, write)

    def _score(self, site: Site, body: ScoreRequest, headers: Headers) -> Reply:
        def write(head: Json, result: Callable[[int], Vector], indices: range) -> Json:
            rows = ({"index": at, "object": "score", "score": result(at).item()} for at in indices)
            return head | {"data": lazy.LongList(rows)}

        head = _head(site, body, headers, "score")
        queries = [it for it in (body.queries, body.text_1, body.data_1) if it is not None]
        others = body.documents, body.items, body.text_2, body.data_2
        documents = [it for it in others if it is not None]
        if len(queries) != 1 or len(documents) != 1:
            raise RequestError("Give `queries` and `documents`, or `text_1` and `text_2`.")
        job = self._pooler.score(_several(queries[0]), _several(documents[0]), body)
        return _Pooled(job, head, write)

    def _rerank(self, site: Site, body: RerankRequest, headers: Headers) -> Reply:
        def write(head: Json, result: Callable[[int], Vector], indices: range) -> Json:
            scores = [result(at).item() for at in indices]
            best = sorted(indices, key=scores.__getitem__, reverse=True)[:top]

            def row(at: int) -> Json:
                document = {"text": lazy.LongText([texts[at]])}
                return {"index": at, "document": document, "relevance_score": scores[at]}

            return head | {"results": lazy.rows(row, best)}

        head, top = _head(site, body, headers, "rerank"), body.top_n or None
        if top and top < 0:
            raise RequestError("`top_n` must be 0, for all, or more.", "top_n")
        texts = [it if isinstance(it, str) else it.text for it in body.documents]
        job = self._pooler.score([body.query], texts, body, kept=sum(map(len, texts)))
        return _Pooled(job, head, write)


def _vectors(body: EmbeddingRequest, kind: str, key: str) -> Any:
    form = body.encoding_format
    described = {"embed_dtype": body.embed_dtype, "endianness": body.endianness}
    stored = np.dtype(body.embed_dtype).newbyteorder(body.endianness)

    def write(head: Json, result: Callable[[int], Vector], indices: range) -> Json | Raw:
        def packed(at: int) -> bytes:
            return np.asarray(result(at), stored).tobytes()

        def row(at: int) -> Json:
            if form == "base64":
                return {"index": at, "object": kind, key: base64.b64encode(packed(at)).decode()}
            return {"index": at, "object": kind, key: _numbers(result(at))}

        if form not in ("bytes", "bytes_only"):
            return head | {"data": lazy.LongList(map(row, indices)) if indices[1:] else [row(0)]}
        places, end = [], 0
        for at in indices if form == "bytes" else ():
            start, end = end, end + (values := result(at)).size * stored.itemsize
            places.append(
                {"index": at, "start": start, "end": end, "shape": values.shape} | described
            )
        headers = {"metadata": json.dumps(head | {"data": places})} if places else {}
        return Raw("application/octet-stream", map(packed, indices), headers)

    return write
