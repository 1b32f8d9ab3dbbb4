"""How far each layout of ranks is from transformers' float32, beside its own bfloat16.

    python benchmarks/ranks.py ibm-granite/granite-3.1-1b-a400m-instruct

The error is accuracy.py's. For speed, give each layout to peers/compare as a `--server`.
"""

import argparse

import torch
from accuracy import PROSE, brim_scores, transformers_scores
from transformers import AutoTokenizer

LAYOUTS = {
    "one rank": {},
    "-tp 2": {"tensor_parallel_size": 2},
    "-tp 2 -ep": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "-pp 2": {"pipeline_parallel_size": 2},
    "-dp 2 -ep": {"data_parallel_size": 2, "enable_expert_parallel": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()

    text = PROSE.read_text("utf-8")
    tokens = AutoTokenizer.from_pretrained(args.model)(text).input_ids[: args.tokens]
    exact = transformers_scores(args.model, tokens, torch.float32)

    def show(name: str, scores: torch.Tensor) -> None:
        print(f"| {name} | {(scores - exact).abs().mean():.4f} |", flush=True)

    print("| Layout | Error |\n|---|--:|")
    show("(transformers, bfloat16)", transformers_scores(args.model, tokens, torch.bfloat16))
    for name, options in LAYOUTS.items():
        show(name, brim_scores(args.model, tokens, **options))


if __name__ == "__main__":
    main()
