"""Which servers use gpt-oss's harmony library. The plan and the front end must agree on it."""

from brim.config.declare import Json
from brim.config.options import Options

_LAST_MARKER_ID = 200_012  # <|call|>


def uses_harmony(options: Options, config: Json) -> bool:
    """gpt-oss does, unless a flag names another format, or it is a toy that lacks the tokens."""
    reasoning = options.reasoning_parser or options.structured_outputs_config.reasoning_parser
    named = {options.tool_call_parser, reasoning} - {None, "none"}
    if options.skip_tokenizer_init:
        return False
    if named:
        return not named.isdisjoint(("openai", "openai_gptoss"))
    return config.get("model_type") == "gpt_oss" and config["vocab_size"] > _LAST_MARKER_ID
