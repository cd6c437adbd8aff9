"""A claim that this process owns, for as long as it renews the lease."""

import asyncio
import logging
from typing import Any

from msgspec import structs

from reach_server.ledger.claim import Claim, State
from reach_server.ledger.entry import Entry
from reach_server.model.call import Outcome
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError, Reason
from reach_server.store.interface import Put

log = logging.getLogger(__name__)

LEASE = 5.0
RENEW_EVERY = 1.0


class Hold:
    def __init__(self, entry: Entry, clock: Clock) -> None:
        self.entry = entry
        self.ended = False
        self._clock = clock
        self._ending: dict[str, Any] = {}
        self._changing = asyncio.Lock()

    @property
    def claim(self) -> Claim:
        return self.entry.claim

    async def before_sending(self, provider: str, group: str) -> None:
        """The claim must name where the write went, and must still be ours."""
        if provider != self.claim.provider or self._lease_left() < LEASE / 2:
            await self._extend(provider=provider, group=group)

    async def before_falling_back(self, capability: str, call_id: str) -> None:
        # This capability's `verify` would ask the wrong provider, and get a truthful "no".
        await self._extend(fallback=capability, fallback_id=call_id, question=None)

    async def before_asking(self, desk: str, group: str) -> None:
        await self._extend(provider=desk, group=group, fallback="", fallback_id="", question=None)

    async def happened(self, outcome: Outcome) -> bool:
        """False if the outcome could not be stored."""
        return await self._end(
            state=State.HAPPENED, outcome=outcome, settle_time=self._clock(), question=None
        )

    async def did_not_happen(self) -> None:
        await self._end(state=State.NOT_HAPPENED, settle_time=self._clock())

    async def is_unknown(self, why: str) -> None:
        await self._end(state=State.UNKNOWN, lease_end=self._clock(), note=why)

    async def park(self, *also: Put) -> bool:
        """Hands the claim to the durable call that `also` stores."""
        self.ended = await self._change(*also, state=State.WAITING)
        return self.ended

    def give_up(self) -> None:
        """Frees the claim later, when the store is back."""
        self._ending = {"state": State.NOT_HAPPENED, "settle_time": self._clock()}

    async def keep_up(self) -> None:
        """Renews the lease, or tries again to store an ending that the store could not take."""
        if self._ending:
            await self._end(**self._ending)
        elif self._lease_left() < LEASE - RENEW_EVERY:
            await self._change(lease_end=self._clock() + LEASE)

    def _lease_left(self) -> float:
        return self.claim.lease_end - self._clock()

    async def _extend(self, **changes: Any) -> None:
        if not await self._change(lease_end=self._clock() + LEASE, **changes):
            message = "The gateway stalled, and lost its claim on this write. Try again."
            raise ReachError(Reason.STORE_UNAVAILABLE, message)

    async def _end(self, **changes: Any) -> bool:
        try:
            stored = await self._change(**changes)
        except ReachError:
            self._ending = changes
            return False
        self.ended = True
        if not stored and changes["state"] is State.HAPPENED:
            log.error("call %s happened, but its lease had run out and it was settled", self.claim.call_id)
        return stored

    async def _change(self, *also: Put, **changes: Any) -> bool:
        async with self._changing:
            running = self.claim.state is State.RUNNING
            return running and await self.entry.change(structs.replace(self.claim, **changes), *also)
