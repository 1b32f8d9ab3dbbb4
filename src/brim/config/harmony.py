"""Which servers use gpt-oss's harmony library. The plan and the front end must agree on it."""

from brim.config.declare import Json
from brim.config.options import Options

_LAST_MARKER_ID = 200_012  # <|call|>


def uses_harmony(options: Options, config: Json) -> bool:
    """The library has one fixed vocabulary, which a toy of the same architecture lacks."""
    if options.skip_tokenizer_init:
        return False
    published = config.get("model_type") == "gpt_oss" and config["vocab_size"] > _LAST_MARKER_ID
    named = options.tool_call_parser == "openai" or options.reasoning_parser == "openai_gptoss"
    return published or named
