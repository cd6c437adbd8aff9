"""The order of a call."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from reach_server.access.budgets import Meter
from reach_server.access.rights import Rights
from reach_server.access.sessions import Sessions
from reach_server.model.budget import estimate_tokens
from reach_server.model.call import Call, Caller, Effect, Outcome, Result
from reach_server.model.clock import Clock
from reach_server.model.errors import Delivery, ReachError, Reason
from reach_server.model.values import dump_json
from reach_server.pipeline.arguments import prepare_arguments
from reach_server.pipeline.errand import Errand
from reach_server.pipeline.fallbacks import Fallbacks
from reach_server.pipeline.inquiries import Inquiries
from reach_server.pipeline.recording import Recorder
from reach_server.pipeline.results import result_of, visible
from reach_server.pipeline.snapshot import Snapshot
from reach_server.pipeline.writes import Writes
from reach_server.store.interface import Refused, Store, Take


@dataclass
class Calls:
    store: Store
    sessions: Sessions
    inquiries: Inquiries
    writes: Writes
    fallbacks: Fallbacks
    recorder: Recorder
    clock: Clock
    max_calls: int
    _seen_through: set[asyncio.Task[Result]] = field(default_factory=set)

    async def invoke(
        self, snapshot: Snapshot, call: Call, token: str, arguments: Callable[[], str]
    ) -> Result:
        """`arguments` gives their JSON. It is called only once the caller is known, and may refuse."""
        work, capability = (
            self._run(snapshot, call, token, arguments),
            snapshot.capabilities.get(call.capability),
        )
        if capability and capability.effect is not Effect.READ:
            return await self._see_through(call, capability.effect, work)
        return await work

    async def _run(self, snapshot: Snapshot, call: Call, token: str, arguments: Callable[[], str]) -> Result:
        with self.recorder.recording(call):
            self._shed_load()
            session = await self.sessions.find(snapshot.agents, token)
            call.caller, output = session.caller, b""
            meter = self.sessions.meter(session, snapshot.agents[session.caller.agent_id])
            try:
                outcome = await self._serve(snapshot, session.caller, meter, call, arguments())
                output = dump_json(outcome.output)
            finally:
                remaining = await meter.spend(call.provider_time, estimate_tokens(output))
            return result_of(call, outcome, output, remaining)

    async def _serve(
        self, snapshot: Snapshot, caller: Caller, meter: Meter, call: Call, text: str
    ) -> Outcome:
        capability, granted = snapshot.resolve(caller, call.capability, call.route)
        call.mask |= capability.mask
        call.arguments = prepare_arguments(call, caller, capability, text)
        rights = granted.given(caller, call.arguments)
        await self._limit_rate(caller, rights)
        if rights.has_checks:
            await meter.admit()  # Early, or a failing check could be tried without end.
            rights = await self.inquiries.check(call, caller, snapshot, rights)
        errand = Errand(call, snapshot, capability, capability.nodes_for(rights, call.route), rights)

        async def send() -> Outcome:
            await meter.admit()  # After the claim, so that a spent session can still learn a write's outcome.
            return await self.fallbacks.run(errand, partial(self._serve_fallback, snapshot, caller, meter))

        is_read = capability.effect is Effect.READ
        call.outcome = await (send() if is_read else self.writes.once(errand, caller, send))
        return visible(
            call.outcome, caller, snapshot, rights if errand.same_arguments else granted.strictest()
        )

    async def _serve_fallback(
        self, snapshot: Snapshot, caller: Caller, meter: Meter, call: Call, text: str
    ) -> Outcome:
        with self.recorder.recording(call):
            return await self._serve(snapshot, caller, meter, call, text)

    def _shed_load(self) -> None:
        if self.recorder.in_flight > self.max_calls:
            message = "Nothing was sent. The gateway has too many calls in hand. Try again shortly."
            raise ReachError(Reason.OVERLOADED, message, retry_after=1)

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

    async def _see_through(self, call: Call, effect: Effect, work: Coroutine[Any, Any, Result]) -> Result:
        """A write is never cancelled, or its outcome would be lost. Its caller only stops waiting."""
        task = asyncio.create_task(work)
        self._seen_through.add(task)
        task.add_done_callback(self._seen_through.discard)
        try:
            async with asyncio.timeout(call.deadline and call.deadline - self.clock()):
                return await asyncio.shield(task)
        except TimeoutError:
            raise _out_of_time(call, effect) from None
        finally:
            if not task.done():
                call.abandon()


def _out_of_time(call: Call, effect: Effect) -> ReachError:
    if not call.may_have_run and not call.repeats and not any(child.repeats for child in call.children):
        return ReachError(Reason.TIMEOUT, "The deadline passed before anything was sent.")
    message = (
        "The deadline passed while the write was running. The gateway will see it through: "
        "repeat the call, with the same key or with none, to learn its outcome."
    )
    reason = Reason.OUTCOME_UNKNOWN if effect is Effect.WRITE else Reason.TIMEOUT
    return ReachError(reason, message, delivery=Delivery.UNKNOWN)
