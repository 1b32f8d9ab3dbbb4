"""A real checkpoint that recites: each token of a script has the next one as its only successor.

Its template ends a prompt with the cue that the last message starts with, such as `<calls>`.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WEATHER = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "%s", "a": {"b": 1}}}\n</tool_call>'
)
SCRIPTS = {
    "<plain>": "Paris, naturally: 猫.",
    "<calls>": "<think>\nTwo cities.\n</think>\n\nI'll look.\n"
    f"{WEATHER % 'Oslo'}\n{WEATHER % 'Łódź'}",
    "<thought>": "<think>\nShort.\n</think>\n\nIt is 4.",
    "<patch>": r'<tool_call>{"name": "files__patch", "arguments": {"input": "+ \"a\"\n"}}',
}
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}
{%- for message in messages %}[{{ message.role }}]
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}
  {%- set last = messages[-1].content %}
  {{- last.split()[0] if last.startswith("<") else "<plain>" }}
{%- endif %}"""
WIDTH = 384


def write_parrot(folder):
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocab = ["<end>", *SCRIPTS, *sorted(spelling.alphabet())]
    head = np.zeros((WIDTH, WIDTH), np.float32)
    for cue, script in SCRIPTS.items():
        rest, previous = spelling.pre_tokenize_str(script)[0][0], vocab.index(cue)
        while rest:  # Tokens are new and odd, so they cut through markers and characters.
            length = next(n for n in range(3, len(rest) + 1) if rest[:n] not in vocab)
            length = len(rest) if len(rest) < length + 5 else length
            head[len(vocab), previous], previous = 4, len(vocab)
            vocab.append(rest[:length])
            rest = rest[length:]
        head[0, previous] = 4
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(vocab)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spelling, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", *SCRIPTS])
    tokenizer.save(str(folder / "tokenizer.json"))

    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    write_bigram(folder, np.eye(WIDTH, dtype=np.float32), head, eos_id=0)
    return folder


def write_bigram(folder, embedding, head, eos_id):
    """A Llama whose one layer adds nothing, so that a token's logits follow from that token."""
    vocab_size, width = head.shape
    shapes = {f"self_attn.{name}_proj": (32, width) for name in "qkv"}
    shapes |= {"self_attn.o_proj": (width, 32), "mlp.down_proj": (width, 32)}
    shapes |= {"mlp.gate_proj": (32, width), "mlp.up_proj": (32, width)}
    shapes |= {"input_layernorm": width, "post_attention_layernorm": width}
    weights = {f"model.layers.0.{name}": np.zeros(shape) for name, shape in shapes.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": np.ones(width), "lm_head": head}
    tensors = {f"{name}.weight": it.astype(head.dtype) for name, it in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": 32,
        "head_dim": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
        "eos_token_id": eos_id,
    }
    (folder / "config.json").write_text(json.dumps(config))
