"""An inference server that plans every byte before it starts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brim.frontend.pooling import PoolingParams
    from brim.llm import LLM, LoRARequest
    from brim.results import CompletionOutput, RequestOutput
    from brim.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the engine and `brim plan` do not load the front end."""
    if name not in __all__:
        raise AttributeError(f"module 'brim' has no attribute {name!r}")
    from brim import llm, results, sampling_params

    return (vars(results) | vars(sampling_params) | vars(llm))[name]
