"""What speculation gains and costs on natural prompts: two servers, with and without, take turns.

python benchmarks/speculation.py [MODEL] [--rounds 3] [--speculative-config JSON] [serve's flags]
"""

import argparse
import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.servers import server

CODE = '''def summarise_orders(orders, tax_rate):
    """Return the number of orders, and their total with tax."""
    total = 0
    skipped = []
    for order in orders:
        if order["status"] == "cancelled":
            skipped.append(order["id"])
            continue
        total += order["price"] * order["quantity"]
    if skipped:
        print(f"Skipped {len(skipped)} cancelled orders")
    return len(orders) - len(skipped), round(total * (1 + tax_rate), 2)'''
NOTICE = (
    "The libary will be closed on Monday while the heating is repaired. Books that are due on that "
    "day may be returned on Tuesday without a fine. The reading room on the second floor will stay "
    "shut until the end of the month, becuase its windows are being replaced. We apologise for the "
    "inconvenience, and we thank all of our visitors for their patience during the work."
)
REPORT = (
    "The storm reached the coast shortly after midnight. Winds of ninety miles an hour tore the "
    "roof from the old fish market and sank four boats in the harbour. The coast road was closed "
    "by a landslide near the lighthouse, and it is not expected to open again before the spring. "
    "About three thousand homes lost their electricity, though most had it back by the evening. "
    "Nobody was seriously hurt. The council will meet on Friday to discuss the cost of repairs."
)
STOCK = (
    "Lot 4471 is an oak writing desk with brass handles, kept in the north warehouse. Lot 5820 is "
    "a pair of Victorian silver candlesticks, kept in the basement strongroom. Lot 6093 is a "
    "hand-woven Persian wool carpet, kept in the upper gallery. Lot 7318 is a mahogany grandfather "
    "clock with a painted dial, kept in the entrance hall."
)
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "What should I consider before adopting a dog?",
    "Describe how bread is made.",
]
TOPICS = "tides", "chess", "volcanoes", "jazz", "bees", "glaciers", "coffee", "bridges"
CROWD = [f"{ask} {topic}." for topic in TOPICS for ask in ("Tell me about", "Write a poem about")]
WORKLOADS = {  # prompts, temperature, clients, the most tokens
    "edit code": (
        [f"```python\n{CODE}\n```\n\nRewrite this, with the variable `total` renamed `amount`."],
        0,
        1,
        160,
    ),
    "edit prose": ([f"Correct the spelling, and change nothing else.\n\n{NOTICE}"], 0, 1, 96),
    "extract quotes": ([f"{REPORT}\n\nQuote each sentence that reports damage."], 0, 1, 96),
    "extract JSON": ([f"{STOCK}\n\nList each lot's number, item and place, in JSON."], 0, 1, 160),
    "questions": (QUESTIONS[:2], 0, 1, 48),
    "questions, sampled": (QUESTIONS[2:], 0.8, 1, 48),
    "16 at once, sampled": (CROWD, 0.8, 16, 32),
}


def ask(running, prompt, fields):
    """The answer, its tokens, and the seconds until the first of them and until the last."""
    body = fields | {"messages": [{"role": "user", "content": prompt}], "stream": True, "seed": 0}
    body["stream_options"] = {"include_usage": True}
    request = urllib.request.Request(
        f"{running.url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    began, text, first_s = time.perf_counter(), "", 0
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        for event in (json.loads(line[5:]) for line in answer if line.startswith(b"data: {")):
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            first_s = first_s or bool(text) * (time.perf_counter() - began)
    return text, event["usage"]["completion_tokens"], first_s, time.perf_counter() - began


def run(running, workload, salt):
    """The answers, their tokens a second, and the same after each one's first token."""
    prompts, temperature, clients, most = workload
    fields = {"temperature": temperature, "max_tokens": most, "cache_salt": salt}
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda prompt: ask(running, prompt, fields), prompts))
    texts, tokens, firsts, lasts = zip(*answers, strict=True)
    decoding = clients * (sum(tokens) - len(tokens)) / (sum(lasts) - sum(firsts))
    return texts, sum(tokens) / (time.perf_counter() - began), decoding


def drafted(running):
    names = "accepted_tokens", "draft_tokens"
    return [running.metric(f"vllm:spec_decode_num_{name}_total") for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    parser.add_argument("--only", default="", help="the workloads whose names have this in them")
    parser.add_argument("--show", action="store_true", help="print the answers")
    args, flags = parser.parse_known_args()
    flags += ["--max-model-len", "2048"]

    with (
        server(args.model, *flags) as off,
        server(args.model, *flags, "--speculative-config", args.speculative_config) as on,
    ):
        for running in off, on:
            run(running, (CROWD[:2], 0, 2, 4), "warm")
        print("| Workload | Without, tokens/s | With | Ratio | After the first token | Accepted |")
        print("|---|--:|--:|--:|--:|--:|")
        for name, workload in WORKLOADS.items():
            if args.only not in name:
                continue
            before, results = drafted(on), {off: [], on: []}
            for turn in range(args.rounds):
                for running in (off, on)[:: -1 if turn % 2 else 1]:
                    results[running].append(run(running, workload, f"{name} {turn}"))
            (texts, *plain), (same, *fast) = (zip(*results[s], strict=True) for s in (off, on))
            assert texts == same, "speculation changed an answer"
            whole, decoding = (
                median(b / a for a, b in zip(*pair, strict=True))
                for pair in zip(plain, fast, strict=True)
            )
            right, tried = (b - a for a, b in zip(before, drafted(on), strict=True))
            print(
                f"| {name} | {median(plain[0]):.1f} | {median(fast[0]):.1f} | {whole:.2f}x | "
                f"{decoding:.2f}x | {right:.0f} of {tried:.0f} |",
                *texts[0][:2] * args.show,
                sep="\n",
                flush=True,
            )


if __name__ == "__main__":
    main()
