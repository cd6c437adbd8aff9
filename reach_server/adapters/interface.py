"""What a protocol must provide.

An adapter never retries, and neither does the library under it. It raises only `ReachError`, with a
truthful delivery. The pipeline owns the overall timeout, and cancels the attempt when it is up.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection
from typing import Any, ClassVar

from msgspec import Struct

from reach_server.model.clock import Clock
from reach_server.model.settings import Settings
from reach_server.model.values import Json


class Dispatch(Struct):
    """One attempt, on its way to an adapter."""

    arguments: dict[str, Json]
    trace_id: str
    connect_timeout: float
    write_id: str = ""
    """The same for every attempt of one write. It goes to a provider that drops repeats."""
    on_send: Callable[[], None] = lambda: None
    sent: bool = False

    def mark_sent(self) -> None:
        """The adapter calls this just before a byte can leave. It raises if the attempt must not go."""
        self.on_send()
        self.sent = True


class Reply(Struct, frozen=True):
    value: Json
    xml: bool = False
    """The value is all text, and takes its types from the output schema."""
    selected: bool = False
    unmapped: str = ""
    """Why the provider's answer, a success, could not be turned into an output."""


Route = Callable[[Dispatch], Awaitable[Reply]]


class Adapter(ABC):
    """Speaks to one provider. Making one opens nothing and reads no secret."""

    provider_settings: ClassVar[type[Settings]]
    node_settings: ClassVar[type[Settings]]
    drops_repeats = False
    """The provider runs a write once, however many attempts carry its `write_id`."""

    @abstractmethod
    def __init__(self, settings: Any, clock: Clock) -> None: ...

    @abstractmethod
    def route(self, settings: Any, declared: Collection[str]) -> Route:
        """Compiles one node. `declared` names the arguments that its capability declares or binds."""

    @abstractmethod
    async def is_healthy(self, url: str) -> bool:
        """Asks the provider's health URL. Raises if there is no answer."""

    @abstractmethod
    async def close(self) -> None: ...
