"""The routes that describe the server: health, metrics, memory and the API itself."""

import asyncio
import base64
import hashlib
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from aiohttp import web

from brim import __version__
from brim.api.app import App
from brim.api.openapi import describe_routes
from brim.api.routes import Action, Call, Get, Json, Route
from brim.memory.process import tree_bytes
from brim.startup import Launch


async def _page(call: Call) -> web.Response:
    """It holds no data: its script asks for that, with the key that its reader types."""
    page = Path(__file__).with_name("page.html").read_bytes()
    script = page.partition(b"<script>")[2].partition(b"</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; frame-ancestors 'none'"
    )
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy}
    return web.Response(body=page, headers=headers)


class Status:
    def __init__(self, app: App, launch: Launch) -> None:
        self._app = app
        self._launch = launch  # its plan changes when the ranks do
        self._measuring = asyncio.Lock()
        self.routes: list[Route] = [
            Get("/", "A page that shows memory and load, and tries a prompt.", _page, open=True),
            Get("/health", "200 while the server can take requests.", self._health, open=True),
            Get("/ping", "The same, for SageMaker.", self._health, open=True),
            Action("/ping", "The same, for SageMaker.", self._health, open=True),
            Get("/load", "How many requests are unfinished.", self._load),
            Get("/metrics", "Prometheus metrics, under vLLM's names.", self._metrics, open=True),
            Get("/memory", "The memory plan, and present use.", self._memory),
            Get("/version", "brim's version.", self._version),
        ]
        if app.site.options.enable_tokenizer_info_endpoint:
            self.routes.append(Get("/tokenizer_info", "The tokenizer's settings.", self._tokenizer))
        if not app.site.options.disable_fastapi_docs:
            self.routes.append(Get("/openapi.json", "This description.", self._openapi))

    async def _health(self, call: Call) -> web.Response:
        return web.Response(status=503 if self._app.engine.error or self._app.draining else 200)

    async def _load(self, call: Call) -> Json:
        return {"server_load": self._app.unfinished.count}

    async def _version(self, call: Call) -> Json:
        return {"version": __version__}

    async def _tokenizer(self, call: Call) -> Json:
        door = self._app.site.door
        template = door.templates.get("default")
        settings = door.tokenizer.config | door.tokenizer.special_tokens
        return settings | {"chat_template": template and template.source}

    async def _memory(self, call: Call) -> Json:
        app, plan = self._app, self._launch.plan
        async with self._measuring:
            host_bytes = await asyncio.to_thread(tree_bytes)
        stats = app.engine.metrics.stats
        on_gpu = plan.blueprint.device == "cuda"  # where the whole plan is held from the start
        used = {
            "bytes": sum(plan.lines.values()) if on_gpu else host_bytes,
            "host_bytes": host_bytes,
            "kv_tokens": stats.used_blocks * plan.blueprint.limits.block_size,
            "kv_blocks": stats.used_blocks,
            "body_bytes": app.intake.bodies.used_bytes,
            "work_bytes": app.engine.work.used_bytes,
            "connections": len(app.gate.open) + len(app.gate.parked),
        }
        limits = {
            "max_body_bytes": app.site.door.shares.max_body_bytes,
            "body_bytes": app.intake.bodies.size_bytes,
            "work_bytes": app.engine.work.size_bytes,
            "served_connections": app.gate.slots,
            "connections": app.gate.slots + app.gate.most_parked,
        }
        return plan.as_json() | {"used": used, "limits": limits}

    async def _metrics(self, call: Call) -> web.Response:
        from prometheus_client import generate_latest  # not needed for the first token

        site, metrics = self._app.site, self._app.engine.metrics
        families = metrics.http_families()
        if not site.options.disable_log_stats:
            cache = {
                "block_size": self._launch.plan.blueprint.limits.block_size,
                "num_gpu_blocks": self._launch.plan.blocks,
                "cache_dtype": self._launch.plan.blueprint.kv_cache_dtype,
                "enable_prefix_caching": site.options.enable_prefix_caching,
            }
            labels = {name: str(value) for name, value in cache.items()}
            families = chain(metrics.engine_families(site.model_names[0], labels), families)
        text = generate_latest(cast(Any, SimpleNamespace(collect=lambda: families)))
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=text, headers={"Content-Type": kind})

    async def _openapi(self, call: Call) -> Json:
        options = self._app.site.options
        return describe_routes(self._app.routes, options.root_path, bool(options.api_key))
