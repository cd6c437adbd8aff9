"""MCP has no session of Reach's kind, so one is opened and kept for each caller."""

import asyncio
import time
from collections import Counter, OrderedDict
from typing import NamedTuple

import grpc

from reach_client import AsyncSession, Unauthenticated
from reach_client.tools._toolbox import Toolbox
from reach_server.model.clock import Clock, system_clock

MAX_SESSIONS = 512


class Caller(NamedTuple):
    """All of it comes from the host program, and none from the model."""

    key: str
    user_id: str = ""
    scope: str = ""
    agent_id: str = ""

    def __repr__(self) -> str:
        return f"Caller(user_id={self.user_id!r}, scope={self.scope!r})"


class Toolboxes:
    def __init__(self, channel: grpc.aio.Channel, clock: Clock = system_clock) -> None:
        self._channel = channel
        self._clock = clock
        self._kept: OrderedDict[Caller, asyncio.Task[Toolbox]] = OrderedDict()

    async def of(self, caller: Caller) -> Toolbox:
        """Raises the client's `ReachError` if the handshake is refused."""
        renews_at = ""
        if not caller.scope:
            now = self._clock()
            caller = caller._replace(scope=time.strftime("hour-%Y-%m-%dT%H", time.gmtime(now)))
            renews_at = time.strftime("%H:00 UTC", time.gmtime(now + 3600))
        if caller not in self._kept:
            self._kept[caller] = asyncio.create_task(self._open(caller, renews_at))
        self._kept.move_to_end(caller)
        return await asyncio.shield(self._kept[caller])

    async def _open(self, caller: Caller, budget_renews_at: str) -> Toolbox:
        session = _LastingSession(
            self._channel,
            key=caller.key,
            agent_id=caller.agent_id,
            user_id=caller.user_id,
            budget_scope=caller.scope,
        )
        try:
            await session.__aenter__()
        except BaseException:
            self._kept.pop(caller, None)
            raise
        while len(self._kept) > MAX_SESSIONS:
            # Not ended, since a call may still use it. It expires, and its budget is its scope's.
            del self._kept[self._next_to_evict()]
        return Toolbox(session, budget_renews_at=budget_renews_at)

    def _next_to_evict(self) -> Caller:
        """The stalest of the agent that holds the most, so that no agent crowds out the others."""
        held = Counter(caller.key for caller in self._kept)
        return max(self._kept, key=lambda caller: held[caller.key])


class _LastingSession(AsyncSession):
    """Shakes hands again when the gateway has forgotten it, as after a night's idleness."""

    async def _replace_token(self) -> None:
        try:
            await super()._replace_token()
        except Unauthenticated:
            granted = await self._shake_hands()
            self.id = granted.session_id
            self._accept(granted)
