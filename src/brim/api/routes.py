"""What a protocol's file provides, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from brim.config.options import Options
from brim.errors import RequestError
from brim.frontend.door import Door
from brim.frontend.generation import Choice, Generation
from brim.frontend.params import Request

Json = dict[str, Any]
Headers = Mapping[str, str]


@dataclass(frozen=True)
class Site:
    options: Options
    door: Door

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.options.served_model_name or (self.options.model,)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names and not self.options.skip_model_name_validation:
            served = ", ".join(self.model_names)
            raise RequestError(
                f"The model `{name[:200]}` does not exist. This server has: {served}.", "model", 404
            )


class Reply(ABC):
    """A checked request, and how its protocol writes the answer. It does not keep the body."""

    request: Request
    stream: bool

    @abstractmethod
    def whole(self, generation: Generation) -> Json:
        """The answer of a finished generation. It may hold `lazy` values."""

    @abstractmethod
    def events(self, changed: Iterable[Choice]) -> Iterator[bytes]:
        """The stream's events for all that these choices have gained."""

    @abstractmethod
    def last_events(self, generation: Generation) -> Iterable[bytes]: ...

    @abstractmethod
    def error_events(self, error: Json) -> Iterable[bytes]: ...


@dataclass(frozen=True)
class Post:
    """`handle` may run in another thread. It returns a `Reply` if `generates`, or else JSON."""

    path: str
    summary: str
    body: type
    handle: Callable[[Site, Any, Headers], Any]
    generates: bool = False


@dataclass(frozen=True)
class Get:
    path: str
    summary: str
    handle: Callable[[], Awaitable[Json | web.Response]]
    open: bool = False  # whether it answers without the API key
