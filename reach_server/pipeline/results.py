"""An outcome as one reader may have it, whether it is fresh, cached or replayed."""

from msgspec import structs

from reach_server.access.rights import Rights
from reach_server.expressions import fields
from reach_server.model.budget import Budget
from reach_server.model.call import Call, Caller, Degradation, Notice, NoticeKind, Outcome, Result
from reach_server.model.errors import ReachError, Reason
from reach_server.model.values import Fields
from reach_server.pipeline.snapshot import Snapshot


def visible(outcome: Outcome, caller: Caller, snapshot: Snapshot, rights: Rights) -> Outcome:
    if not (hidden := _hidden(outcome, caller, snapshot, rights)):
        return outcome
    notices = tuple(notice for notice in outcome.notices if not fields.covers(hidden, notice.path))
    return structs.replace(outcome, output=fields.replace(outcome.output, hidden), notices=notices)


def _hidden(outcome: Outcome, caller: Caller, snapshot: Snapshot, rights: Rights) -> Fields:
    if not outcome.degraded or outcome.degraded.source == "cache":
        return rights.hidden(outcome.group)
    other = snapshot.policy.rights(caller, outcome.degraded.capability)
    if not other or outcome.group not in other.groups:
        message = (
            "Nothing was sent. This write was made earlier, through a fallback that this session cannot use."
        )
        raise ReachError(Reason.KEY_CONFLICT, message)
    return rights.hidden_by_any() | other.hidden_by_any()


def result_of(call: Call, outcome: Outcome, output_json: bytes, remaining: Budget) -> Result:
    notices = [*call.repairs, *outcome.notices]
    if outcome.degraded:
        notices.append(Notice(NoticeKind.DEGRADED, (), _degraded(outcome.degraded)))
    if call.repeats:
        lead = f"Nothing was sent: this is the outcome of call {call.repeats}, which made the same write."
        advice = "To make it again on purpose, pass a new idempotency key."
        notices.append(Notice(NoticeKind.REPLAYED, (), f"{lead} {advice}"))
    attempts, replayed = len(call.own_attempts), bool(call.repeats)
    return Result(output_json, outcome.provider, attempts, notices, replayed, outcome.degraded, remaining)


def _degraded(degraded: Degradation) -> str:
    if degraded.source == "cache":
        return f"No provider answered in time. This is the last good answer, from {degraded.age:.0f} s ago."
    return f"No provider answered in time. This is the answer of {degraded.capability}."
