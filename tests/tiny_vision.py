"""Tiny random vision checkpoints, with their families' special tokens, templates and processors."""

import json
from pathlib import Path

from tests.tiny import EXPERTS, PARTICULAR, SIZES, SPECIAL, randomised, write_tokenizer

QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
GEMMA_TOKENS = {
    "boi_token_id": "<|image>",
    "eoi_token_id": "<image|>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
}
IDEFICS_TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 56 * 56,
    "max_pixels": 28 * 28 * 1024,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
QWEN3_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 32 * 32 * 1024},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN3_TOWER = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 84}
QWEN3_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 49}
GEMMA_PATCHES = {"patch_size": 4, "pooling_kernel_size": 3}
GEMMA_TOWER = GEMMA_PATCHES | {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 84}
GEMMA_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
GEMMA_TOWER |= {"position_embedding_size": 3360, "use_clipped_linears": True, "standardize": True}
GEMMA_PROCESSOR = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
DECODERS = {
    "gemma4": PARTICULAR["gemma4_text"]
    | {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 512},
    "gemma4_unified": PARTICULAR["gemma4_unified_text"],
    "qwen3_vl": {"head_dim": 16},
    "qwen3_vl_moe": {"head_dim": 16} | EXPERTS,
    "qwen3_5": PARTICULAR["qwen3_5_text"] | {"head_dim": 64},
    "qwen3_5_moe": PARTICULAR["qwen3_5_moe_text"] | {"head_dim": 64},
}
PROCESSORS = {
    **dict.fromkeys(DECODERS, QWEN3_PROCESSOR),
    **dict.fromkeys(("gemma4", "gemma4_unified"), GEMMA_PROCESSOR | GEMMA_PATCHES),
    "qwen2_vl": QWEN_PROCESSOR | {"processor_class": "Qwen2VLProcessor"},
    "qwen2_5_vl": QWEN_PROCESSOR | {"processor_class": "Qwen2_5_VLProcessor"},
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "do_image_splitting": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "max_image_size": {"longest_edge": 64},
        "size": {"longest_edge": 128},
        "resample": 1,
    },
}
TOWERS = {
    "gemma4": GEMMA_TOWER,
    "gemma4_unified": GEMMA_PATCHES | {"mm_embed_dim": 48, "output_proj_dims": 48},
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe"), QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
    ),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), QWEN3_TOWER),
    "qwen2_vl": {"depth": 2, "embed_dim": 48, "num_heads": 2, "mlp_ratio": 2, "hidden_size": 64},
    "qwen2_5_vl": {
        "depth": 3,
        "hidden_size": 48,
        "num_heads": 2,
        "intermediate_size": 84,
        "out_hidden_size": 64,
        "fullatt_block_indexes": [1],
        "tokens_per_second": 2,
    },
    "idefics3": {
        "num_hidden_layers": 2,
        "hidden_size": 48,
        "num_attention_heads": 2,
        "intermediate_size": 84,
        "image_size": 64,
        "patch_size": 8,
    },
}


def _template(**placeholders):
    parts = "".join(
        f"{{% elif part['type'] == '{kind}' %}}{text}" for kind, text in placeholders.items()
    )
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}"
        + parts
        + "{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def tiny_vision_checkpoint(folder, family="qwen2_vl", *, published=True, vision=None, **text):
    """`family` is one of `TOWERS`. `text` and `vision` change its sizes.

    If not `published`, the tensors have the names that transformers gives them in memory.
    """
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    folder, text = Path(folder), SIZES | {"pad_token_id": 0} | DECODERS.get(family, {}) | text
    if family == "idefics3":
        special, template = IDEFICS_TOKENS, _template(image="<image>")
        outer = {"image_token_id": len(SPECIAL), "scale_factor": 2}
        text["model_type"] = "llama"
    elif family.startswith("gemma4"):
        special = list(GEMMA_TOKENS.values())
        template = _template(image="<|image|>", video="<|video|>")
        outer = {name: len(SPECIAL) + i for i, name in enumerate(GEMMA_TOKENS)}
    else:
        around = "<|vision_start|><|{}_pad|><|vision_end|>".format
        special = list(QWEN_TOKENS.values())
        template = _template(image=around("image"), video=around("video"))
        outer = {name: len(SPECIAL) + i for i, name in enumerate(QWEN_TOKENS)}
        text.setdefault("rope_parameters", {"rope_theta": 1e3, "mrope_section": [4, 2, 2]})
    tower = TOWERS[family] | (vision or {})
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **outer)
    network = randomised(AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    network.to(torch.bfloat16).save_pretrained(folder, save_original_format=published)
    write_tokenizer(folder, text["vocab_size"], special, template)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    if family == "idefics3":
        processor = {"image_seq_len": 16, "processor_class": "Idefics3Processor"}
        (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder
