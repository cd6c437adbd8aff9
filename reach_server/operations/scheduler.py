"""Takes up what an agenda says is due. A lease keeps two gateways from doing so at once."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from reach_server.durable.agenda import Agenda
from reach_server.durable.shelf import Stale
from reach_server.ledger.hold import LEASE, RENEW_EVERY
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError, internal_error
from reach_server.operations.periodic import every
from reach_server.store.interface import Put, Store, try_commit

_TICK = 0.1
_BREATH = 0.005
_AT_A_TIME = 256
_MAX_IN_HAND = 10_000
"""Far more than one provider's slots and queue, so that a slow one cannot hold up the others' calls."""


class Scheduler:
    """Leases only save work, so they need no sync: what must not happen twice is guarded elsewhere."""

    def __init__(
        self,
        agenda: Agenda,
        step: Callable[[str], Awaitable[None]],
        leases: Store,
        nudge: asyncio.Event,
        clock: Clock,
    ) -> None:
        self._agenda = agenda
        self._step = step
        self._leases = leases
        self._nudge = nudge
        self._clock = clock
        self._owner = secrets.token_bytes(8)
        self._finishing = False
        self._in_hand: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        await asyncio.gather(every(_BREATH, self._take_up_what_is_due), every(RENEW_EVERY, self._renew))

    async def finish(self) -> None:
        """Takes up nothing more, and waits for the steps in hand."""
        self._finishing = True
        await asyncio.gather(*self._in_hand.values())

    async def _take_up_what_is_due(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TICK):
                await self._nudge.wait()
        self._nudge.clear()
        room = min(len(self._in_hand) + _AT_A_TIME, _MAX_IN_HAND)
        # It looks past what it can take, because other gateways have some of that in hand.
        for name, entries in (await self._agenda.due(self._clock(), room + 4 * _AT_A_TIME)).items():
            if self._finishing or len(self._in_hand) >= room:
                return
            if name not in self._in_hand and await self._lease(name, None, self._owner):
                self._in_hand[name] = asyncio.create_task(self._work(name, entries))

    async def _work(self, name: str, entries: list[str]) -> None:
        """After a failure the entries stay, and the lease runs out, which makes the next try wait."""
        try:
            with suppress(Stale):
                await self._step(name)
                await self._agenda.remove_reminders(entries)
            await self._lease(name, self._owner, None)
            self._nudge.set()
        except ReachError:
            pass  # The store has logged it.
        except Exception as bug:
            internal_error(bug)
        finally:
            del self._in_hand[name]

    async def _renew(self) -> None:
        for name in list(self._in_hand):
            await self._lease(name, self._owner, self._owner)

    async def _lease(self, name: str, holder: bytes | None, next_holder: bytes | None) -> bool:
        return await try_commit(
            self._leases, Put(f"lease/{self._agenda.kind}/{name}", next_holder, LEASE, holder)
        )
