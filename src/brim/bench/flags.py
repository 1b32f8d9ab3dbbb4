"""The flags of `vllm bench serve` that brim's has too."""

import ast
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from brim.bench.figures import METRICS
from brim.bench.prompts import MADE_UP, SAVED
from brim.config.declare import Count, Json, Port, Positive, Seconds
from brim.config.flags import Parser, hyphenated
from brim.config.media import MediaLimits

_Ratio = Annotated[float, Meta(ge=0, le=1)]
_Rate = Annotated[float, Meta(gt=0)]
_Side = Annotated[int, Meta(ge=1, le=16384)]


def _typed(kind: Any, read: Callable[[str], Any] = str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return msgspec.convert(read(text), kind, strict=False)
        except (ValueError, SyntaxError, TypeError, AttributeError) as error:
            raise ArgumentTypeError(f"{text!r}: {error}") from None

    return convert


def _buckets(text: str) -> Json:
    buckets = {shape: share for shape, share in ast.literal_eval(text).items() if share}
    if not buckets or any(shape[2:] != (1,) for shape in buckets):
        raise ValueError("expected pictures, as in {(256, 256, 1): 1.0}; brim makes no videos")
    return {shape[:2]: share for shape, share in buckets.items()}


def _several(kind: Any) -> Callable[[str], Any]:
    return _typed(list[kind], lambda text: text.split(","))


def _pair(kind: Any, between: str) -> Callable[[str], Any]:
    return _typed(kind, lambda text: text.split(between, 1))


def _parser(description: str) -> Parser:
    parser = Parser(prog="brim bench serve", usage="%(prog)s [options]", description=description)
    group: Any = parser
    count, positive, ratio, rate = map(_typed, (Count, Positive, _Ratio, _Rate))
    named = _pair(tuple[str, str], "=")

    def add(names: str, help: str, kind: Any = str, default: Any = None, **more: Any) -> None:
        if kind is bool:
            group.add_argument(names, help=help, action="store_true")
            return
        more |= {} if "choices" in more else {"metavar": names.rpartition("-")[2].upper()}
        help += " Default: %(default)s." if default not in (None, []) else ""
        group.add_argument(*names.split(), help=help, type=kind, default=default, **more)

    group = parser.add_argument_group("The server")
    add("--backend", "The API.", str, "openai", choices=("openai", "vllm", "openai-chat"))
    add("--base-url", "The server, in place of the next two.")
    add("--host", "Its host.", str, "127.0.0.1")
    add("--port", "Its port.", _typed(Port), 8000)
    route = _typed(Annotated[str, Meta(pattern="^/")])
    add("--endpoint", "The route. The default follows --backend.", route)
    add("--model", "The default is the first that the server lists.")
    add("--served-model-name", "The name in requests, if it is not --model.")
    add("--tokenizer", "A folder or a name on the Hub, if it is not --model.")
    add("--trust-remote-code", "Accepted; brim runs no checkpoint's code.", bool)
    add("--header", "More headers, as NAME=VALUE.", named, [], nargs="*")
    add("--ready-check-timeout-sec", "How long to wait for the server.", _typed(Seconds), 0)

    group = parser.add_argument_group("The load")
    add("--num-prompts", "Requests to time.", positive, 1000)
    add("--num-warmups", "Other requests, sent first and not timed.", count, 0)
    add("--request-rate", "Requests a second; inf sends all at once.", rate, "inf")
    add("--burstiness", "1 is Poisson; less is burstier, and inf is even.", rate, 1.0)
    add("--max-concurrency", "The most requests in flight.", positive)
    add("--seed", "For the prompts and their times.", int, 0)
    add("--ignore-eos", "Generate every token. Made-up prompts always do.", bool)
    for name in ("--temperature", "--top-p", "--min-p"):
        add(name, "The default is the server's.", float)
    add("--top-k", "The default is the server's.", int)
    add("--extra-body", "More fields for every request.", _typed(Json, msgspec.json.decode), "{}")

    group = parser.add_argument_group("The prompts")
    add("--dataset-name", "`custom` is JSON lines.", str, "random", choices=(*MADE_UP, *SAVED))
    add("--dataset-path", "A file or, for `hf`, a folder or a name on the Hub.")
    add("--disable-shuffle", "Keep its order.", bool)
    add("--skip-chat-template", "Send `custom` prompts to /v1/completions as they are.", bool)
    add("--hf-subset", "The data set's configuration.")
    add("--hf-split", "Its split.", str, "train")
    others = "random", "sharegpt", "custom", "hf", "prefix-repetition"
    names = " ".join(["--output-len", *(f"--{name}-output-len" for name in others)])
    add(names, "Tokens to generate: a file's own, else 256 for `custom`, else 128.", positive)
    add("--random-input-len --input-len", "Tokens in a random prompt.", positive, 1024)
    add("--random-range-ratio", "How far both lengths vary, either way.", ratio, 0.0)
    add("--random-prefix-len", "More tokens, with which all prompts begin.", count, 0)
    add("--random-mm-base-items-per-request", "Pictures in a prompt.", count, 1)
    add("--random-mm-num-mm-items-range-ratio", "How far that varies.", ratio, 0.0)
    limits = _typed(MediaLimits, msgspec.json.decode)
    add("--random-mm-limit-mm-per-prompt", 'The most, as in {"image": 3}.', limits, "{}")
    buckets = _typed(dict[tuple[_Side, _Side], _Rate], _buckets)
    usual = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}"
    add("--random-mm-bucket-config", "Each (height, width, 1) with its share.", buckets, usual)
    add("--prefix-repetition-num-prefixes", "Different prefixes.", positive, 10)
    add("--prefix-repetition-prefix-len", "Tokens in each.", count, 256)
    add("--prefix-repetition-suffix-len", "Tokens after it.", positive, 256)

    group = parser.add_argument_group("The results")
    metrics, ranks = _several(Literal[*METRICS]), _several(Annotated[float, Meta(ge=0, le=100)])
    add("--percentile-metrics", f"Any of {','.join(METRICS)}.", metrics, "ttft,tpot,itl")
    add("--metric-percentiles", "As in 50,90,99.", ranks, "99")
    goal = _pair(tuple[Literal["ttft", "tpot", "e2el"], Seconds], ":")
    add("--goodput", "Goals in milliseconds, as in ttft:500 tpot:50.", goal, [], nargs="+")
    add("--disable-tqdm", "Show no progress bar.", bool)
    add("--save-result", "Write a JSON file.", bool)
    add("--append-result", "Add a line to it.", bool)
    add("--save-detailed", "Write it with each request's times and text.", bool)
    add("--result-dir", "Its folder.", str, ".")
    add("--result-filename", "Its name. The default has the rate, the model and the time.")
    add("--label", "A word for that name, and for the file.")
    add("--metadata", "More for the file, as KEY=VALUE.", named, [], nargs="*")
    return parser


def read_flags(words: Sequence[str], description: str) -> Namespace:
    parser = _parser(description)
    if words[:1] not in (["serve"], ["-h"], ["--help"]):
        parser.error("the one benchmark is `brim bench serve`")
    given = parser.parse_args(hyphenated(words[words[0] == "serve" :]))
    if (given.dataset_name in SAVED) != bool(given.dataset_path):
        parser.error(
            f"--dataset-path goes with --dataset-name {', '.join(SAVED)}, and they need it"
        )
    host = f"[{given.host.strip('[]')}]" if ":" in given.host else given.host
    given.base_url = (given.base_url or f"http://{host}:{given.port}").rstrip("/")
    if not given.base_url.startswith(("http://", "https://")):
        parser.error(f"--base-url {given.base_url}: expected one such as http://localhost:8000")
    return given
