"""What every front door calls. `invoke` is the order of a call."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from reach_server.access.agents import is_key
from reach_server.access.rights import Rights
from reach_server.access.sessions import Session, Sessions, Terms
from reach_server.expressions import fields
from reach_server.model.call import Call, Caller, Failure, Outcome, Result
from reach_server.model.clock import Clock
from reach_server.model.errors import Delivery, ReachError, Reason, internal_error
from reach_server.model.values import dump_json
from reach_server.pipeline.arguments import prepare_arguments
from reach_server.pipeline.attempts import Attempts
from reach_server.pipeline.discovery import Page, discover
from reach_server.pipeline.snapshot import Snapshot
from reach_server.registry.liveness import Liveness
from reach_server.store.interface import Refused, Store, Take
from reach_server.telemetry.record import record_of
from reach_server.telemetry.records import Records


@dataclass
class Gateway:
    snapshot: Snapshot
    store: Store
    sessions: Sessions
    liveness: Liveness
    attempts: Attempts
    records: Records
    clock: Clock
    in_flight: int = 0

    async def invoke(self, call: Call, token: str, arguments_json: Callable[[], str]) -> Result:
        """`arguments_json` is called only once the caller is known, and may refuse."""
        snapshot = self.snapshot
        with self._recorded(call, snapshot):
            caller = call.caller = (await self.sessions.find(snapshot.agents, token)).caller
            capability, rights = snapshot.resolve(caller, call.capability, call.route)
            call.arguments = prepare_arguments(call, caller, capability, arguments_json())
            rights = rights.given(caller, call.arguments)
            await self._limit_rate(caller, rights)
            call.outcome = await self.attempts.run(call, capability, capability.nodes_for(rights, call.route))
            return _present(call, call.outcome, rights)

    async def handshake(self, key: str, terms: Terms) -> tuple[Session, str]:
        return await self.sessions.open(self.snapshot.agents, key, terms)

    async def renew_session(self, key: str, token: str) -> tuple[Session, str]:
        return await self.sessions.renew(self.snapshot.agents, key, token)

    async def end_session(self, token: str) -> None:
        await self.sessions.end(self.snapshot.agents, token)

    async def discover(self, token: str, after: str, count: int) -> Page:
        snapshot = self.snapshot
        session = await self.sessions.find(snapshot.agents, token)
        return await discover(snapshot, self.liveness, session.caller, after, count)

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

    async def _limit_rate(self, caller: Caller, rights: Rights) -> None:
        if takes := rights.rate_limits(caller):
            try:
                await self.store.commit(*takes)
            except Refused as refused:
                assert isinstance(refused.operation, Take)
                message = (
                    f"Over the limit of {refused.operation.rate.text}. Try again in {refused.value:.2g} s."
                )
                raise ReachError(Reason.RATE_LIMITED, message, retry_after=refused.value) from None

    @contextmanager
    def _recorded(self, call: Call, snapshot: Snapshot) -> Iterator[None]:
        """Writes the record on every way out, and lets no foreign exception through."""
        self.in_flight += 1
        try:
            yield
        except ReachError as error:
            call.failure = Failure.of(error)
            raise
        except asyncio.CancelledError:
            call.failure = Failure(Reason.CANCELLED.name, _delivery(call), "The caller went away.")
            raise
        except Exception as bug:
            internal = internal_error(bug, _delivery(call))
            call.failure = Failure.of(internal)
            raise internal from None
        finally:
            self.in_flight -= 1
            capability = snapshot.capabilities.get(call.capability)
            mask = capability.mask if capability else frozenset()
            self.records.add(partial(record_of, call, mask, self.clock()))


def _present(call: Call, outcome: Outcome, rights: Rights) -> Result:
    hidden = rights.hidden(outcome.group)
    notices = [*call.repairs, *(n for n in outcome.mismatches if not fields.covers(hidden, n.path))]
    return Result(
        dump_json(fields.replace(outcome.output, hidden)), outcome.provider, len(call.attempts), notices
    )


def _delivery(call: Call) -> Delivery:
    return Delivery.UNKNOWN if call.attempts else Delivery.NOT_SENT
