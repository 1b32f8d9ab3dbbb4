"""How far brim's log-probabilities are from transformers' float32, beside its own bfloat16's.

    python benchmarks/accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct -q none int10 int8 fp8
    python benchmarks/accuracy.py my-awq-model --reference my-awq-model-dequantized

The error is the mean absolute difference in the log-probability of each token of a text.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from brim import LLM, SamplingParams

PROSE = Path(__file__).parents[1] / "tests" / "models" / "prose.txt"


def transformers_scores(model: str, tokens: list[int], dtype: torch.dtype) -> torch.Tensor:
    network, ids = AutoModelForCausalLM.from_pretrained(model, dtype=dtype), torch.tensor(tokens)
    with torch.no_grad():
        logprobs = network(ids[None]).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0]


def brim_scores(model: str, tokens: list[int], **options: str | None) -> torch.Tensor:
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(model, max_model_len=len(tokens) + 1, max_num_seqs=1, **options) as llm:
        rows = llm.generate([tokens], params, use_tqdm=False)[0].prompt_logprobs
    return torch.tensor([row[t].logprob for row, t in zip(rows[1:], tokens[1:], strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--reference", help="for a quantized model, its weights as float32")
    parser.add_argument("-q", "--quantization", nargs="+", default=["none"])
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["auto"])
    parser.add_argument("--text", type=Path, default=PROSE)
    parser.add_argument("--tokens", type=int, default=1024, help="the most to take from the text")
    args = parser.parse_args()
    logging.disable_progress_bar()

    reference, text = args.reference or args.model, args.text.read_text("utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(reference)(text).input_ids[: args.tokens]
    exact = transformers_scores(reference, tokens, torch.float32)
    bar = (transformers_scores(reference, tokens, torch.bfloat16) - exact).abs().mean()

    print(f"{args.model}, {len(tokens)} tokens\n")
    print("| `--quantization` | `--kv-cache-dtype` | Error | Of bfloat16's |\n|---|---|--:|--:|")
    print(f"| (transformers, bfloat16) | | {bar:.4f} | 1.00 |")
    for name in args.quantization:
        for cache in args.kv_cache_dtype:
            options = {"quantization": None if name == "none" else name, "kv_cache_dtype": cache}
            error = (brim_scores(args.model, tokens, **options) - exact).abs().mean()
            print(f"| {name} | {cache} | {error:.4f} | {error / bar:.2f} |", flush=True)


if __name__ == "__main__":
    main()
