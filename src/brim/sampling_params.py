"""`LLM`'s sampling options, under the path that vLLM's users import them from."""

from typing import Any

from brim.frontend.params import Params
from brim.frontend.structured import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]


class SamplingParams(Params, kw_only=True):
    """The HTTP API's sampling fields. Passing one sets the checkpoint's defaults aside."""

    n: int = 1
    max_tokens: int | None = 16  # None is the rest of the context
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logprobs: int | None = None
    detokenize: bool = True
    logits_processors: Any = None  # here to be refused by name
