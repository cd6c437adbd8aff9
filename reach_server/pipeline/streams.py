"""Passes a stream on, chunk by chunk. The next is not read until the caller has taken the last."""

import asyncio
from collections.abc import Callable

from reach_server.adapters.interface import Dispatch, Reply
from reach_server.model.call import Attempt, Notice, Outcome
from reach_server.model.errors import Delivery, ReachError, Reason
from reach_server.pipeline.errand import Errand
from reach_server.pipeline.output import checked
from reach_server.pipeline.snapshot import Node

_MAX_NOTICES = 20


class Streams:
    def __init__(self) -> None:
        self._open: dict[str, _Relay] = {}
        self._closed_for = ""

    async def relay(
        self, errand: Errand, node: Node, dispatch: Dispatch, made: Attempt, on_begin: Callable[[], None]
    ) -> Outcome:
        if why := self._closed_for or (errand.call.abandoned and "The caller went away."):
            raise ReachError(Reason.CANCELLED, why)
        dispatch.listener = self._open[errand.call.id] = relay = _Relay(errand, node, made, on_begin)
        try:
            return await relay.run(dispatch)
        except ReachError as error:
            if errand.call.chunks:
                error.delivery = Delivery.UNKNOWN  # Whatever the error map says, something was done.
            raise
        finally:
            del self._open[errand.call.id]

    def close(self, call_id: str, why: str) -> None:
        if relay := self._open.get(call_id):
            relay.close(why)

    def close_all(self, why: str) -> None:
        self._closed_for = why
        for relay in self._open.values():
            relay.close(why)


class _Relay:
    def __init__(self, errand: Errand, node: Node, made: Attempt, on_begin: Callable[[], None]) -> None:
        self._errand, self._node, self._made, self._on_begin = errand, node, made, on_begin
        self._idle = errand.capability.idle_timeout
        self._now = asyncio.get_running_loop().time
        self._cut = asyncio.timeout(self._idle)
        self._closed_for = ""
        self._notices: dict[Notice, None] = {}

    async def run(self, dispatch: Dispatch) -> Outcome:
        try:
            async with self._cut:
                await self._node.send(dispatch)
        except TimeoutError:
            reason = Reason.CANCELLED if self._closed_for else Reason.TIMEOUT
            message = self._closed_for or f"The provider sent nothing for {self._idle:g} s."
            raise ReachError(reason, message, delivery=self._made.delivery) from None
        return Outcome(None, self._node.provider, self._node.group, tuple(self._notices))

    def heard(self) -> None:
        self._on_begin()
        self._cut_at(self._now() + self._idle)

    async def take(self, chunk: Reply) -> None:
        assert self._errand.sink
        contract = self._errand.capability.output
        if chunk.text and contract.check(chunk.value).broken and not contract.check(chunk.text).broken:
            chunk = Reply(chunk.text)
        outcome = checked(chunk, self._errand, self._node, self._made)
        if len(self._notices) < _MAX_NOTICES:
            self._notices |= dict.fromkeys(outcome.notices)
        self._errand.call.chunks += 1
        self._cut_at(None)  # A slow reader is not an idle provider.
        await self._errand.sink(outcome)
        self._cut_at(self._now() + self._idle)

    def close(self, why: str) -> None:
        self._cut_at(0)
        self._closed_for = why

    def _cut_at(self, time: float | None) -> None:
        if not self._closed_for and not self._cut.expired():
            self._cut.reschedule(time)
