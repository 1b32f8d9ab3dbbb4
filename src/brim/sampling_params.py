"""These two under the path that vLLM's users import them from."""

from brim.llm import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
