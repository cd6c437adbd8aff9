"""What every front door calls."""

from collections.abc import Callable
from dataclasses import dataclass

from reach_server.access.agents import is_key
from reach_server.access.sessions import Session, Sessions, Terms
from reach_server.access.signing import Signer
from reach_server.model.call import Call, Result
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError, Reason
from reach_server.model.events import Emit
from reach_server.model.values import Json
from reach_server.pipeline.attempts import Attempts
from reach_server.pipeline.calls import Calls
from reach_server.pipeline.discovery import Asked, Page, discover
from reach_server.pipeline.fitting import check_limit
from reach_server.pipeline.following import Following
from reach_server.pipeline.kept_results import KeptResults
from reach_server.pipeline.reader import Reader
from reach_server.pipeline.recall import Recall
from reach_server.pipeline.snapshot import Snapshot
from reach_server.registry.liveness import Liveness


@dataclass
class Gateway:
    snapshot: Snapshot
    sessions: Sessions
    liveness: Liveness
    attempts: Attempts
    calls: Calls
    following: Following
    kept_results: KeptResults
    recall: Recall
    signer: Signer
    clock: Clock

    async def invoke(self, call: Call, token: str, arguments: Callable[[], str], emit: Emit) -> Result:
        if result := await self.calls.invoke(self.snapshot, call, token, arguments, emit):
            return result
        assert call.caller
        reader = Reader(
            self.snapshot, call.caller, self.sessions.meter(call.accounts), call.max_result_tokens
        )
        return await self.following.watch(reader, call.repeats or call.id, 0, emit, call.deadline, call)

    async def reader(self, token: str, max_tokens: int | None = None) -> Reader:
        """For `following`, `kept_results` and `recall`."""
        snapshot = self.snapshot
        session = await self.sessions.find(snapshot.agents, token)
        accounts = session.accounts(snapshot.agents[session.caller.agent_id])
        return Reader(snapshot, session.caller, self.sessions.meter(accounts), check_limit(max_tokens))

    async def signing_keys(self) -> Json:
        return await self.signer.jwks()

    async def handshake(self, key: str, terms: Terms) -> tuple[Session, str]:
        return await self.sessions.open(self.snapshot.agents, key, terms)

    async def renew_session(self, key: str, token: str) -> tuple[Session, str]:
        return await self.sessions.renew(self.snapshot.agents, key, token)

    async def end_session(self, token: str) -> None:
        await self.sessions.end(self.snapshot.agents, token)

    async def discover(self, token: str, asked: Asked) -> Page:
        snapshot = self.snapshot
        session = await self.sessions.find(snapshot.agents, token)
        return await discover(snapshot, self.attempts, session.caller, asked)

    async def heartbeat(self, key: str, name: str, healthy: bool, detail: str) -> float:
        """Returns the interval at which the provider should beat."""
        provider = self.snapshot.providers.get(name)
        if not provider or not provider.heartbeat or not is_key(provider.heartbeat.key, key):
            raise ReachError(Reason.UNAUTHENTICATED, "The key is not this provider's heartbeat key.")
        await self.liveness.beat(name, provider.heartbeat.interval, healthy, detail)
        return provider.heartbeat.interval
