"""vLLM's metrics, counted in plain numbers. The Prometheus library sees them only at a scrape."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from time import time
from typing import TYPE_CHECKING

from brim.cluster.fleet import Fleet
from brim.engine.messages import Stats
from brim.frontend.adapters import Adapters
from brim.frontend.generation import Choice
from brim.frontend.tasks import Headcount

if TYPE_CHECKING:
    from prometheus_client import Metric


def _bounds(text: str) -> list[float]:
    return [float(word) for word in text.split()]


_FIRST = _bounds(".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640 2560")
_GAP = _bounds(".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 20 40 80")
_WHOLE = _bounds(".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680")
_STEP = _bounds("1 8 16 32 64 128 256 512 1024 2048 4096 8192 16384")
_MOST_UNCOUNTED = 64
_COUNTERS = {
    "prompt_tokens": "Prompt tokens processed.",
    "prompt_tokens_cached": "Prompt tokens found in the prefix cache.",
    "generation_tokens": "Tokens generated.",
    "num_preemptions": "Sequences that gave up their cache blocks to others.",
    "prefix_cache_queries": "Tokens looked for in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
    "mm_cache_queries": "Pictures that the prefix cache did not cover.",
    "mm_cache_hits": "Those of them that were not encoded again.",
}
_DRAFT_COUNTERS = {
    "spec_decode_num_drafts": "Drafts checked.",
    "spec_decode_num_draft_tokens": "Tokens in those drafts.",
    "spec_decode_num_accepted_tokens": "Those of them that were right.",
}


class Histogram:
    def __init__(self, bounds: list[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[str, float]]:
        names = [*map(str, self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))


class Metrics:
    """A `replica` counts from zero among `replicas`, which are their ranks."""

    def __init__(
        self, max_model_len: int, fleet: Fleet, adapters: Adapters, draft_tokens: int = 0
    ) -> None:
        self._adapters = adapters
        self._fleet = fleet
        self._latest: dict[int, Stats] = {}
        self._counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.at_door = Headcount()  # requests that wait in the front end
        self._helps = _COUNTERS | (_DRAFT_COUNTERS if draft_tokens else {})
        self._draft_tokens = draft_tokens
        self._accepted: defaultdict[int, Counter[int]] = defaultdict(Counter)  # drafts, by length
        self.gauges: dict[str, tuple[str, float]] = {}  # a feature's own, each with its help
        self.finishes = dict.fromkeys(("stop", "length", "abort", "error", "repetition"), 0)
        steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        sizes = [float(size) for size in steps if size <= max_model_len]
        bounds = {
            "time_to_first_token_seconds": _FIRST,
            "inter_token_latency_seconds": _GAP,
            "request_time_per_output_token_seconds": _GAP,
            "e2e_request_latency_seconds": _WHOLE,
            "request_queue_time_seconds": _WHOLE,
            "request_inference_time_seconds": _WHOLE,
            "request_prefill_time_seconds": _WHOLE,
            "request_decode_time_seconds": _WHOLE,
            "request_prompt_tokens": sizes,
            "request_generation_tokens": sizes,
            "request_max_num_generation_tokens": sizes,
            "request_params_max_tokens": sizes,
            "request_params_n": _bounds("1 2 5 10 20"),
            "iteration_tokens_total": _STEP,
        }
        self.histograms = {name: Histogram(each) for name, each in bounds.items()}
        self._uncounted: list[tuple[float, ...]] = []  # finished choices' times and sizes
        self._answers: Counter[tuple[str, str, str]] = Counter()
        self._durations: defaultdict[tuple[str, str], Histogram] = defaultdict(
            lambda: Histogram([0.1, 0.5, 1.0])
        )

    @property
    def replicas(self) -> range:
        return self._fleet.replicas

    @property
    def _stats(self) -> dict[int, Stats]:
        return {at: self._latest.get(at, Stats()) for at in range(len(self.replicas))}

    @property
    def stats(self) -> Stats:
        """The sequences and blocks of all engines together."""
        each = self._stats.values()
        return Stats(
            running=sum(it.running for it in each),
            waiting=sum(it.waiting for it in each),
            used_blocks=sum(it.used_blocks for it in each),
        )

    @property
    def counts(self) -> dict[str, int]:
        return {name: sum(each[name] for each in self._counts.values()) for name in self._helps}

    @property
    def cache_usage(self) -> float:
        return self.stats.used_blocks / self._fleet.blocks / len(self.replicas)

    @property
    def waiting(self) -> int:
        return self.stats.waiting + self.at_door.count

    def add_counter(self, name: str, help: str) -> None:
        self._helps[name] = help

    def count(self, name: str, amount: int = 1) -> None:
        self._counts[0][name] += amount

    def observe(self, name: str, value: float, times: int = 1) -> None:
        self.histograms[name].observe(value, times)

    def started(self, prompt_tokens: int, cached_tokens: int, replica: int) -> None:
        self._counts[replica]["prompt_tokens"] += prompt_tokens
        self._counts[replica]["prompt_tokens_cached"] += cached_tokens

    def stepped(self, stats: Stats, new_tokens: int, replica: int) -> None:
        self._latest[replica] = stats
        counts = self._counts[replica]
        counts["generation_tokens"] += new_tokens
        if stats.preemptions or stats.prefix_queries or stats.media_queries:
            counts["num_preemptions"] += stats.preemptions
            counts["prefix_cache_queries"] += stats.prefix_queries
            counts["prefix_cache_hits"] += stats.prefix_hits
            counts["mm_cache_queries"] += stats.media_queries
            counts["mm_cache_hits"] += stats.media_hits
        if stats.accepted:
            counts["spec_decode_num_drafts"] += len(stats.accepted)
            counts["spec_decode_num_draft_tokens"] += stats.draft_tokens
            counts["spec_decode_num_accepted_tokens"] += sum(stats.accepted)
            self._accepted[replica].update(stats.accepted)
        if stats.step_tokens:
            self.observe("iteration_tokens_total", stats.step_tokens)

    def finished(self, choice: Choice, arrival_s: float, submitted_s: float) -> None:
        self.finishes[choice.finish_reason or "abort"] += 1
        group, first_s, last_s = choice.group, choice.first_token_s, choice.last_token_s
        times = arrival_s, submitted_s + group.queued_s, first_s, last_s
        sizes = len(group.prompt.ids), len(choice.tokens), group.prompt.sampling.max_tokens
        self._uncounted.append((*times, *sizes))
        if len(self._uncounted) == _MOST_UNCOUNTED:
            self._count_finished()

    def _count_finished(self) -> None:
        """Many at a time, since a step of the engine leaves this code in no processor cache."""
        for arrival_s, begun_s, first_s, last_s, prompt, tokens, max_tokens in self._uncounted:
            scheduled_s, decode_s = min(begun_s, first_s), last_s - first_s
            self.observe("e2e_request_latency_seconds", last_s - arrival_s)
            self.observe("request_queue_time_seconds", scheduled_s - arrival_s)
            self.observe("request_prefill_time_seconds", first_s - scheduled_s)
            self.observe("request_decode_time_seconds", decode_s)
            self.observe("request_inference_time_seconds", last_s - scheduled_s)
            self.observe("request_time_per_output_token_seconds", decode_s / max(tokens - 1, 1))
            self.observe("request_prompt_tokens", prompt)
            self.observe("request_generation_tokens", tokens)
            self.observe("request_params_max_tokens", max_tokens)
        self._uncounted.clear()

    def answered(self, handler: str, method: str, status: int, duration_s: float) -> None:
        self._answers[handler, method, f"{status // 100}xx"] += 1
        self._durations[handler, method].observe(duration_s)

    def http_families(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

        labels = ["handler", "method", "status"]
        answers = CounterMetricFamily("http_requests", "Requests answered.", labels=labels)
        for key, count in self._answers.items():
            answers.add_metric(key, count)
        durations = HistogramMetricFamily(
            "http_request_duration_seconds", "Time to answer.", labels=labels[:2]
        )
        for route, histogram in self._durations.items():
            durations.add_metric(route, histogram.buckets(), histogram.sum)
        yield from (answers, durations)

    def engine_families(self, model_name: str, cache_config: dict[str, str]) -> Iterator["Metric"]:
        """What belongs to no engine in particular, such as latencies, is under the first."""
        from prometheus_client import Metric

        engines = [{"model_name": model_name, "engine": str(rank)} for rank in self.replicas]
        common = engines[0]

        def family(
            kind: str, name: str, help: str, label: str = "", **rows: Sequence[float]
        ) -> Metric:
            """A sample for each engine and keyword, which is its value of any `label`."""
            metric = Metric(f"vllm:{name}", help, kind)
            sample = metric.name + ("_total" if kind == "counter" else "")
            for key, values in rows.items():
                for engine, value in zip(engines, values, strict=False):
                    metric.add_sample(sample, engine | ({label: key} if label else {}), value)
            return metric

        stats, zeros = self._stats.values(), [0] * len(engines)
        running, waiting = [it.running for it in stats], [it.waiting for it in stats]
        waiting[0] += self.at_door.count
        usage = [it.used_blocks / self._fleet.blocks for it in stats]
        yield family("gauge", "num_requests_running", "Sequences running.", value=running)
        yield family("gauge", "num_requests_waiting", "Sequences waiting.", value=waiting)
        yield family("gauge", "kv_cache_usage_perc", "From 0 to 1.", value=usage)
        reasons = {"capacity": waiting, "deferred": zeros}
        yield family("gauge", "num_requests_waiting_by_reason", "By cause.", "reason", **reasons)
        states = {"awake": [1] * len(engines), "weights_offloaded": zeros, "discard_all": zeros}
        yield family("gauge", "engine_sleep_state", "Always awake.", "sleep_state", **states)
        info = Metric("vllm:cache_config_info", "The cache's settings.", "gauge")
        for engine in engines:
            info.add_sample(info.name, cache_config | {"engine": engine["engine"]}, 1)
        yield info
        if (usage_labels := self._adapters.usage())["max_lora"] != "0":
            info = Metric("vllm:lora_requests_info", "The adapters in use, and the time.", "gauge")
            info.add_sample(info.name, usage_labels, time())
            yield info
        for name, help in self._helps.items():
            yield family(
                "counter", name, help, value=[self._counts[at][name] for at in self._stats]
            )
        if self._draft_tokens:
            drafts = [self._accepted[at].items() for at in self._stats]
            places = {
                str(at): [sum(count for right, count in each if right > at) for each in drafts]
                for at in range(self._draft_tokens)
            }
            name = "spec_decode_num_accepted_tokens_per_pos"
            yield family("counter", name, "By place in the draft.", "position", **places)
        for name, (help, value) in self.gauges.items():
            yield family("gauge", name, help, value=[value])
        finishes = {reason: [count] for reason, count in self.finishes.items()}
        yield family("counter", "request_success", "Finished.", "finished_reason", **finishes)
        self._count_finished()
        for name, histogram in self.histograms.items():
            metric = Metric(f"vllm:{name}", name.replace("_", " "), "histogram")
            buckets = histogram.buckets()
            for bound, count in buckets:
                metric.add_sample(f"{metric.name}_bucket", common | {"le": bound}, count)
            metric.add_sample(f"{metric.name}_count", common, buckets[-1][1])
            metric.add_sample(f"{metric.name}_sum", common, histogram.sum)
            yield metric
