"""A `P2pNcclConnector` pair whose decoder is far slower than its prefill server (vllm#25759)."""

import json

from tests.memory.load import peaks, prompt
from tests.servers import free_port
from tests.split.rig import BRIM, PROXY, assert_empty, chat, pulls, started, stream_all
from tests.tiny_quantized import quantize
from tests.tiny_vision import tiny_vision_checkpoint

COMMON = """--host 127.0.0.1 --tensor-parallel-size 1 --served-model-name base_model --dtype auto
    --limit-mm-per-prompt {"image":12} --compilation-config {"level":3,"compiler":"vllm-compiler"}
    --gpu-memory-utilization 0.7"""
PREFILL = "--max-model-len 10000 --max-num-seqs 20 --num-gpu-blocks-override 320"
DECODE = """--max-model-len 8000 --enable-prefix-caching --enable-chunked-prefill --max-num-seqs 2
    --num-gpu-blocks-override 250"""


def serving(model, role, buffer, proxy_port, flags):
    port = free_port()
    extras = {"proxy_ip": "127.0.0.1", "proxy_port": str(proxy_port), "http_port": str(port)}
    settings = {
        "kv_connector": "P2pNcclConnector",
        "kv_role": role,
        "kv_buffer_size": buffer,
        "kv_port": str(free_port()),
        "kv_connector_extra_config": extras | {"send_type": "PUT_ASYNC"},
    }
    words = *COMMON.split(), *flags.split(), "--kv-transfer-config", json.dumps(settings)
    return "env", "VLLM_USE_V1=1", *BRIM, "serve", model, "--port", port, *words


def test_a_slow_decoder_holds_prefill_back_and_every_request_is_answered(tmp_path):
    model = tiny_vision_checkpoint(tmp_path / "model", "qwen2_5_vl", max_position_embeddings=16384)
    quantize(model, "fp8-dynamic")
    chats, proxy_port = [chat(seed, 2, 168, max_tokens=16) for seed in range(200)], free_port()
    with (
        peaks() as most,
        started(
            serving(model, "kv_producer", "2e9", proxy_port, PREFILL),
            serving(model, "kv_consumer", "4e9", proxy_port, DECODE),
            (*PROXY, "p2p", "127.0.0.1", proxy_port),
            (*BRIM, "serve", model, "--port", 0),
        ) as (prefill, decode, proxy, single),
    ):
        answers = stream_all(proxy, chats)

        assert answers == stream_all(single, chats)
        tokens = sum(length - 1 for length, _ in answers)
        assert pulls(decode) == (tokens, 0)
        assert tokens > 2 * prefill.json("/memory")["kv_tokens"]
        assert_empty(prefill, decode)

        refusal = proxy.json("/v1/completions", {"prompt": prompt(0, 8100)}, status=400)
        assert "8000" in refusal["error"]["message"]
        assert_empty(prefill, decode)
        assert prefill.metric("vllm:nixl_num_kv_expired_reqs_total") == 0
        assert prefill.metric("vllm:prompt_tokens_total") == tokens + len(chats) + 8100
        for each in prefill, decode:
            assert each.log.count("kv_buffer_size") == each.log.count("send_type") == 1
            if (plan := each.json("/memory"))["device"] == "cpu":
                assert 0 < most[each.process.pid] <= plan["budget_bytes"]
