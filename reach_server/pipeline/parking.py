"""Stores a call that has to wait, and tells those who should know."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from reach_server.durable.call import DurableCall, accepted
from reach_server.durable.outbox import Outbox
from reach_server.durable.shelf import Commit, Kept, Shelf, mail_key
from reach_server.model.call import Call
from reach_server.model.clock import Clock
from reach_server.model.errors import ReachError, Reason
from reach_server.model.values import dump_json
from reach_server.model.wait import LONGER_THAN_ANY_WAIT, Approval, Question, Release, Task, Wait
from reach_server.pipeline.errand import Errand
from reach_server.pipeline.snapshot import Snapshot
from reach_server.store.interface import Put

log = logging.getLogger(__name__)

WEBHOOK = "webhook/"
_FIRST_POLL = 0.2


@dataclass
class Parking:
    shelf: Shelf
    outbox: Outbox
    clock: Clock

    async def park(self, errand: Errand, wait: Wait, **changes: Any) -> Wait:
        """From here on the call needs neither its caller nor this process."""
        call, hold = errand.call, errand.hold
        if call.abandoned and not call.may_have_run:
            raise ReachError(Reason.CANCELLED, "The caller went away before anything was sent.")
        call.forget_checks()
        new = DurableCall(
            call=call, effect=errand.capability.effect, write_id=errand.write_id, claimed=bool(hold)
        )
        kept = errand.kept or Kept(self.shelf, new)
        webhook = (
            [Put(mail_key(call.id, _letter(call)), dump_json(call.caller))]
            if call.webhook and not errand.kept
            else []
        )
        await self.move(kept, wait, errand.snapshot, webhook, hold.park if hold else None, **changes)
        return wait

    async def add_webhook(self, repeat: Call) -> None:
        await self.shelf.tell(repeat.repeats, _letter(repeat), dump_json(repeat.caller), LONGER_THAN_ANY_WAIT)

    async def move(
        self,
        kept: Kept,
        wait: Wait,
        snapshot: Snapshot,
        also: Iterable[Put] = (),
        through: Commit | None = None,
        **changes: Any,
    ) -> None:
        now, before = self.clock(), kept.state.wait
        tells = (
            self.notify("ticket.opened", kept.call, wait, snapshot)
            if isinstance(wait, Approval | Question)
            else []
        )
        wake_time = self.first_wake(wait, snapshot)
        await kept.save(
            news=None if before and accepted(before) == accepted(wait) else accepted(wait),
            also=[*also, *tells],
            through=through,
            **{"wait": wait, "since": now, "wake_time": wake_time, "answer": None} | changes,
        )

    def first_wake(self, wait: Wait, snapshot: Snapshot) -> float:
        match wait:
            case Approval() | Question():
                return min(self.clock() + snapshot.desk(wait.desk).remind_every, wait.until)
            case Task():
                return self.clock() + _FIRST_POLL
            case Release():
                return self.clock()
        return wait.until

    def notify(self, event: str, call: Call, ticket: Approval | Question, snapshot: Snapshot) -> list[Put]:
        """Without the arguments, which only an operator's key can read."""
        assert call.caller
        log.info("%s: %s waits for a person. See `reach tickets show %s`", event, call.capability, call.id)
        body = {
            "event": event,
            "call_id": call.id,
            "kind": "approval" if isinstance(ticket, Approval) else "question",
            "capability": call.capability,
            "agent_id": call.caller.agent_id,
            "user_id": call.caller.user_id,
            "expire_time": iso_time(ticket.until),
        }
        webhook = snapshot.desk(ticket.desk).notify
        return self.outbox.post(webhook, call.trace_id, body) if webhook else []


def _letter(call: Call) -> str:
    """It holds the caller, under whose rights the webhook is told."""
    assert call.caller
    return f"{WEBHOOK}{call.webhook}/{call.caller.session_id}"


def iso_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
