"""brim's speed as a share of the card's own limits, beside transformers with torch.compile.

It needs no network: the weights are random, the tokenizer is generated and the prompts are ids.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM

from brim import LLM, SamplingParams
from brim.config.resolve import options_from_keywords
from brim.startup import launch

QWEN_7B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
TOY = QWEN_7B | {
    "hidden_size": 224,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "vocab_size": 512,
}
# Requests, prompt tokens, new tokens.
WORKLOADS = {"single": (1, 16, 256), "prefill": (4, 2048, 1), "crowd": (64, 128, 256)}


def seconds(work):
    """The median of three runs, after two that warm up, compile and capture."""

    def once():
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(5)][2:])


def ceilings(device, side):
    """Bytes a second in a copy, reads and writes both; operations a second in a product."""

    def repeated(operation):
        return seconds(lambda: [operation() for _ in range(20)]) / 20

    a, b, c = torch.randn(3, side, side, dtype=torch.bfloat16, device=device)
    source, target = torch.randn(2, 8 * side * side, dtype=torch.bfloat16, device=device)
    bandwidth = 2 * source.nbytes / repeated(lambda: target.copy_(source))
    return bandwidth, 2 * side**3 / repeated(lambda: torch.mm(a, b.T, out=c))


def rates(generate, vocab_size):
    """Tokens a second in each workload: prompt tokens in prefill, otherwise new ones."""
    found = {}
    for name, (requests, length, new) in WORKLOADS.items():
        prompts = np.random.default_rng(0).integers(0, vocab_size, (requests, length)).tolist()
        tokens = requests * (length if name == "prefill" else new)
        found[name] = tokens / seconds(lambda prompts=prompts, new=new: generate(prompts, new))
    return found


def seconds_from_weights_to_ready(folder, options):
    started, moments = launch(options_from_keywords(folder, **options)), []
    try:
        started.engine.wait_ready(lambda done, total: moments.append(time.perf_counter()))
        return time.perf_counter() - moments[-1]
    finally:
        started.engine.close()


def brim_rates(folder, options, vocab_size):
    with LLM(folder, **options) as llm:

        def generate(prompts, new):
            params = SamplingParams(
                temperature=0, max_tokens=new, ignore_eos=True, detokenize=False
            )
            answers = llm.generate(prompts, params, use_tqdm=False)
            assert all(len(answer.outputs[0].token_ids) == new for answer in answers)

        return rates(generate, vocab_size)


def transformers_rates(folder, device, vocab_size):
    with torch.device(device):
        config = AutoConfig.from_pretrained(folder)
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts, new):
        ids = torch.tensor(prompts, device=device)
        # On a GPU, a static cache makes `generate` compile its decode step into CUDA graphs.
        answers = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new,
            do_sample=False,
            cache_implementation="static",
        )
        assert answers.shape[1] == ids.shape[1] + new

    return rates(generate, vocab_size)


def floors(config):
    """The fewest bytes that a decode step reads, and operations that a prompt token takes."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    body = layers * hidden * (2 * hidden + 2 * kv + 3 * config["intermediate_size"])
    attention = layers * 2 * hidden * WORKLOADS["prefill"][1]  # two products, over half the keys
    return 2 * (body + hidden * config["vocab_size"]), 2 * body + attention


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="check the script: a toy, on a CPU")
    rehearse = parser.parse_args().rehearse
    device, config = ("cpu", TOY) if rehearse else ("cuda", QWEN_7B)
    if not rehearse and not torch.cuda.is_available():
        parser.exit(1, f"torch {torch.__version__} sees no GPU. See docs/gpu.md.\n")
    options = {"device": device, "load_format": "dummy", "enable_prefix_caching": False}
    vocab_size = config["vocab_size"]

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        words = models.WordLevel({f"w{i}": i for i in range(vocab_size)}, unk_token="w0")
        Tokenizer(words).save(f"{folder}/tokenizer.json")
        # brim goes first, while this process has no context to take memory from its budget.
        ready_s = seconds_from_weights_to_ready(folder, options)
        ours = brim_rates(folder, options, vocab_size)
        print(f"brim, in tokens/s: {ours}", flush=True)
        bandwidth, speed = ceilings(device, 256 if rehearse else 8192)
        theirs = transformers_rates(folder, device, vocab_size)

    step_bytes, token_operations = floors(config)
    print(f"\n{'A toy on a CPU' if rehearse else torch.cuda.get_device_name()}, bfloat16")
    print(f"Copy {bandwidth / 1e9:,.0f} GB/s, matrix product {speed / 1e12:,.1f} TFLOP/s\n")
    print(f"{'tokens/s':10}{'brim':>10}{'transformers':>14}")
    for name in WORKLOADS:
        print(f"{name:10}{ours[name]:10,.0f}{theirs[name]:14,.0f}")
    print(f"\n{'':44}{'measured':>9}{'H100 goal':>11}")
    for name, value, goal in (
        ("Single: share of the copy bandwidth", ours["single"] * step_bytes / bandwidth, ">= 0.80"),
        (
            "Prefill: share of the product's rate",
            ours["prefill"] * token_operations / speed,
            ">= 0.70",
        ),
        ("Crowd: times transformers", ours["crowd"] / theirs["crowd"], ">= 2"),
        ("Seconds from the last weight to ready", ready_s, "<= 10"),
    ):
        print(f"{name:44}{value:9.2f}{goal:>11}")


if __name__ == "__main__":
    main()
