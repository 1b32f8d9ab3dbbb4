"""Runs LLM servers one after another on the same workloads and prints one table."""

import argparse
import asyncio
import contextlib
import fcntl
import json
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import aiohttp
import psutil
from tokenizers import Tokenizer
from workloads import WORKLOADS, Plan, Prompt, make_plans

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "brim-peers"
MODELS = HOME / "models" / Path(os.environ.get("BENCH_MODEL", "SmolLM2-135M-Instruct")).name
MODEL = MODELS / "hf"
CACHE_TOKENS = 16384
START_TIMEOUT_S = 600
NOISY_CORES = 0.1
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

Metrics = dict[str, float]  # "start_s", "pss_mib", "<workload>.tok_s", "<workload>.ttft_ms", ...
REPORTED = ("tok_s", "ttft_ms", "start_s", "pss_mib")


class BenchError(Exception):
    """A server failed, or did other work than it was asked to."""


@dataclass(frozen=True)
class Server:
    name: str
    bits: int
    command: str
    peer: bool = False
    only: str = ""  # the one workload that it runs, if not all


def cache_bytes() -> int:
    config = json.loads((MODEL / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return int(
        CACHE_TOKENS * config["num_hidden_layers"] * config["num_key_value_heads"] * head * 4
    )


def builtin_peers() -> dict[str, Server]:
    home, models = shlex.quote(str(HOME)), shlex.quote(str(MODELS))
    shim = shlex.quote(str(Path(__file__).with_name("openvino_server.py")))
    cpus = sorted(os.sched_getaffinity(0))
    openvino = (
        f"{home}/openvino/bin/python {shim} --port {{port}}"
        f" --property KV_CACHE_PRECISION=bf16 {models}/openvino"
    )
    llama = (
        f"{home}/llama/build/bin/llama-server --host 127.0.0.1 --port {{port}} --offline --no-ui"
        f" --flash-attn on --parallel 64 --kv-unified --ctx-size {CACHE_TOKENS} --cache-ram 256"
        f" --model {models}"
    )
    vllm = (
        f"env LD_PRELOAD={home}/tcmalloc/lib/libtcmalloc_minimal.so.4:{home}/vllm/lib/libiomp5.so"
        f" VLLM_CACHE_ROOT={home}/vllm/cache"
        f" VLLM_CPU_OMP_THREADS_BIND={','.join(map(str, cpus))}"
        f" {home}/vllm/bin/python -m vllm.entrypoints.openai.api_server"
        " --model {model} --host 127.0.0.1 --port {port}"
        " --max-model-len 4096 --kv-cache-memory-bytes {cache}"
        " --disable-uvicorn-access-log"
    )
    commands = {
        "openvino-16": f"{openvino}-fp16",
        "llama-16": f"{llama}/bf16.gguf",
        "vllm-16": vllm,
        "openvino-8": f"{openvino}-int8 --property DYNAMIC_QUANTIZATION_GROUP_SIZE=64",
        "llama-8": f"{llama}/q8_0.gguf",
    }
    return {n: Server(n, int(n.split("-")[1]), c, peer=True) for n, c in commands.items()}


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    model: str

    async def complete(self, prompt: Prompt, output: int) -> float:
        """Streams one completion, checks its usage, and returns when its first token came."""
        body = {
            "model": self.model,
            "prompt": prompt.text,
            "max_tokens": output,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        first, data = None, bytearray()
        async with self.session.post("/v1/completions", json=body) as response:
            if response.status != 200:
                raise BenchError(f"HTTP {response.status}: {await response.text()}")
            async for chunk in response.content.iter_any():
                data += chunk
                if first is None and re.search(rb'"text":\s*"[^"]', data):
                    first = time.perf_counter()
        # Only the last events are parsed: the client shares its cores with the server.
        events = [json.loads(event) for event in re.findall(rb"data: ?(\{.*)", data)[-2:]]
        usage: dict[str, int] = next((e["usage"] for e in reversed(events) if e.get("usage")), {})
        got_in, got_out = usage.get("prompt_tokens", -1), usage.get("completion_tokens")
        slack = 2 + prompt.tokens // 100  # tokenizers split whitespace before digits differently
        if got_out != output or abs(got_in - prompt.tokens) > slack:
            raise BenchError(f"wanted {prompt.tokens} in, {output} out; the stream ended {events}")
        return first or time.perf_counter()

    async def load(self, prompts: list[Prompt], clients: int, output: int) -> Metrics:
        """A closed loop: each client sends its next prompt when its last one has finished."""
        pending, waits = iter(prompts), []

        async def work() -> None:
            for prompt in pending:
                sent = time.perf_counter()
                waits.append(await self.complete(prompt, output) - sent)

        began = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(clients)))
        wall = time.perf_counter() - began
        return {"tok_s": len(prompts) * output / wall, "ttft_ms": median(waits) * 1e3, "s": wall}


class Monitor:
    """Watches a process tree. PSS is slow to read, so it is read only when RSS has grown."""

    def __init__(self, pid: int) -> None:
        self.root = psutil.Process(pid)
        self.rss = self.pss = 0

    def tree(self) -> list[psutil.Process]:
        return [self.root, *self.root.children(recursive=True)]

    def foreign_cpu_s(self) -> float:
        """A running total of the CPU time that went to neither the server nor this client."""
        ours = sum(sum(process.cpu_times()[:4]) for process in [psutil.Process(), *self.tree()])
        host = psutil.cpu_times()
        return float(host.user + host.nice + host.system + host.steal - ours)

    def sample(self, growth: float = 0) -> None:
        with contextlib.suppress(psutil.Error):
            tree = self.tree()
            rss = sum(process.memory_info().rss for process in tree)
            if rss > self.rss * growth:
                self.pss = max(self.pss, sum(process.memory_full_info().pss for process in tree))
                self.rss = max(self.rss, rss)

    async def run(self) -> None:
        while True:
            self.sample(growth=1.02)
            await asyncio.sleep(0.5)


def note(message: str) -> None:
    print(message, file=sys.stderr)


def log_path(server: Server) -> Path:
    return HOME / "logs" / f"{server.name}.log"


@contextlib.contextmanager
def spawn(server: Server, port: int) -> Iterator[subprocess.Popen[bytes]]:
    words = shlex.split(server.command.replace("{cache}", str(cache_bytes())))
    argv = [word.replace("{port}", str(port)).replace("{model}", str(MODEL)) for word in words]
    log_path(server).parent.mkdir(exist_ok=True)
    with log_path(server).open("wb") as log:
        process = subprocess.Popen(
            argv, env=os.environ | QUIET, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def connect(session: aiohttp.ClientSession, process: subprocess.Popen[bytes]) -> Client:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with session.get("/v1/models") as response:
                if response.status == 200:
                    return Client(session, (await response.json())["data"][0]["id"])
        await asyncio.sleep(0.02)
    raise BenchError("the server did not start")


@contextlib.asynccontextmanager
async def running(server: Server) -> AsyncIterator[tuple[Client, Monitor, float]]:
    """Starts a server and yields a client, a monitor and its seconds to a first token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # llama-server drops a connection after a stream, so no server gets to reuse one.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", connector=connector, timeout=aiohttp.ClientTimeout(total=1800)
    ) as session:
        began = time.perf_counter()
        with spawn(server, port) as process:
            monitor = Monitor(process.pid)
            watcher = asyncio.create_task(monitor.run())
            try:
                client = await connect(session, process)
                first = await client.complete(Prompt("Once upon a time", 4), 1)
                yield client, monitor, first - began
            finally:
                watcher.cancel()


async def measure(server: Server, plans: dict[str, Plan]) -> Metrics:
    async with running(server) as (client, monitor, start_s):
        metrics = {"start_s": start_s}
        for name, plan in plans.items():
            if server.only not in ("", name):
                continue
            await client.load(plan.warmup, plan.workload.clients, 4)
            before = monitor.foreign_cpu_s()
            result = await client.load(plan.timed, plan.workload.clients, plan.workload.output)
            result["noise"] = max(0, monitor.foreign_cpu_s() - before) / result["s"]
            if result["noise"] > NOISY_CORES:
                note(f"{server.name} {name}: other processes used {result['noise']:.2f} cores")
            metrics |= {f"{name}.{key}": value for key, value in result.items()}
            monitor.sample()
        return metrics | {"pss_mib": monitor.pss / 2**20}


def run_rounds(
    servers: list[Server], plans: dict[str, Plan], rounds: int, lock: Path | None
) -> tuple[dict[Server, list[Metrics]], dict[str, str]]:
    """Round 0 only starts each server, to fill the page cache and its compile caches."""
    runs: dict[Server, list[Metrics]] = {server: [] for server in servers}
    errors: dict[str, str] = {}
    for number in range(rounds + 1):
        for server in list(runs):
            try:
                with contextlib.ExitStack() as stack:
                    if lock:
                        time.sleep(0.2)  # lets a process that is already waiting go first
                        fcntl.flock(stack.enter_context(lock.open("a")), fcntl.LOCK_EX)
                    metrics = asyncio.run(measure(server, plans if number else {}))
            except (BenchError, aiohttp.ClientError, psutil.Error, OSError) as error:
                errors[server.name] = str(error) or repr(error)
                note(f"{server.name} failed: {error!r}; see {log_path(server)}")
                del runs[server]
                continue
            shown = " ".join(f"{k}={v:.2f}" for k, v in metrics.items() if k.endswith(REPORTED))
            note(f"round {number} {server.name}: {shown}")
            if number:
                runs[server].append(metrics)
    return runs, errors


def advantage(server: Server, medians: dict[Server, Metrics]) -> Metrics:
    """Each figure against the best peer of the same class; above 1 always means better."""
    peers = [m for other, m in medians.items() if other.peer and other.bits == server.bits]
    if server.peer or not peers:
        return {}
    ratios = {}
    for key, value in medians[server].items():
        if key.endswith(REPORTED):
            theirs = [peer[key] for peer in peers if key in peer] or [math.nan]
            ratios[key] = value / max(theirs) if key.endswith("tok_s") else min(theirs) / value
    return ratios


def table(medians: dict[Server, Metrics], workloads: list[str]) -> str:
    columns = [(f"{name} tok/s", f"{name}.tok_s", ".1f") for name in workloads]
    columns += [(f"{name} TTFT ms", f"{name}.ttft_ms", ".0f") for name in workloads]
    columns += [("start s", "start_s", ".2f"), ("peak PSS MiB", "pss_mib", ".0f")]
    rows = [["server", *(title for title, _, _ in columns)], ["---", *["--:"] * len(columns)]]
    for server in sorted(medians, key=lambda server: -server.bits):
        own = medians[server]
        rows.append([server.name, *(format(own[k], f) if k in own else "" for _, k, f in columns)])
        if ratios := advantage(server, medians):
            label = f"{server.name} vs best {server.bits}-bit peer"
            rows.append([label, *(f"{ratios[key]:.2f}x" for _, key, _ in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def contender(spec: str) -> Server:
    match = re.fullmatch(r"([\w.+-]+):(16|8)=(.*\{port\}.*)", spec, re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError("expected NAME:16=COMMAND or NAME:8=COMMAND with {port}")
    return Server(match[1], int(match[2]), match[3])


def main() -> int:
    peers = builtin_peers()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--server", type=contender, action="append", default=[], metavar="NAME:CLASS=COMMAND",
        help="a contender of class 16 or 8; {port}, {model} and {cache} are filled in")  # fmt: skip
    add("--peers", default=",".join(peers),
        help="default: %(default)s; '' for none; PEER:WORKLOAD for only that one")  # fmt: skip
    add("--workloads", default=",".join(WORKLOADS), help="default: %(default)s")
    add("--rounds", type=int, default=1, help="interleaved rounds; medians are reported")
    add("--seed", type=int, default=0, help="chooses the prompts")
    add("--text", type=Path, metavar="FILE", help="prose to cut the prompts from")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    add("--lock", type=Path, metavar="FILE", help="flock this file while a server runs")
    args = parser.parse_args()

    named, workloads = ([n for n in s.split(",") if n] for s in (args.peers, args.workloads))
    chosen = dict(name.partition(":")[::2] for name in named)
    if unknown := (set(chosen) - set(peers)) | ({*workloads, *chosen.values()} - {*WORKLOADS, ""}):
        parser.error(f"unknown peer or workload: {', '.join(sorted(unknown))}")
    servers = [replace(peers[name], only=only) for name, only in chosen.items()] + args.server
    if not servers or len({server.name for server in servers}) < len(servers) or args.rounds < 1:
        parser.error("need at least one round and one server, and no name twice")

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # stop the server
    text = args.text.read_text() if args.text else "\n\n".join(topics.values())
    plans = make_plans(
        Tokenizer.from_file(str(MODEL / "tokenizer.json")), text, args.seed, workloads
    )
    runs, errors = run_rounds(servers, plans, args.rounds, args.lock)
    medians = {s: {key: median(m[key] for m in ms) for key in ms[0]} for s, ms in runs.items()}
    print(table(medians, workloads))
    for name, error in errors.items():
        print(f"\n{name} failed and is left out: {error}")
    if args.json:
        report = {
            "model": MODELS.name,
            "seed": args.seed,
            "workloads": {name: asdict(WORKLOADS[name]) for name in workloads},
            "servers": [
                asdict(s) | {"median": m, "vs_best_peer": advantage(s, medians), "rounds": runs[s]}
                for s, m in medians.items()
            ],
            "errors": errors,
        }
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
