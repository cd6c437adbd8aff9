"""The whole of each trimmed output: owned, expiring, and capped in bytes."""

import secrets
from contextlib import suppress

import msgspec
from msgspec import Struct, structs

from reach_server.model.call import Call, Outcome
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError
from reach_server.model.values import dump_json, exact_number
from reach_server.store.interface import Add, Put, Store, key_of, try_commit

KEPT_FOR = 3600
_AGENTS_BYTES_PER_HOUR = 1 << 30


class Origin(Struct, frozen=True):
    """Enough of the call, and of its outcome, to work out a later reader's rights."""

    call: Call
    outcome: Outcome
    paid: bool
    """All of its tokens have been charged, so reading it costs no more."""


_decode = msgspec.json.Decoder(Origin, float_hook=exact_number).decode


class Payloads:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def keep(self, call: Call, outcome: Outcome, text: bytes, *, paid: bool) -> str:
        """Its reference, or nothing if it cannot be kept: the call has run, and must not fail for that."""
        assert call.caller
        bare = Call(
            call.id,
            call.trace_id,
            call.time,
            call.capability,
            (outcome.group,),
            caller=call.caller,
            arguments=call.arguments,
        )
        if outcome.degraded:
            bare.route = call.route
        origin = dump_json(Origin(bare, structs.replace(outcome, output=None, notices=()), paid))
        quota = key_of("kept", call.caller.agent_id, int(self._clock() // KEPT_FOR))
        reference = f"rr_{secrets.token_hex(10)}"
        with suppress(ReachError):
            if await try_commit(
                self._store,
                Add(quota, len(text) + len(origin), KEPT_FOR, _AGENTS_BYTES_PER_HOUR),
                Put(f"result/{reference}", origin, KEPT_FOR),
                Put(f"result/{reference}/text", text, KEPT_FOR),
            ):
                return reference
        return ""

    async def origin(self, reference: str) -> Origin | None:
        (stored,) = await self._store.get(f"result/{reference}") if "/" not in reference else [None]
        return _decode(stored) if stored else None

    async def text(self, reference: str) -> bytes | None:
        return (await self._store.get(f"result/{reference}/text"))[0]
