"""One attempt: send, check the output, and tell the router and the breaker how the node did."""

import asyncio
from math import inf

from reach_server.adapters.interface import Dispatch, Reply
from reach_server.expressions import fields
from reach_server.model.call import Attempt, Effect, Failure, Notice, NoticeKind, Outcome
from reach_server.model.clock import Clock
from reach_server.model.errors import Delivery, Problem, ReachError, Reason
from reach_server.pipeline.errand import Errand
from reach_server.pipeline.retry_table import marks
from reach_server.pipeline.snapshot import Node
from reach_server.routing.permits import Permit
from reach_server.routing.router import Router

_PLAINLY_SLOW = 0.2


async def attempt(
    errand: Errand, permit: Permit[Node], timeout: float, overdue: float, router: Router, clock: Clock
) -> Outcome:
    """One that is cut short counts for the breaker only once `overdue`: a hurried caller must not open it."""
    call, node = errand.call, permit.node
    made, began = Attempt(node.provider), clock()
    good: bool | None = None
    up: bool | None = None
    cut_short = False

    def on_send() -> None:
        if call.abandoned and not call.may_have_run:
            raise ReachError(Reason.CANCELLED, "The caller went away before anything was sent.")
        made.sent = True

    call.attempts.append(made)
    router.begin(node)
    try:
        async with asyncio.timeout(timeout):
            dispatch = Dispatch(call.arguments, call.trace_id, node.connect_timeout, errand.write_id, on_send)
            reply = await node.send(dispatch)
        outcome = _checked(reply, errand, node, made)
        good = up = True
        return outcome
    except ReachError as error:
        made.failure = Failure.of(error)
        if made.sent or error.reason in (Reason.PROVIDER_FAILED, Reason.TIMEOUT):
            good, up = marks(error)
        raise
    except TimeoutError:
        message = f"The provider did not answer within {max(timeout, 0):.3g} s."
        late, cut_short = ReachError(Reason.TIMEOUT, message, delivery=_delivery(made)), True
        made.failure = Failure.of(late)
        raise late from None
    except asyncio.CancelledError:
        message = "Its answer was no longer needed."
        made.failure, cut_short = Failure(Reason.CANCELLED.name, _delivery(made), message), True
        raise
    finally:
        made.seconds = clock() - began
        if cut_short and made.seconds >= overdue:
            good = up = False
        elif cut_short and made.seconds > _PLAINLY_SLOW + 4 * (
            router.usual_seconds(node, errand.nodes) or inf
        ):
            good = False
        router.end(node, made.seconds, good)
        permit.give_back(up, made.seconds)


def _delivery(cut_short: Attempt) -> Delivery:
    return Delivery.UNKNOWN if cut_short.sent else Delivery.NOT_SENT


def _checked(reply: Reply, errand: Errand, node: Node, made: Attempt) -> Outcome:
    contract = errand.capability.output
    output = contract.conform(reply.value, xml=reply.xml, selected=reply.selected)
    mismatches, broken = ([Problem((), reply.unmapped)], True) if reply.unmapped else contract.check(output)
    # A write that has happened must never look like a failure, which would invite a repeat.
    if broken and errand.capability.effect is Effect.READ:
        made.evidence = output
        listed = "; ".join(_tellable(mismatches, errand)) or "in a field that is not shown"
        message = f"The provider's output broke the contract: {listed}."
        raise ReachError(Reason.CONTRACT_VIOLATION, message, delivery=Delivery.UNKNOWN)
    lead = "The write happened, so do not repeat it, but its output" if broken else "The output"
    notices = tuple(
        Notice(NoticeKind.CONTRACT_MISMATCH, problem.path, f"{lead} differs from its schema: {problem}.")
        for problem in mismatches
    )
    return Outcome(output, node.provider, node.group, notices)


def _tellable(problems: list[Problem], errand: Errand) -> list[str]:
    """A path gives away a hidden field's name, and the keys inside a masked one."""
    hidden = errand.rights.hidden_by_any() if errand.rights else frozenset()
    masked = fields.under("output", errand.call.mask)
    return [
        str(problem)
        for problem in problems
        if not fields.covers(hidden, problem.path) and not fields.covers(masked, problem.path[:-1])
    ]
