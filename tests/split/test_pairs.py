"""Other kinds of pair: several ranks, other caches, and NIXL."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.models.test_transformers import VARIANTS
from tests.servers import PATIENT, eventually, free_port, frozen
from tests.split.nixl import on_loopback_alone
from tests.split.rig import (
    assert_empty,
    chat,
    isolated,
    pulling,
    serving,
    started,
    stream_all,
)
from tests.split.test_faults import PATH, body, choices, expiries, leased
from tests.tiny import tiny_checkpoint


def scores(running, asked):
    return np.array(choices(running, [asked])[0][0]["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma4-experts"])
def test_states_and_windows_pass_between_ranks_bit_for_bit(tmp_path, variant):
    family, config = VARIANTS[variant]
    model = tiny_checkpoint(tmp_path, family, **config)
    layouts = ("-tp", 2, "-pp", 2), ("-tp", 2, "--block-size", 96)
    with started(*(serving(model, "both", *layout) for layout in layouts)) as pair:
        for seed, (prefill, decode) in enumerate([pair, pair[::-1]]):
            asked = body(seed, 300, repetition_penalty=1.2)
            with pulling(decode, 299):
                assert choices(decode, [leased(prefill, asked)]) == choices(decode, [asked])
        assert_empty(*pair)


def test_a_cache_passes_both_ways_between_one_rank_and_two_and_leases_are_renewed(tiny_model):
    with (
        started(
            serving(tiny_model, "both", *PATIENT, kv_lease_duration=4),
            serving(tiny_model, "both", "-tp", 2, "--block-size", 96, kv_lease_duration=4),
        ) as (one, two),
        ThreadPoolExecutor() as pool,
    ):
        for prefill, decode in (one, two), (two, one):
            asked = body(decode is one, 300)
            with pulling(decode, 299):
                pulled = scores(decode, leased(prefill, asked))
            # Two ranks round in another way than one, and a pull adds nothing to that.
            own, other = scores(decode, asked), scores(prefill, asked)
            assert abs(pulled - own).mean() <= abs(other - own).max() < 0.01

        # While the decoder's engine is stopped, one lease is renewed and a later one expires.
        with pulling(one, 99):
            with frozen(one.tree()[1]):
                waiting = pool.submit(one.json, PATH, leased(two, body("renewed")))
                leased(two, body("forgotten"))
                eventually(lambda: expiries(two))
            waiting.result()
        assert_empty(one, two)
        assert expiries(two) == 1


def through_nixl(model):
    with started(
        serving(model, "producer", transport="nixl"),
        serving(model, "consumer", "--block-size", 64, transport="nixl"),
    ) as (prefill, decode):
        asked = [body(seed, 500) for seed in range(8)]
        with pulling(decode, 8 * 499):
            answers = choices(decode, [leased(prefill, each) for each in asked])
        assert answers == choices(decode, asked)
        assert_empty(prefill, decode)


@pytest.mark.skipif(not find_spec("nixl_cu12"), reason="brim[nixl] is not installed")
def test_nixl_moves_a_latent_cache(tmp_path):
    isolated(through_nixl, tiny_checkpoint(tmp_path, "deepseek_v2"))


@pytest.mark.skipif(not find_spec("nixl_cu12"), reason="brim[nixl] is not installed")
def test_nixl_moves_windows_and_states_and_a_late_read_lands_in_nobodys_blocks():
    isolated(on_loopback_alone)


def behind_vllm_router(model):
    with started(serving(model, "producer"), serving(model, "consumer")) as (prefill, decode):
        port, peers = free_port(), ("--prefill", prefill.url, "--decode", decode.url)
        command = "vllm-router", "--vllm-pd-disaggregation", *peers, "--port", str(port)
        with subprocess.Popen([*command, "--log-level", "warning"]) as process:
            try:
                router = SimpleNamespace(url=f"http://127.0.0.1:{port}")
                eventually(lambda: any(c.laddr.port == port for c in psutil.net_connections()))
                # It rewrites whole answers, and its parser changes a float's last digit.
                asked = [body(seed, min_tokens=4, logprobs=None) for seed in range(8)]
                chats = [chat(seed, pictures=0) for seed in range(8)]
                answers, streams = choices(decode, asked), stream_all(decode, chats)
                with pulling(decode, 8 * 99 + sum(length - 1 for length, _ in streams)):
                    assert choices(router, asked) == answers
                    assert stream_all(router, chats) == streams
                assert_empty(prefill, decode)
            finally:
                process.kill()


@pytest.mark.skipif(not shutil.which("vllm-router"), reason="vllm-router is not on the PATH")
def test_vllm_router_drives_a_pair(tiny_model):
    isolated(behind_vllm_router, tiny_model)
