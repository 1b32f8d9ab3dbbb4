"""`brim bench serve`."""

import json
import math
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import uvloop
from tqdm import tqdm

from brim.bench import figures, load, prompts
from brim.bench.flags import read_flags
from brim.cli.main import COMMANDS
from brim.config.declare import Json
from brim.errors import SetupError
from brim.memory.process import allow_open_files
from brim.weights.files import ModelFiles


def run(words: Sequence[str]) -> int:
    given = read_flags(list(words), COMMANDS["bench"])
    allow_open_files(given.num_prompts + given.num_warmups + 256)
    traces, duration_s = uvloop.run(_measure(given))
    ranks, goals = given.metric_percentiles, dict(given.goodput)
    result = figures.summarize(traces, duration_s, given.percentile_metrics, ranks, goals)
    failures = "\n".join(figures.failures(traces))
    if not result["completed"]:
        raise SetupError(failures)
    print("\n".join(figures.table(result, ranks)))
    if failures:
        print(failures, file=sys.stderr)
    if given.save_result or given.append_result or given.save_detailed:
        _save(given, result | (figures.details(traces) if given.save_detailed else {}))
    return 0


async def _measure(given: Namespace) -> tuple[list[load.Trace], float]:
    key, chat = os.environ.get("OPENAI_API_KEY"), given.backend == "openai-chat"
    headers = ({"Authorization": f"Bearer {key.strip()}"} if key else {}) | dict(given.header)
    url = given.base_url + (given.endpoint or f"/v1/{'chat/' * chat}completions")
    async with load.session(headers) as http:
        if given.ready_check_timeout_sec:
            await load.wait_for_server(http, given.base_url, given.ready_check_timeout_sec)
        name = given.model
        if not name:
            name, given.model = await load.first_model(http, given.base_url)
        fields = {"model": given.served_model_name or name}
        fields |= {x: getattr(given, x) for x in ("temperature", "top_p", "top_k", "min_p")}
        fields["ignore_eos"] = given.ignore_eos or given.dataset_name in prompts.MADE_UP or None
        fields = {x: value for x, value in fields.items() if value is not None} | given.extra_body
        chosen = prompts.choose(given, ModelFiles(given.tokenizer or given.model), chat)
        bodies = [load.body_of(prompt, chat, fields) for prompt in chosen]
        warm, most = given.num_warmups, given.max_concurrency
        times = load.arrivals(given.num_prompts, given.request_rate, given.burstiness, given.seed)
        with tqdm(total=len(bodies), unit="request", disable=given.disable_tqdm or None) as bar:
            await load.send_all(http, url, bodies[:warm], [0] * warm, most, bar.update)
            return await load.send_all(http, url, bodies[warm:], times, most, bar.update)


def _save(given: Namespace, result: Json) -> None:
    date, most = time.strftime("%Y%m%d-%H%M%S"), given.max_concurrency
    setting = {
        "date": date,
        "model_id": given.model,
        "tokenizer_id": given.tokenizer or given.model,
    }
    for key in ("backend", "label", "num_prompts", "request_rate", "burstiness", "max_concurrency"):
        setting[key] = "inf" if getattr(given, key) == math.inf else getattr(given, key)
    pace = f"{given.request_rate}qps" + (f"-concurrency{most}" if most else "")
    usual = f"{given.label or given.backend}-{pace}-{Path(given.model).name}-{date}.json"
    path = Path(given.result_dir, given.result_filename or usual)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if given.append_result else "w") as file:
            print(json.dumps(setting | dict(given.metadata) | result), file=file)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Saved in {path}", file=sys.stderr)
