"""What a caller hears before the result."""

from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct

from reach_server.model.call import Notice
from reach_server.model.values import Json


class Accepted(Struct, frozen=True, tag="accepted", omit_defaults=True):
    state: Literal["running", "awaiting_person", "deferred"]
    resume_time: float | None = None
    notices: tuple[Notice, ...] = ()


class Progress(Struct, frozen=True, tag="progress", omit_defaults=True):
    fraction: float | None = None
    message: str = ""


class Chunk(Struct, frozen=True, tag="chunk"):
    data: Json
    group: str


News = Accepted | Progress | Chunk


class Event(Struct, frozen=True):
    call_id: str
    trace_id: str
    sequence: int
    news: News


Emit = Callable[[Event], Awaitable[None]]
"""Returns when the caller has room for the event. Raises `CANCELLED` if it has gone."""
