"""`brim bench serve`: its prompts, its arithmetic, and whole runs against real and mock servers."""

import io
import json
import shlex
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from brim.bench import figures, load, prompts
from brim.bench.flags import read_flags
from brim.cli.main import main
from brim.errors import SetupError
from brim.weights.files import ModelFiles
from tests.servers import server


def choose(model, line, chat=False):
    return prompts.choose(read_flags(["serve", *shlex.split(line)], ""), ModelFiles(model), chat)


def lengths(model, chosen):
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    return [len(tokenizer.encode(prompt.text)) for prompt in chosen]


def test_random_prompts_have_exactly_the_lengths_asked_for(smollm):
    line = "--num-prompts 40 --random-input-len 100 --random-prefix-len 20 --random-output-len 10"
    exact = choose(smollm, line)
    assert set(lengths(smollm, exact)) == {120}
    assert len({prompt.text for prompt in exact}) == 40
    assert len({tuple(prompt.text.split()[:20]) for prompt in exact}) == 1
    varied = choose(smollm, f"{line} --random-range-ratio 0.5")
    assert 70 <= min(lengths(smollm, varied)) < 90 < 150 < max(lengths(smollm, varied)) <= 170
    assert {prompt.max_tokens for prompt in varied} <= set(range(5, 16))


def test_the_seed_decides_the_prompts_and_their_pictures(tiny_model):
    line = (
        "--dataset-name random-mm --num-prompts 3 --random-mm-base-items-per-request 5 "
        """--random-mm-limit-mm-per-prompt '{"image":2}' --random-mm-bucket-config {(9,30,1):1}"""
    )
    first, again, other = (choose(tiny_model, f"{line} --seed {n}", True) for n in (1, 1, 2))
    assert first == again != other
    assert len({url for prompt in first for url in prompt.pictures}) == 6
    with pytest.raises(SetupError, match="openai-chat"):
        choose(tiny_model, line)


def test_repeated_prefixes_are_shared_evenly(tiny_model):
    chosen = choose(tiny_model, "--dataset-name prefix_repetition --num-prompts 30")
    starts = [prompt.text[:200] for prompt in chosen]
    assert [starts.count(start) for start in set(starts)] == [3] * 10
    assert set(lengths(tiny_model, chosen)) == {512}


def test_sharegpt_takes_first_questions_of_a_fair_length(tiny_model, tmp_path):
    def talk(*turns):
        return {"conversations": [{"from": "x", "value": turn} for turn in turns]}

    answer = "It is in the north of the country."
    rows = [talk("Where is that river?", answer, "And?"), talk("a", answer), talk("Alone here")]
    (tmp_path / "a.json").write_text(json.dumps([*rows, talk("long " * 2000, answer)], indent=1))
    line = f"--dataset-name sharegpt --dataset-path {tmp_path}/a.json --num-prompts 2"
    [tokens] = lengths(tiny_model, [prompts.Prompt(answer, 0)])
    assert choose(tiny_model, line) == [prompts.Prompt("Where is that river?", tokens)] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_as_people_save_them(tiny_model, tmp_path, encoding):
    text = '{"prompt": "猫\u2028a"}\r\n\r\n{"prompt": "b", "output_tokens": 3}\r\n'
    (tmp_path / "a").write_bytes(text.encode(encoding))
    line = f"--dataset-name custom --dataset-path {tmp_path}/a --num-prompts 2 --disable-shuffle"
    plain = [prompts.Prompt("猫\u2028a", 256), prompts.Prompt("b", 3)]
    assert choose(tiny_model, f"{line} --skip-chat-template") == plain
    assert choose(tiny_model, line, chat=True) == plain
    assert choose(tiny_model, line)[1].text.startswith("<|im_start|>user\nb<|im_end|>")


def test_a_line_with_no_count_of_tokens_is_refused(tiny_model, tmp_path):
    (tmp_path / "a").write_text('{"prompt": "a", "output_tokens": "many"}')
    with pytest.raises(SetupError, match="'many', not a count"):
        choose(tiny_model, f"--dataset-name custom --dataset-path {tmp_path}/a")


def test_a_data_set_laid_out_like_visionarena(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    import pyarrow
    import pyarrow.parquet

    Image.new("RGBA", (8, 8)).save(saved := io.BytesIO(), "PNG")
    row = {"images": [{"bytes": saved.getvalue(), "path": "a.png"}]}
    row["conversation"] = [[{"role": "user", "content": "What is this?"}]]
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "set/train.parquet")
    line = f"--dataset-name hf --dataset-path {tmp_path}/set --num-prompts 1 --hf-output-len 7"
    [prompt] = choose(tiny_model, line, chat=True)
    assert (prompt.text, prompt.max_tokens, len(prompt.pictures)) == ("What is this?", 7, 1)

    row["images"][0]["bytes"] = b"no picture"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "set/train.parquet")
    with pytest.raises(SetupError, match="cannot identify image"):
        choose(tiny_model, line, chat=True)


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (0.25, 2), (float("inf"), 0)])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness, spread):
    gaps = np.diff(load.arrivals(20000, 50, burstiness, seed=0), prepend=0)
    assert gaps.mean() == pytest.approx(1 / 50)
    assert gaps.std() * 50 == pytest.approx(spread, abs=0.05)


def test_the_figures_of_a_worked_example():
    traces = [
        load.Trace(1.0, [1.1, 1.2, 1.5], input_tokens=10, output_tokens=5),
        load.Trace(2.0, [2.3], input_tokens=20, output_tokens=1),
        load.Trace(0.0, [9.0], error="cut"),
    ]
    result = figures.summarize(traces, 2.0, list(figures.METRICS), [75], {"ttft": 200})
    expected = {"completed": 2, "failed": 1, "output_throughput": 3, "total_token_throughput": 18}
    expected |= {"request_goodput": 0.5, "mean_ttft_ms": 200, "p75_ttft_ms": 250}
    expected |= {"mean_tpot_ms": 100, "median_itl_ms": 200, "std_itl_ms": 100, "mean_e2el_ms": 400}
    assert {key: result[key] for key in expected} == pytest.approx(expected)


def test_whole_runs_agree_with_the_servers_own_counts(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    with server(tiny_model, "--api-key", "k", "--served-model-name", "tiny") as running:
        for backend in ("openai", "openai-chat"):
            line = (
                f"bench serve --backend {backend} --port {running.port} --num-prompts 12 "
                "--random_input_len 30 --random-output-len 5 --max-concurrency 4 --append-result "
                f"--save-detailed --result-dir {tmp_path} --result-filename a --metadata run=1"
            )
            assert main(line.split()) == 0
        counted = [running.metric(f"vllm:{x}_tokens_total") for x in ("prompt", "generation")]
    plain, chat = map(json.loads, (tmp_path / "a").read_text().splitlines())
    assert (plain["input_lens"], plain["output_lens"]) == ([30] * 12, [5] * 12)
    assert (plain["request_rate"], plain["run"], plain["model_id"]) == ("inf", "1", str(tiny_model))
    assert counted == [360 + chat["total_input_tokens"], 60 + chat["total_output_tokens"]]
    assert "Time to first token" in capsys.readouterr().out


@contextmanager
def answering(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        try:
            yield mock.server_port
        finally:
            mock.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (503, "busy", "503 busy"),
        (200, 'data: {"choices": [{"text": "a"}]}\n\n', "ended before"),
        (200, 'data: {"error": {"message": "it died"}}\n\ndata: [DONE]\n\n', "it died"),
        (200, "data: <html>\n\n", "malformed"),
    ],
)
def test_a_broken_answer_is_a_failure(tiny_model, capsys, status, body, words):
    with answering(status, body) as port:
        assert main(f"bench serve --model {tiny_model} --port {port} --num-prompts 2".split()) == 1
    out, err = capsys.readouterr()
    assert (out, "2 failed" in err, words in err) == ("", True, True)


@pytest.mark.parametrize(
    "line",
    [
        "latency",
        "serve --num-prompts 0",
        "serve --request-rate nan",
        "serve --dataset-name sharegpt",
        "serve --dataset-path a.json",
        "serve --goodput ttft",
        "serve --percentile-metrics ttft,x",
        "serve --random-mm-bucket-config {(8,8,4):1}",
        "serve --random-mm-bucket-config [",
        "serve --base-url localhost:1",
        "serve --endpoint v1/completions",
    ],
)
def test_bad_flags_get_one_line(line, capsys):
    assert main(["bench", *line.split()]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
