"""How each family of models sizes a picture, cuts it up, and writes it into the prompt."""

from brim.config.declare import Json
from brim.errors import SetupError
from brim.inputs.processors.base import Processor
from brim.inputs.processors.gemma import Gemma
from brim.inputs.processors.idefics3 import Idefics3
from brim.inputs.processors.qwen import Qwen, Qwen3
from brim.inputs.tokenizer import Tokenizer
from brim.ops.buffers import Limits
from brim.weights.files import ModelFiles

_FAMILIES: dict[str, type[Processor]] = {
    "idefics3": Idefics3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Qwen),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3),
}


def load_processor(
    config: Json, files: ModelFiles, tokenizer: Tokenizer, limits: Limits
) -> Processor:
    processor = _FAMILIES[config["model_type"]](config, files, tokenizer, limits)
    for kind, token in processor.token_ids.items():
        text = processor.placeholders[kind]
        if not tokenizer.absent and tokenizer.encode_all(text).count(token) != 1:
            raise SetupError(
                f"The tokenizer does not give the model's {kind} token ({token}) for {text}. Use "
                "the model's own tokenizer, or --language-model-only."
            )
    return processor
