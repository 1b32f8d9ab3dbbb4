"""Qwen2-VL in GPTQ Int8 keeps a large cache, whatever the limit on images (vllm#14184)."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.api.fuzz import fuzz
from tests.frontend.media import asking, clip, part, photo, saved
from tests.memory.load import complete_all, foretold, peaks, prompt, undivided_bytes
from tests.servers import PATIENT, eventually, frozen, server
from tests.tiny_quantized import quantize
from tests.tiny_vision import tiny_vision_checkpoint

REAL = Path(__file__).parents[1] / "memory/configs/qwen2-vl-7b-gptq-int8"
NAME = "Qwen2-VL-7B-Int8"
FLAGS = "--served-model-name", NAME, "--limit-mm-per-prompt", "image=3,video=1"
BUDGET_MIB = 720


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Whatever the tests do, the whole process tree stays within the budget."""
    folder = tiny_vision_checkpoint(tmp_path_factory.mktemp("vision") / "model")
    quantize(folder, "gptq-int8")
    memory = "--memory-budget", f"{BUDGET_MIB}MiB", "--num-gpu-blocks-override", 128
    local = "--device", "cpu", "--allowed-media-domains", "127.0.0.1", *PATIENT
    with peaks() as most, server(folder, *FLAGS, *memory, *local) as started:
        yield started
    assert 0 < most[started.process.pid] <= BUDGET_MIB << 20


def ask(running, *parts, text="What is this?", status=200):
    body = {"messages": asking(*parts, text=text), "max_tokens": 4, "temperature": 0}
    return running.json("/v1/chat/completions", body | {"model": NAME}, status=status)


def test_the_real_model_gets_180000_tokens_on_the_real_card_whatever_the_limit():
    card = "--device", "cuda", "--device-memory", "23.68GiB", "--gpu-memory-utilization", 0.9
    plan = foretold(REAL, *FLAGS, *card)

    assert plan["lines"]["weights"] == pytest.approx(9.52 * 2**30, rel=0.02)
    assert plan["kv_tokens"] >= 180_000
    assert (plan["max_model_len"], plan["max_media_tokens"]) == (32768, 16384)
    assert plan == foretold(REAL, "--limit-mm-per-prompt", "image=100", *card)


def test_three_images_and_a_video_are_answered_and_a_fourth_image_is_not(running):
    parts = [*(part(photo(112, 84, seed)) for seed in range(3)), part(clip(20), "video")]
    stream = running.client().chat.completions.create(
        model=NAME, messages=asking(*parts), max_tokens=4, temperature=0, stream=True
    )
    text = "".join(chunk.choices[0].delta.content for chunk in stream)

    whole = ask(running, *parts)

    assert text == whole["choices"][0]["message"]["content"]
    counted = running.json("/tokenize", {"messages": asking(*parts)})
    assert whole["usage"]["prompt_tokens"] == counted["count"]
    assert (counted["tokens"].count(5), counted["tokens"].count(6)) == (3 * 12, 2 * 6)
    assert "at most 3 image" in ask(running, *parts, parts[0], status=400)["error"]["message"]


def test_a_second_question_about_a_picture_does_not_encode_it_again(running):
    ask(running, picture := part(photo(280, 280, 9)))
    hits = running.metric("vllm:mm_cache_hits_total")

    ask(running, {"type": "text", "text": "Look again."}, picture)

    assert running.metric("vllm:mm_cache_hits_total") == hits + 1


def test_four_of_the_largest_images_are_answered_while_text_fills_the_cache(running):
    texts = [{"prompt": prompt(seed, 1000), "max_tokens": 8} for seed in range(8)]
    with ThreadPoolExecutor(5) as pool:
        filling = pool.submit(complete_all, running, texts)
        answers = list(pool.map(lambda i: ask(running, part(photo(896, 896, i))), range(4)))

    assert len(filling.result()) == 8
    assert all(answer["usage"]["prompt_tokens"] > 1024 for answer in answers)


def test_64_photographs_at_once_all_succeed(running):
    grain = np.random.default_rng(0).integers(0, 32, (3000, 4000, 1), np.uint8)
    data = saved(Image.fromarray(np.asarray(photo(4000, 3000)) | grain), "JPEG", quality=90)
    picture = part(data)

    with ThreadPoolExecutor(64) as pool:
        with frozen(running.tree()[1]):
            sent = [pool.submit(ask, running, picture) for _ in range(64)]
            eventually(lambda: running.metric("vllm:num_requests_waiting") > 40)
            ask(running, text="猫" * 1000, status=400)  # too long, and told so before any is done
        answers = [each.result() for each in sent]

    assert len(data) > 2_000_000
    assert len({answer["choices"][0]["message"]["content"] for answer in answers}) == 1


def test_large_files_wait_their_turn_to_be_fetched(running, tmp_path):
    data = saved(photo(56, 56))
    (tmp_path / "fits").write_bytes(data + bytes(20 << 20))
    (tmp_path / "over").write_bytes(data + bytes(27 << 20))
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)

    with ThreadingHTTPServer(("127.0.0.1", 0), files) as web, ThreadPoolExecutor(9) as pool:
        pool.submit(web.serve_forever, 0.01)
        try:
            url = f"http://127.0.0.1:{web.server_port}"
            answers = list(pool.map(lambda _: ask(running, part(f"{url}/fits")), range(8)))
            (tmp_path / "small").write_bytes(data)
            three = ask(running, *[part(f"{url}/small")] * 3)
            refusal = ask(running, part(f"{url}/over"), status=400)
        finally:
            web.shutdown()

    assert [answer["choices"] for answer in answers] == [ask(running, part(data))["choices"]] * 8
    assert three["choices"] == ask(running, *[part(data)] * 3)["choices"]
    assert "bytes fetched" in refusal["error"]["message"]


def test_many_different_pictures_leave_nothing_behind(running):
    def after(seeds):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda seed: ask(running, part(photo(56, 56, seed))), seeds))
        return undivided_bytes(running.process.pid)

    settled = after(range(200))

    assert after(range(200, 600)) <= settled + (2 << 20)  # their pixels come to 3.6 MiB


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_long_clip_costs_what_a_short_one_does(running):
    def cost(data):
        front_end = Path(f"/proc/{running.process.pid}")
        (front_end / "clear_refs").write_text("5")  # forgets the peak so far
        tokens = ask(running, part(data, "video"))["usage"]["prompt_tokens"]
        return tokens, int(re.search(r"VmHWM:\s*(\d+)", (front_end / "status").read_text())[1])

    short, long = (cost(clip(n, (320, 240), 2, preset="ultrafast")) for n in (32, 1200))

    assert long[0] == short[0]
    assert long[1] <= short[1] + 8192  # KiB, and all of its frames would take 270,000


def test_no_request_with_pictures_gives_a_500(running):
    messages = asking(part(saved(photo(56, 56))), part(clip(4), "video"))
    fuzz(running, "/v1/chat/completions", {"messages": messages}, 60)


def test_a_body_may_be_large_only_by_its_files(running):
    blob = "QUJD" * (1 << 20)

    for text in (blob, blob + " 😊"):
        ask(running, text=text, status=413)
    running.json("/v1/completions", {"prompt": blob}, status=413)
    assert (
        "not a JPEG" in ask(running, part(f"data:;base64,{blob}"), status=400)["error"]["message"]
    )
