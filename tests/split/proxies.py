"""Proxies that say what vLLM's two example proxies say, written from a description of those.

proxies nixl HOST PREFILL_URL DECODE_URL
proxies p2p HOST ZMQ_PORT
"""

import asyncio
import sys
import uuid

import aiohttp
import msgspec
from aiohttp import web

REMOTE = "remote_engine_id", "remote_block_ids", "remote_host", "remote_port"


async def nixl(session, path, body, prefill, decode):
    headers = {"X-Request-Id": str(uuid.uuid4()), "Authorization": "Bearer None"}
    params = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(REMOTE)
    first = {key: value for key, value in body.items() if key != "stream_options"}
    first |= {"stream": False, "max_tokens": 1, "kv_transfer_params": params}
    async with session.post(prefill + path, json=first, headers=headers) as answer:
        answer.raise_for_status()
        if params := (await answer.json()).get("kv_transfer_params"):
            body["kv_transfer_params"] = params
    return await session.post(decode + path, json=body, headers=headers)


async def p2p(session, path, body, registered):
    prefill, decode = registered["P"], registered["D"]
    name = "___prefill_addr_{}___decode_addr_{}_{}".format(
        prefill["zmq_address"], decode["zmq_address"], uuid.uuid4().hex
    )
    first, headers = body | {"max_tokens": 1}, {"X-Request-Id": name}
    async with session.post(
        f"http://{prefill['http_address']}{path}", json=first, headers=headers
    ) as answer:
        await answer.read()
    return await session.post(f"http://{decode['http_address']}{path}", json=body, headers=headers)


async def discover(host, port):
    import zmq.asyncio

    router, registered = zmq.asyncio.Context().socket(zmq.ROUTER), {}
    router.bind(f"tcp://{host}:{port}")
    while len(registered) < 2:
        identity, message = await router.recv_multipart()
        entry = msgspec.msgpack.decode(message)
        assert identity.decode() == entry["zmq_address"]
        registered[entry["type"]] = entry
    return registered


async def main(kind, host, *words):
    forward, peers = (nixl, words) if kind == "nixl" else (p2p, [await discover(host, *words)])
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def handle(request):
        async with await forward(session, request.path, await request.json(), *peers) as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            async for piece in answer.content.iter_any():
                await response.write(piece)
        return response

    server = await asyncio.get_running_loop().create_server(
        web.Server(handle), host, 0, backlog=4096
    )
    print(f"Serving as a proxy at http://{host}:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
