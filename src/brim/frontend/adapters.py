"""LoRA adapters by name, and which of them are in the engine's few slots."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import msgspec

from brim.config.options import Options
from brim.errors import RequestError, SetupError
from brim.frontend.params import Request
from brim.weights.files import ModelFiles, read_object
from brim.weights.safetensors import read_header

MAX_ADAPTERS = 1024
_MAX_NAME_CHARS = 256
_FILES = {"adapter_config.json": read_object, "adapter_model.safetensors": read_header}

Load = Callable[[int, str], Awaitable[str]]  # a folder into a slot; the result is any error


@dataclass(frozen=True)
class Adapter:
    name: str
    path: str  # a folder, or a name on the Hub
    version: int = 0  # tells a reloaded adapter from the one that it replaces


@dataclass
class _Party:
    """Requests for one adapter that wait for its slot together."""

    seated: "asyncio.Task[_Slot]" = field(init=False)
    members: int = 0


@dataclass
class _Slot:
    number: int
    adapter: Adapter | None = None
    digest: bytes = b""
    parties: list[_Party] = field(default_factory=list)

    @property
    def busy(self) -> bool:
        return any(party.members for party in self.parties)


class Adapters:
    """A slot that no request is using goes to whichever adapter has waited longest."""

    def __init__(self, options: Options) -> None:
        if options.lora_modules and not options.enable_lora:
            raise SetupError("--lora-modules needs --enable-lora.")
        self.named: dict[str, Adapter] = {}
        self._options = options
        self._first = list(map(_module, options.lora_modules))
        slots = options.max_loras * options.enable_lora
        self._slots = [_Slot(1 + at) for at in range(slots)]  # the least recently used first
        self._waiting: dict[Adapter, _Party] = {}
        self._line, self._freed = asyncio.Lock(), asyncio.Event()
        self._versions = count()

    async def start(self, load: Load) -> None:
        """Loading each of --lora-modules once shows that it can be."""
        self._load = load
        for module in self._first:
            try:
                await self.add(module.name, module.path)
            except RequestError as error:
                raise SetupError(f"--lora-modules: {error}") from None

    async def add(self, name: str, path: str, in_place: bool = False) -> None:
        if not (0 < len(name) <= _MAX_NAME_CHARS and name.isprintable()):
            message = f"An adapter's name needs 1 to {_MAX_NAME_CHARS} printable characters."
            raise RequestError(message, "lora_name")
        self._check_room(name, in_place)
        adapter = Adapter(name, path, next(self._versions))
        with ExitStack() as held:
            await self._take(adapter, held)
        self._check_room(name, in_place)
        self.named[name] = adapter

    def _check_room(self, name: str, in_place: bool) -> None:
        models = self._options.served_model_name or (self._options.model,)
        if name in models or (name in self.named and not in_place):
            raise RequestError(f"The name `{name}` is already in use.", "lora_name")
        if name not in self.named and len(self.named) >= MAX_ADAPTERS:
            raise RequestError(f"{MAX_ADAPTERS} adapters are loaded. Unload one.", "lora_name")

    def remove(self, name: str) -> None:
        """Requests that have already chosen it still get it."""
        if self.named.pop(name, None) is None:
            raise RequestError(f"There is no adapter `{name[:200]}`.", "lora_name", 404)

    def usage(self) -> dict[str, str]:
        """The labels of vLLM's `lora_requests_info`."""
        running = (slot.adapter.name for slot in self._slots if slot.adapter and slot.busy)
        return {
            "max_lora": str(len(self._slots)),
            "running_lora_adapters": ",".join(running),
            "waiting_lora_adapters": ",".join(adapter.name for adapter in self._waiting),
        }

    async def use(self, adapter: Adapter, request: Request, held: ExitStack) -> Request:
        slot = await self._take(adapter, held)
        extras = request.extras | {"adapter": slot.number}
        return replace(request, salt=request.salt + b"+" + slot.digest, extras=extras)

    async def _take(self, adapter: Adapter, held: ExitStack) -> _Slot:
        if not self._slots:
            raise RequestError("LoRA adapters need --enable-lora.", "lora_request")
        if (party := self._waiting.get(adapter)) is None:
            party = self._waiting[adapter] = _Party()
            party.seated = asyncio.create_task(self._seat(adapter, party))
        party.members += 1
        held.callback(self._leave, party)
        return await asyncio.shield(party.seated)

    def _leave(self, party: _Party) -> None:
        party.members -= 1
        self._freed.set()

    async def _seat(self, adapter: Adapter, party: _Party) -> _Slot:
        try:
            async with self._line:
                while (slot := self._slot_for(adapter)) is None:
                    self._freed.clear()
                    await self._freed.wait()
                if slot.adapter != adapter and party.members:
                    await self._fill(slot, adapter)
                slot.parties = [other for other in (*slot.parties, party) if other.members]
                self._slots.sort(key=lambda other: other is slot)
                return slot
        finally:
            del self._waiting[adapter]

    def _slot_for(self, adapter: Adapter) -> _Slot | None:
        own = [slot for slot in self._slots if slot.adapter == adapter]
        return next(iter(own or (slot for slot in self._slots if not slot.busy)), None)

    async def _fill(self, slot: _Slot, adapter: Adapter) -> None:
        try:
            folder, digest = await asyncio.to_thread(self._find, adapter.path)
            slot.adapter = None
            if why := await self._load(slot.number, str(folder)):
                raise SetupError(why)
        except (OSError, ValueError) as error:
            message = f"The adapter `{adapter.name}` was not loaded: {error}"
            raise RequestError(message, "lora_path") from None
        slot.adapter, slot.digest = adapter, digest

    def _find(self, path: str) -> tuple[Path, bytes]:
        """The digest keys the prefix cache, so an adapter whose files change reuses nothing."""
        files = ModelFiles(path, None, self._options.hf_token, self._options.download_dir)
        digest = hashlib.sha256()
        for name, read in _FILES.items():
            if files.read(name, read) is None or (found := files.find(name)) is None:
                raise SetupError(f"{path} has no {name}.")
            with found.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        assert found
        return found.parent, digest.digest()


def _module(word: str) -> Adapter:
    if not word.startswith("{"):
        name, _, path = word.partition("=")
        if path:
            return Adapter(name, path)
    try:
        return msgspec.json.decode(word, type=Adapter)
    except msgspec.DecodeError:
        raise SetupError(
            f"--lora-modules: {word!r} is not `name=path`, or JSON with `name` and `path`."
        ) from None
