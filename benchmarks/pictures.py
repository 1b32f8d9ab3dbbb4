"""Time to the first token for one SmolVLM picture, from its JPEG, beside transformers.

    python benchmarks/pictures.py [--no-splitting] [--rounds 3] [--dtypes float32 bfloat16]

The two take turns on the same cores, and every round has a new picture, so no cache helps.
"""

import argparse
import io
import time

import numpy as np
from PIL import Image

from brim import LLM, SamplingParams
from brim.memory.machine import usable_threads

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]


def jpeg(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((640, 480)).save(file, "JPEG")
    return file


def with_brim(split):
    llm = LLM(MODEL, max_model_len=2048, mm_processor_kwargs={"do_image_splitting": split})

    def first_token(file):
        messages = chat({"type": "image_pil", "image_pil": Image.open(file)})
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        return len(result.prompt_token_ids), result.outputs[0].token_ids[0]

    return first_token


def with_transformers(split, dtype):
    import torch
    import transformers

    torch.set_num_threads(usable_threads())
    cut = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL, do_image_splitting=split)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(cut, tokenizer, image_seq_len=64)
    network = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    text = tokenizer.apply_chat_template(
        chat({"type": "image"}), tokenize=False, add_generation_prompt=True
    )

    def first_token(file):
        inputs = processor([Image.open(file)], text, return_tensors="pt")
        ids = network.generate(**inputs, max_new_tokens=1, do_sample=False)[0]
        return len(ids) - 1, int(ids[-1])

    return first_token


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-splitting", action="store_true", help="one tile in place of 13")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"])
    given = parser.parse_args()
    split = not given.no_splitting
    runners = {"brim": with_brim(split)}
    runners |= {f"transformers {name}": with_transformers(split, name) for name in given.dtypes}

    best = dict.fromkeys(runners, float("inf"))
    for seed in range(given.rounds):
        for name, first_token in runners.items():
            file, start = jpeg(seed), time.perf_counter()
            tokens, token = first_token(file)
            took = time.perf_counter() - start
            best[name] = min(best[name], took)
            print(f"{name:24}{took:8.3f} s  {tokens} prompt tokens, then token {token}", flush=True)
    if ours := given.dtypes and best.pop("brim"):
        print(f"brim takes {ours / min(best.values()):.2f} of transformers' best time")


if __name__ == "__main__":
    main()
