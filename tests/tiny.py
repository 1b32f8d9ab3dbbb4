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
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PARTICULAR = {
    "qwen3": {"head_dim": 32},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
}


def write_tokenizer(folder, vocab_size):
    """Byte-level BPE, so any text has tokens. It adds no BOS, and has at most `vocab_size` ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL,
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
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def tiny_network(family="llama", seed=0, **config):
    """With transformers' own initial weights attention is nearly uniform, and faults go unseen."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.for_model(family, **SIZES | PARTICULAR.get(family, {}) | config)
    network = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    random = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        if weight.ndim == 2:
            sharp = any(part in name for part in ("q_proj", "k_proj", "lm_head"))
            weight.data = noise * (1.5 if sharp else 1) * weight.shape[1] ** -0.5
        else:
            weight.data = 0.2 * noise + name.endswith("weight")
    return network


def tiny_checkpoint(folder, family="llama", *, dtype="bfloat16", shard="1GB", seed=0, **config):
    """`family` is a `model_type`, and `config` holds fields of its transformers configuration."""
    import torch

    folder = Path(folder)
    network = tiny_network(family, seed, **config).to(getattr(torch, dtype))
    network.save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder, network.config.vocab_size)
    return folder


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edit_config(folder, *, without=(), **changes):
    config = {k: v for k, v in (read_config(folder) | changes).items() if k not in without}
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return folder
