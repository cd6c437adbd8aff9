"""A call as data: everything needed to advance it or to record it, and nothing that runs."""

import secrets
from enum import StrEnum

from msgspec import Struct, field

from reach_server.model.errors import Delivery, ReachError
from reach_server.model.values import Json, Path


class Effect(StrEnum):
    READ = "read"
    IDEMPOTENT = "idempotent"
    WRITE = "write"


class Caller(Struct, frozen=True):
    """Who asks. Rights are looked up from this at each step, and never stored."""

    session_id: str
    agent_id: str
    user_id: str
    roles: tuple[str, ...]
    patterns: tuple[str, ...] = ()


class NoticeKind(StrEnum):
    REPAIRED = "repaired"
    CONTRACT_MISMATCH = "contract_mismatch"


class Notice(Struct, frozen=True):
    kind: NoticeKind
    path: Path
    message: str


class Failure(Struct, frozen=True, omit_defaults=True):
    """What is kept of a `ReachError`."""

    reason: str
    delivery: Delivery
    message: str
    detail: str = ""

    @classmethod
    def of(cls, error: ReachError) -> "Failure":
        return cls(error.reason.name, error.delivery, error.message, error.detail)


class Attempt(Struct, omit_defaults=True):
    provider: str
    seconds: float = 0
    failure: Failure | None = None
    evidence: Json = None
    """The output that broke the contract."""


class Outcome(Struct, frozen=True):
    """A provider's answer, whole: what a reader may not see is taken out as it is read."""

    output: Json
    provider: str
    group: str
    mismatches: tuple[Notice, ...] = ()


class Call(Struct):
    id: str
    trace_id: str
    time: float
    capability: str
    route: tuple[str, ...] = ()
    """The group and provider that the caller narrowed the call to, as far as it did."""
    deadline: float | None = None
    caller: Caller | None = None
    received: Json = None
    arguments: Json = None
    """Repaired, checked and bound."""
    repairs: list[Notice] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    outcome: Outcome | None = None
    failure: Failure | None = None

    @classmethod
    def begin(cls, target: str, now: float, *, trace_id: str = "", deadline: float | None = None) -> "Call":
        """`target` is `NAME` or `reach://NAME[/GROUP[/PROVIDER]]`."""
        name, *route = target[8:].rstrip("/").split("/", 3) if target.startswith("reach://") else [target]
        fresh = secrets.token_hex(12 + 16)
        return cls(fresh[:24], trace_id or fresh[24:], now, name, tuple(route), deadline)


class Result(Struct, frozen=True):
    """An outcome as one reader gets it."""

    output_json: bytes
    provider: str
    attempts: int
    notices: list[Notice]
