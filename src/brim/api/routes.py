"""What a protocol's file provides, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

from aiohttp import web

from brim.api import lazy
from brim.config.declare import Json as Json
from brim.config.options import Options
from brim.errors import RequestError
from brim.frontend.dialect import Dialect
from brim.frontend.door import Door
from brim.frontend.generation import Choice, Generation
from brim.frontend.params import Request
from brim.frontend.templated import TemplateDialect

Headers = Mapping[str, str]


@dataclass(frozen=True)
class Site:
    options: Options
    door: Door

    @cached_property
    def dialect(self) -> Dialect:
        if self.door.harmony is None:
            return TemplateDialect(self.door, self.options)
        from brim.frontend.harmony import HarmonyDialect

        return HarmonyDialect(self.door, self.options, self.door.harmony.encoding)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.options.served_model_name or (self.options.model,)

    def model_name(self, asked: str | None) -> str:
        """What an answer is labelled with."""
        return asked if asked and asked in self.door.adapters.named else self.model_names[0]

    def check_model(self, name: str | None) -> None:
        names = *self.model_names, *self.door.adapters.named
        if name and name not in names and not self.options.skip_model_name_validation:
            served = ", ".join(names)
            raise RequestError(
                f"The model `{name[:200]}` does not exist. This server has: {served}.", "model", 404
            )


class Reply(ABC):
    """A checked request, and how its protocol writes the answer. It does not keep the body."""

    request: Request
    stream = False
    # If set, this answers at once. It takes over the generation, and what must be closed after it.
    detach: Callable[[Generation, ExitStack], Json] | None = None

    @abstractmethod
    def whole(self, generation: Generation) -> Json:
        """The answer of a finished generation. It may hold `lazy` values."""

    def events(self, changed: Iterable[Choice]) -> Iterator[bytes]:
        """The stream's events for all that these choices have gained."""
        raise NotImplementedError

    def last_events(self, generation: Generation) -> Iterable[bytes]:
        raise NotImplementedError

    def error_events(self, error: Json) -> Iterable[bytes]:
        return *lazy.event(error), lazy.DONE


@dataclass(frozen=True)
class Post:
    """`handle` may run in another thread. It returns a `Reply` if `generates`, or else JSON."""

    path: str
    summary: str
    body: type
    handle: Callable[[Site, Any, Headers], Any]
    generates: bool = False
    errors: Callable[[Json], Json] = lambda error: error  # from OpenAI's form to the protocol's
    form: bool = False  # whether the body is multipart/form-data, and not JSON
    method: ClassVar[str] = "POST"
    open: ClassVar[bool] = False


@dataclass(frozen=True)
class Call:
    body: Any
    query: Mapping[str, str]
    id: str  # what stands for "{id}" in the path


@dataclass(frozen=True)
class Action:
    """A route that runs on the event loop, and whose body, if it has one, is small."""

    path: str
    summary: str
    handle: Callable[[Call], Awaitable[Json | web.Response]]
    body: type | None = None
    method: str = "POST"
    open: bool = False  # whether it answers without the API key
    form: ClassVar[bool] = False


Get = partial(Action, method="GET")
Route = Post | Action
