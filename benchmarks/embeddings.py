"""Embedding speed beside sentence-transformers, through `LLM` and through the server.

    python benchmarks/embeddings.py [MODEL] [--texts 256] [--rounds 3]

They take turns on the same cores, with the same texts: short queries, and passages of mixed length.
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

from brim import LLM
from brim.memory.machine import usable_threads

ROOT = Path(__file__).parents[1]
WORDS = (ROOT / "tests/models/prose.txt").read_text("utf-8").split()


def texts(count, least, most):
    return [" ".join(random.choices(WORDS, k=random.randint(least, most))) for _ in range(count)]


def main():
    sys.path.append(str(ROOT))
    from tests.servers import server

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(usable_threads())
    random.seed(0)
    theirs = SentenceTransformer(given.model, device="cpu")
    with LLM(given.model, device="cpu") as llm, server(given.model, "--device", "cpu") as running:
        create = running.client().embeddings.create
        runners = {
            "sentence-transformers": theirs.encode,
            "LLM": lambda some: llm.embed(some, use_tqdm=False),
            "server": lambda some: create(model=given.model, input=some),
        }
        loads = {
            "one query": (1, 8, 8),
            "queries": (given.texts, 4, 16),
            "passages": (given.texts // 2, 30, 150),
        }
        for load, shape in loads.items():
            times = {name: [] for name in runners}
            for _ in range(given.rounds * (10 if shape[0] == 1 else 1)):
                some = texts(*shape)
                for name, embed in runners.items():
                    start = time.perf_counter()
                    embed(some)
                    times[name].append(time.perf_counter() - start)
            usual = {name: statistics.median(each) for name, each in times.items()}
            for name, took in usual.items():
                ratio = usual["sentence-transformers"] / took
                print(f"{load:10}{name:24}{shape[0] / took:8.1f} texts/s {ratio:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
