"""What every front door calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from reach_server.access.agents import is_key
from reach_server.access.sessions import Session, Sessions, Terms
from reach_server.model.call import Call, Result
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError, Reason
from reach_server.pipeline.attempts import Attempts
from reach_server.pipeline.calls import Calls
from reach_server.pipeline.discovery import Page, discover
from reach_server.pipeline.snapshot import Snapshot
from reach_server.registry.liveness import Liveness


@dataclass
class Gateway:
    snapshot: Snapshot
    sessions: Sessions
    liveness: Liveness
    attempts: Attempts
    calls: Calls
    clock: Clock

    async def invoke(self, call: Call, token: str, arguments: Callable[[], str]) -> Result:
        return await self.calls.invoke(self.snapshot, call, token, arguments)

    async def handshake(self, key: str, terms: Terms) -> tuple[Session, str]:
        return await self.sessions.open(self.snapshot.agents, key, terms)

    async def renew_session(self, key: str, token: str) -> tuple[Session, str]:
        return await self.sessions.renew(self.snapshot.agents, key, token)

    async def end_session(self, token: str) -> None:
        await self.sessions.end(self.snapshot.agents, token)

    async def discover(self, token: str, after: str, count: int) -> Page:
        snapshot = self.snapshot
        session = await self.sessions.find(snapshot.agents, token)
        return await discover(snapshot, self.attempts, session.caller, after, count)

    async def read_result(self, token: str) -> NoReturn:
        await self.sessions.find(self.snapshot.agents, token)
        raise ReachError(Reason.UNKNOWN_CALL, "No result is kept under this reference.")

    async def heartbeat(self, key: str, name: str, healthy: bool, detail: str) -> float:
        """Returns the interval at which the provider should beat."""
        provider = self.snapshot.providers.get(name)
        if not provider or not provider.heartbeat or not is_key(provider.heartbeat.key, key):
            raise ReachError(Reason.UNAUTHENTICATED, "The key is not this provider's heartbeat key.")
        await self.liveness.beat(name, provider.heartbeat.interval, healthy, detail)
        return provider.heartbeat.interval
