"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter"""

from aiohttp import web
from msgspec import Struct

from brim.api.routes import Action, Call
from brim.frontend.adapters import Adapters


class UnloadAdapterRequest(Struct):
    lora_name: str


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str
    load_inplace: bool = False


def routes(adapters: Adapters) -> list[Action]:
    async def load(call: Call) -> web.Response:
        await adapters.add(call.body.lora_name, call.body.lora_path, call.body.load_inplace)
        return web.Response(text=f"Success: the adapter '{call.body.lora_name}' was added.")

    async def unload(call: Call) -> web.Response:
        adapters.remove(call.body.lora_name)
        return web.Response(text=f"Success: the adapter '{call.body.lora_name}' was removed.")

    return [
        Action("/v1/load_lora_adapter", "Serve an adapter under a name.", load, LoadAdapterRequest),
        Action("/v1/unload_lora_adapter", "Stop serving one.", unload, UnloadAdapterRequest),
    ]
