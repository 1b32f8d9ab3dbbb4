"""Recent answers of /v1/responses, and those that are being made in the background."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import ExitStack

import msgspec

from brim.api.routes import Action, Call, Get, Json
from brim.errors import RequestError
from brim.memory.admission import parsing_bytes

_ENTRY_BYTES = 512  # a key, a tuple and the heads of two byte strings


class Store:
    """Each entry is a response and all the items before it, as JSON. The oldest go first."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.used_bytes = 0
        self._entries: dict[str, tuple[bytes, bytes]] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        path = "/v1/responses/{id}"
        self.routes = [
            Get(path, "A stored response.", self._retrieve),
            Action(path, "Forget a stored response.", self._delete, method="DELETE"),
            Action(f"{path}/cancel", "End a response that is in the background.", self._cancel),
        ]

    def history(self, items: list[Json]) -> bytes | None:
        """A request's items as they will be kept, or None if they cannot be."""
        encoded = msgspec.json.encode(items) if self.size_bytes else b""
        return encoded if len(encoded) < self.size_bytes // 8 else None

    def put(self, name: str, history: bytes, pieces: Iterable[bytes]) -> None:
        """One that would take over a quarter of the store is not kept."""
        self._forget(name)
        response = bytearray()
        for piece in pieces:
            response += piece
            if len(history) + len(response) > self.size_bytes // 4:
                return
        self._entries[name] = history, bytes(response)
        self.used_bytes += _ENTRY_BYTES + len(history) + len(response)
        while self.used_bytes > self.size_bytes // 2:  # The rest is for making and parsing one.
            self._forget(next(iter(self._entries)))

    def items(self, name: str) -> list[Json]:
        """The whole conversation so far. This may be called from another thread."""
        history, response = self._find(name, "previous_response_id")
        if name in self._running:
            raise RequestError(f"`{name}` has not finished.", "previous_response_id")
        if parsing_bytes(history) + parsing_bytes(response) > self.size_bytes // 2:
            raise RequestError(
                f"The conversation of `{name}` is too large to read back. Send its items as "
                "`input`, or raise --memory-budget.",
                "previous_response_id",
            )
        return [*msgspec.json.decode(history), *msgspec.json.decode(response)["output"]]

    def run(self, name: str, work: Coroutine[None, None, None], held: ExitStack) -> None:
        task = self._running[name] = asyncio.create_task(work)
        held.callback(self._running.pop, name)
        task.add_done_callback(lambda _: held.close())

    def _find(self, name: str, field: str | None = None) -> tuple[bytes, bytes]:
        if entry := self._entries.get(name):
            return entry
        why = (
            "Only recent ones are kept."
            if self.size_bytes
            else "Keeping them needs --enable-responses-api-store."
        )
        raise RequestError(f"There is no response `{name[:200]}`. {why}", field, 404)

    def _forget(self, name: str) -> None:
        if entry := self._entries.pop(name, None):
            self.used_bytes -= _ENTRY_BYTES + sum(map(len, entry))

    async def _retrieve(self, call: Call) -> Json:
        if call.query.get("stream", "").lower() == "true":
            raise RequestError("A stored response cannot be streamed.", "stream")
        return msgspec.json.decode(self._find(call.id)[1], type=dict[str, msgspec.Raw])

    async def _delete(self, call: Call) -> Json:
        if task := self._running.get(call.id):
            task.cancel()
        else:
            self._find(call.id)
        self._forget(call.id)
        return {"id": call.id, "object": "response", "deleted": True}

    async def _cancel(self, call: Call) -> Json:
        if (task := self._running.get(call.id)) and task.cancel() and call.id in self._entries:
            cancelled = await self._retrieve(call) | {"status": "cancelled"}
            self.put(call.id, self._entries[call.id][0], [msgspec.json.encode(cancelled)])
        response = await self._retrieve(call)
        if bytes(response["background"]) != b"true":
            raise RequestError("Only a response that is made in the `background` can be cancelled.")
        return response
