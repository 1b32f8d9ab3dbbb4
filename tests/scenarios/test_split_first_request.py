"""Streamed chats with pictures through a `NixlConnector` pair, on three hosts (vllm#29369).

The report's decoder spun while it waited for its first pull. benchmarks/split.py times the first
request, and tests/engine shows that an engine which waits for a pull sleeps.
"""

import json

from tests.split.rig import (
    BRIM,
    PROXY,
    assert_empty,
    chat,
    hosts,
    isolated,
    pulls,
    started,
    stream_all,
)

PREFILL, DECODE, FRONT = "192.0.2.2", "192.0.2.3", "192.0.2.4"
FLAGS = (
    "--enforce-eager --gpu-memory-utilization 0.8 --trust-remote-code --max-num-batched-tokens 4096"
)


def serving(model, role, rank, host, level):
    settings = {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_rank": rank,
        "kv_parallel_size": 2,
    }
    side = f"VLLM_NIXL_SIDE_CHANNEL_HOST={host}", f"VLLM_NIXL_SIDE_CHANNEL_PORT={5559 + rank}"
    where = "--host", host, "--port", 8100 + 100 * rank
    return (
        "env",
        *side,
        f"VLLM_LOGGING_LEVEL={level}",
        *BRIM,
        "serve",
        model,
        *where,
        *FLAGS.split(),
        "--kv-transfer-config",
        json.dumps(settings),
    )


def on_three_hosts(model):
    chats = [chat(seed) for seed in range(100)]
    with (
        hosts(PREFILL, DECODE, FRONT) as (first, second, third),
        started(
            (*first, *serving(model, "kv_producer", 0, PREFILL, "DEBUG")),
            (*second, *serving(model, "kv_consumer", 1, DECODE, "INFO")),
            (*third, *PROXY, "nixl", FRONT, f"http://{PREFILL}:8100", f"http://{DECODE}:8200"),
            (*BRIM, "serve", model, "--port", 0),
        ) as (prefill, decode, proxy, single),
    ):
        answers = stream_all(proxy, chats[:1]) + stream_all(proxy, chats[1:])

        assert answers == stream_all(single, chats)
        assert pulls(decode) == (sum(length - 1 for length, _ in answers), 0)
        assert decode.metric("vllm:nixl_xfer_time_seconds_count") == len(chats)
        encoded = [each.metric("vllm:mm_cache_queries_total") for each in (prefill, decode)]
        assert encoded == [len(chats), 0]
        assert_empty(prefill, decode)


def test_the_pair_answers_as_a_single_server_does_from_its_first_request(tmp_path):
    from tests.tiny_vision import tiny_vision_checkpoint

    isolated(on_three_hosts, tiny_vision_checkpoint(tmp_path, "qwen2_5_vl"))
