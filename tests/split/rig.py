"""Real servers, routers and proxies in processes of their own, and chats to send through them."""

import asyncio
import base64
import io
import json
import random
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import pytest

from tests.servers import Server, eventually

ROOT = Path(__file__).parents[2]
BRIM = sys.executable, "-m", "brim"
PROXY = sys.executable, "-m", "tests.split.proxies"
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 8}


def serving(model, role, *flags, port=0, side_port=0, **extras):
    """The command for a server of a `NixlConnector` pair."""
    settings = {
        "kv_connector": "NixlConnector",
        "kv_role": f"kv_{role}",
        "kv_connector_extra_config": extras,
    }
    side = "env", f"VLLM_NIXL_SIDE_CHANNEL_PORT={side_port}"
    own = "--port", port, "--threads", 1, "--kv-transfer-config", json.dumps(settings)
    return *side, *BRIM, "serve", model, *own, *flags


def routing(prefill, decode, *flags):
    return *BRIM, "router", "--port", 0, "--prefill", *prefill, "--decode", *decode, *flags


@contextmanager
def started(*commands):
    """All at the same moment."""
    logged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    processes = [subprocess.Popen(list(map(str, command)), **logged) for command in commands]
    try:
        yield list(map(Server, processes))
    finally:
        for process in processes:
            process.kill()
            process.wait()


def isolated(function, *arguments):
    """Calls a module's function in a network namespace that has only its own loopback."""
    loopback = "sh", "-c", 'ip link set lo up && exec "$@"', "-"
    unshare = "unshare", "--map-root-user", "--net", *loopback
    if sys.platform != "linux" or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("this machine allows no network namespaces")
    call = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*sys.argv[3:])"
    words = function.__code__.co_filename, function.__name__, *map(str, arguments)
    subprocess.run([*unshare, sys.executable, "-c", call, *words], check=True, cwd=ROOT)


@contextmanager
def hosts(*addresses):
    """Inside `isolated`: a namespace for each address, all on one bridge. Yields their prefixes."""

    def run(*commands):
        subprocess.run(["sh", "-ec", "\n".join(commands)], check=True)

    run("ip link add hub type bridge", "ip address add 192.0.2.1/24 dev hub", "ip link set hub up")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holders = [
        subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], **pipes)
        for _ in addresses
    ]
    for address, holder in zip(addresses, holders, strict=True):
        holder.stdout.readline()
        inside = f"nsenter --net --target {holder.pid} ip"
        run(
            f"ip link add v{holder.pid} type veth peer name eth0 netns {holder.pid}",
            f"ip link set v{holder.pid} master hub up",
            f"{inside} address add {address}/24 dev eth0",
            *(f"{inside} link set {link} up" for link in ("eth0", "lo")),
        )
    try:
        yield [("nsenter", "--net", "--target", holder.pid) for holder in holders]
    finally:
        for holder in holders:
            holder.communicate()


def chat(seed, pictures=1, side=112, **fields):
    """No two seeds' prompts share a block."""
    from PIL import Image

    parts, noise = [{"type": "text", "text": f"{seed}: what is this?"}], random.Random(seed)
    for _ in range(pictures):
        size, file = (side, side + 28 * noise.randrange(3)), io.BytesIO()
        Image.frombytes("RGB", (8, 8), noise.randbytes(192)).resize(size).save(file, "JPEG")
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})
    streamed = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    return {"messages": [{"role": "user", "content": parts}]} | GREEDY | streamed | fields


def stream_all(running, chats):
    """All at once, with no retry. For each, its prompt's length, and its scored tokens."""

    async def stream(session, body):
        async with session.post("/v1/chat/completions", json=body) as answer:
            text = await answer.text()
        assert answer.status == 200 and text.endswith("data: [DONE]\n\n"), text
        *chunks, last = (json.loads(event[6:]) for event in text.split("\n\n")[:-2])
        scores = [c["choices"][0]["logprobs"] or {"content": []} for c in chunks]
        tokens = [(t["bytes"], t["logprob"]) for each in scores for t in each["content"]]
        assert len(tokens) == body["max_tokens"]
        return last["usage"]["prompt_tokens"], tokens

    async def all_at_once():
        unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(running.url, **unlimited) as session:
            return await asyncio.gather(*(stream(session, body) for body in chats))

    return asyncio.run(all_at_once())


def pulls(decode):
    """How many tokens it has pulled, and how many times it has fallen back."""
    names = "external_prefix_cache_hits", "nixl_num_failed_transfers"
    return tuple(decode.metric(f"vllm:{name}_total") for name in names)


@contextmanager
def pulling(decode, tokens, fallbacks=0):
    before = pulls(decode)
    yield
    assert pulls(decode) == (before[0] + tokens, before[1] + fallbacks), decode.log


def assert_empty(*servers):
    for each in servers:
        names = "vllm:kv_cache_usage_perc", "vllm:kv_leases_open"
        eventually(lambda each=each, names=names: not any(map(each.metric, names)))
