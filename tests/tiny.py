"""Tiny random checkpoints, written by transformers, with a tokenizer and a chat template."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PROSE = (Path(__file__).parent / "models" / "prose.txt").read_text("utf-8")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2; the last is EOS
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
WINDOWS = {"sliding_window": 24, "head_dim": 32, "num_hidden_layers": 4, "pad_token_id": 0}
GEMMA = WINDOWS | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
DELTA = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
PARTICULAR = {
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 20},
    "gemma4_text": GEMMA | {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "gemma4_unified_text": GEMMA | {"global_head_dim": 64},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "gpt_oss": WINDOWS | {"num_local_experts": 8, "intermediate_size": 96},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3": {"head_dim": 32},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"intermediate_size": 64, "num_experts_per_tok": 3},
    "qwen3_moe": EXPERTS,
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 32, "n_group": 4, "topk_group": 2},
}


def write_tokenizer(folder, vocab_size, special=(), template=TEMPLATE):
    """Byte-level BPE, so any text has tokens. It adds no BOS, and has at most `vocab_size` ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[*SPECIAL, *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": SPECIAL[0],
        "bos_token": SPECIAL[1],
        "eos_token": SPECIAL[2],
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def randomised(network, seed=0):
    """With transformers' own initial weights attention is nearly uniform, and faults go unseen."""
    import torch

    random = torch.Generator().manual_seed(seed)
    saved = ("correction_bias", "layer_scalar")
    buffers = [(name, x) for name, x in network.named_buffers() if name.endswith(saved)]
    for name, weight in (*network.named_parameters(), *buffers):
        noise = torch.randn(weight.shape, generator=random)
        if weight.ndim > 1:
            sharp = any(part in name for part in ("q_proj", "k_proj", "lm_head"))
            inputs = weight.shape[-1] if "experts" in name else weight[0].numel()
            weight.data = noise * (1.5 if sharp else 1) * inputs**-0.5
        elif name.endswith("A_log"):  # so that a state lasts for tens of tokens
            weight.data = noise - 3
        else:
            weight.data = 0.2 * noise + bool((weight == 1).all())
    for name, x in network.named_buffers():  # Gemma's tower: its layers clip a few of their values
        if name.endswith(("put_min", "put_max")):
            own = 1.5 + ("output" in name) * torch.rand((), generator=random)
            x.data = -own if name.endswith("min") else own
        elif name.endswith(("std_bias", "std_scale")):
            x.data = torch.randn(x.shape, generator=random)
    return network


def tiny_network(family="llama", seed=0, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.for_model(family, **SIZES | PARTICULAR.get(family, {}) | config)
    return randomised(AutoModelForCausalLM.from_config(settings, dtype=torch.float32), seed)


def tiny_checkpoint(folder, family="llama", *, dtype="bfloat16", shard="1GB", seed=0, **config):
    """`family` is a `model_type`, and `config` holds fields of its transformers configuration."""
    import torch

    folder = Path(folder)
    network = tiny_network(family, seed, **config).to(getattr(torch, dtype))
    network.save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder, network.config.vocab_size)
    return folder


def tiny_pooler(folder, name="BertModel", **config):
    """`name` is a class of transformers, such as Qwen3Model or BertForSequenceClassification."""
    import transformers

    kind = getattr(transformers, name)
    settings = kind.config_class(**SIZES | {"pad_token_id": 0} | config)
    randomised(kind(settings)).save_pretrained(folder)
    write_tokenizer(Path(folder), settings.vocab_size)
    return Path(folder)


def tiny_adapter(folder, base, seed=0, **config):
    """A random LoRA adapter of the checkpoint `base`. `config` holds fields of `LoraConfig`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    settings = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | config)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).save_pretrained(folder)
    return Path(folder)


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edit_config(folder, *, without=(), **changes):
    config = {k: v for k, v in (read_config(folder) | changes).items() if k not in without}
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return folder
