"""What must happen before an admitted call may be sent."""

from collections.abc import Collection
from math import inf

from reach_server.model.call import Caller
from reach_server.model.errors import ReachError, Reason
from reach_server.model.wait import Approval, Deferral
from reach_server.pipeline.errand import Errand


def hold_on(
    errand: Errand, caller: Caller, now: float, approved: Collection[str] = ()
) -> Approval | Deferral | None:
    capability, arguments = errand.capability, errand.call.arguments
    # Before any approval, so that nobody is asked about a call with a bad time zone.
    opens = capability.window.opens(now, arguments) if capability.window else None
    send_by = errand.call.send_by or inf
    if opens and opens >= send_by:
        raise out_of_chains_time()
    desks = errand.rights.desks(caller, arguments) if errand.rights and errand.rights.has_approvals else []
    if capability.approval and capability.approval.applies(caller, arguments):
        desks.append(capability.approval.desk)
    for desk in desks:
        if desk not in approved:
            return Approval(min(now + errand.snapshot.desk(desk).timeout, send_by), desk)
    return Deferral(opens) if opens else None


def out_of_chains_time() -> ReachError:
    return ReachError(
        Reason.TIMEOUT, "Nothing was sent. It could not be, before the deadline of the call above it."
    )
