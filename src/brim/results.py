"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from brim.frontend.generation import Choice, Generation, Reader
from brim.inputs.tokenizer import Tokenizer
from brim.outputs.scores import ScoreTable

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ClassificationOutput:
    probs: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


def completion(
    name: str, prompt: str | None, detokenize: bool, generation: Generation
) -> RequestOutput:
    [group] = generation.groups
    sampling, prompt_scores = group.prompt.sampling, None
    tokenizer = group.tokenizer if detokenize else None
    if group.scores is not None:
        rows = _rows(group.scores, len(group.scores), sampling.prompt_logprobs or 0, tokenizer)
        prompt_scores = [None, *rows]

    def output(choice: Choice) -> CompletionOutput:
        ids, scores, total = choice.tokens.tolist(), None, None
        if choice.scores is not None:
            scores = _rows(choice.scores, len(ids), sampling.logprobs or 0, tokenizer)
            total = sum(row[token].logprob for token, row in zip(ids, scores, strict=True))
        text = "".join(Reader(choice).rest()) if detokenize else ""
        ending = choice.finish_reason, choice.stop_reason
        return CompletionOutput(choice.index, text, ids, total, scores, *ending)

    outputs = list(map(output, generation.choices))
    ids = group.prompt.ids.tolist()
    return RequestOutput(name, prompt, ids, prompt_scores, outputs, group.cached_tokens)


def _rows(
    table: ScoreTable, length: int, top: int, tokenizer: Tokenizer | None
) -> list[dict[int, Logprob]]:
    return [
        {
            token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
            for token, logprob, rank in table.row(at, top)
        }
        for at in range(length)
    ]
