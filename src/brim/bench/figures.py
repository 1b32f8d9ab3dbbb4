"""From a run's traces to its figures, under the names in vLLM's result files."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from brim.bench.load import Trace
from brim.config.declare import Json

METRICS = {
    "ttft": "Time to first token",
    "tpot": "Time per later token",
    "itl": "Gap between chunks",
    "e2el": "Whole request",
}
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "request_goodput": "Requests/s within --goodput",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "All tokens/s",
}


def _seconds(trace: Trace) -> dict[str, list[float]]:
    if trace.error:
        return {name: [] for name in METRICS}
    first, last, later = trace.chunks[0], trace.chunks[-1], trace.output_tokens - 1
    return {
        "ttft": [first - trace.start],
        "tpot": [(last - first) / later] if later > 0 else [],
        "itl": [after - before for before, after in pairwise(trace.chunks)],
        "e2el": [last - trace.start],
    }


def summarize(
    traces: Sequence[Trace],
    duration_s: float,
    metrics: Sequence[str],
    percentiles: Sequence[float],
    goals_ms: Mapping[str, float],
) -> Json:
    good = [trace for trace in traces if not trace.error]
    timings = [_seconds(trace) for trace in good]
    read, written = sum(t.input_tokens for t in good), sum(t.output_tokens for t in good)
    in_time = sum(
        all(1000 * value <= goal for name, goal in goals_ms.items() for value in timing[name])
        for timing in timings
    )
    result: Json = {
        "duration": duration_s,
        "completed": len(good),
        "failed": len(traces) - len(good),
        "total_input_tokens": read,
        "total_output_tokens": written,
        "request_throughput": len(good) / duration_s,
        "request_goodput": in_time / duration_s if goals_ms else None,
        "output_throughput": written / duration_s,
        "total_token_throughput": (read + written) / duration_s,
    }
    for name in metrics:
        values = 1000 * np.array([value for timing in timings for value in timing[name]] or [0.0])
        found = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        found |= {f"p{rank:g}": np.percentile(values, rank) for rank in percentiles}
        result |= {f"{kind}_{name}_ms": float(value) for kind, value in found.items()}
    return result


def details(traces: Sequence[Trace]) -> Json:
    timings = [_seconds(trace) for trace in traces]
    return {
        "input_lens": [trace.input_tokens for trace in traces],
        "output_lens": [trace.output_tokens for trace in traces],
        "start_times": [trace.start for trace in traces],
        "ttfts": [sum(timing["ttft"]) for timing in timings],
        "itls": [timing["itl"] for timing in timings],
        "generated_texts": ["".join(trace.texts) for trace in traces],
        "errors": [trace.error for trace in traces],
    }


def table(result: Json, percentiles: Sequence[float]) -> Iterator[str]:
    for key, label in _TOTALS.items():
        if (value := result[key]) is not None:
            yield f"{label:<28}{value:>12,.{2 if isinstance(value, float) else 0}f}"
    kinds = "mean", "median", *(f"p{rank:g}" for rank in percentiles)
    yield f"\n{'Milliseconds':<28}" + "".join(f"{kind:>12}" for kind in kinds)
    for name, label in METRICS.items():
        if f"mean_{name}_ms" in result:
            cells = "".join(f"{result[f'{kind}_{name}_ms']:>12,.2f}" for kind in kinds)
            yield f"{f'{label} ({name})':<28}{cells}"


def failures(traces: Sequence[Trace]) -> Iterator[str]:
    for error, count in Counter(trace.error for trace in traces if trace.error).most_common(5):
        yield f"{count} failed: {error!r}"
