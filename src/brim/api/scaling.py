"""Changes the number of replicas: plan again, drain, restart. Requests wait meanwhile."""

import asyncio
from typing import Annotated

from msgspec import Meta, Struct

from brim.api.app import App
from brim.api.routes import Action, Call, Json
from brim.errors import EngineError, RequestError, SetupError
from brim.startup import Launch

_SIZE = "new_data_parallel_size"


class ScaleRequest(Struct):
    new_data_parallel_size: Annotated[int, Meta(ge=1, le=1024)]
    drain_timeout: Annotated[float, Meta(gt=0, le=1e9)] = 120.0


class Scaling:
    def __init__(self, app: App, launch: Launch) -> None:
        self._app, self._launch = app, launch
        self._task: asyncio.Task[None] | None = None
        summary = "Whether the number of replicas is changing."
        self.routes = [
            Action(
                "/scale_elastic_ep", "Change the number of replicas.", self._scale, ScaleRequest
            ),
            Action("/is_scaling_elastic_ep", summary, self._is_scaling),
        ]

    @property
    def _busy(self) -> bool:
        return self._task is not None and not self._task.done()

    async def _is_scaling(self, call: Call) -> Json:
        return {"is_scaling_elastic_ep": self._busy}

    async def _scale(self, call: Call) -> Json:
        size, fleet = call.body.new_data_parallel_size, self._launch.engine
        if self._launch.options.data_parallel_mode != "internal":
            raise RequestError("Only a server whose one port has all the replicas can scale.")
        if self._busy or self._app.draining or self._app.engine.error:
            raise RequestError("The server is scaling already, or stopping.", None, 503)
        if size != len(fleet.replicas):
            self._task = asyncio.create_task(self._change(size, call.body.drain_timeout))
            await asyncio.shield(self._task)  # a client that leaves must not leave it half done
        return {"message": f"Scaled to {size} data parallel engines"}

    async def _change(self, size: int, drain_s: float) -> None:
        app, launch = self._app, self._launch
        try:
            placement = await asyncio.to_thread(launch.replan, size)
        except SetupError as error:
            raise RequestError(str(error), _SIZE) from None
        async with app.valve.closed():
            try:
                await asyncio.wait_for(app.valve.drained(), drain_s)
            except TimeoutError:
                why = f"Requests were still running after {drain_s:g} s, so nothing has changed."
                raise RequestError(why, "drain_timeout", 408) from None
            try:
                await launch.restart(placement)
            except SetupError as error:
                raise EngineError(str(error)) from None
