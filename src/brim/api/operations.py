"""The routes for whoever runs the server: SageMaker's, and those that pause the engine."""

from collections.abc import Sequence
from typing import Any

import msgspec

from brim.api.app import App
from brim.api.bodies import naming_the_field
from brim.api.routes import Action, Call, Get, Headers, Json, Post, Route, Site
from brim.engine.messages import Pause, ResetPrefixCache
from brim.errors import RequestError

# /invocations goes to the first of these that is served, and whose field the body has.
_INVOKED = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt",),
    "/v1/embeddings": ("input", "messages"),
    "/classify": ("input", "messages"),
    "/rerank": ("query",),
    "/score": ("text_1", "queries", "data_1"),
    "/pooling": ("input", "messages"),
}


def invocations(routes: Sequence[Route]) -> Post:
    posts = {route.path: route for route in routes if isinstance(route, Post)}
    served = [(posts[path], fields) for path, fields in _INVOKED.items() if path in posts]

    def handle(site: Site, body: Json, headers: Headers) -> Any:
        for route, fields in served:
            if any(body.get(field) is not None for field in fields):
                with naming_the_field():
                    typed: Any = msgspec.convert(body, route.body, strict=False, str_keys=True)
                return route.handle(site, typed, headers)
        paths = ", ".join(route.path for route, _ in served)
        raise RequestError(f"The body must be a request for one of these routes: {paths}.")

    summary = "Any request to complete, chat, embed, classify or score, as SageMaker sends it."
    return Post("/invocations", summary, Json, handle, generates=True)


class Controls:
    def __init__(self, app: App) -> None:
        self._app = app
        self._paused = False
        self.routes: list[Route] = [
            Action(
                "/pause", "Stop computing. The query takes `mode` and `clear_cache`.", self._pause
            ),
            Action("/resume", "Compute again.", self._resume),
            Get("/is_paused", "Whether the engine is paused.", self._is_paused),
            Action("/reset_prefix_cache", "Forget all cached prompts.", self._reset),
        ]

    async def _pause(self, call: Call) -> Json:
        engine, valve = self._app.engine, self._app.valve
        finish = call.query.get("wait_for_inflight_requests", "").lower() == "true"
        mode = call.query.get("mode", "wait" if finish else "abort")
        if mode not in ("abort", "wait", "keep"):
            raise RequestError("`mode` must be abort, wait or keep.", "mode")
        if mode == "abort":
            engine.abort_all()
        elif mode == "wait" and not self._paused:
            async with valve.closed():
                await valve.drained()
        self._set(paused=True)
        if call.query.get("clear_cache", "true").lower() not in ("false", "0"):
            engine.send(ResetPrefixCache())
        return {"status": "paused"}

    async def _resume(self, call: Call) -> Json:
        self._set(paused=False)
        return {"status": "resumed"}

    def _set(self, paused: bool) -> None:
        self._paused = paused
        self._app.engine.send(Pause(paused))

    async def _is_paused(self, call: Call) -> Json:
        return {"is_paused": self._paused}

    async def _reset(self, call: Call) -> Json:
        self._app.engine.send(ResetPrefixCache())
        return {"success": True}
