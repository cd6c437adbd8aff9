"""The only retry loop: pick a node, send, check the output, and on failure try elsewhere or stop."""

import asyncio

from reach_server.adapters.interface import Dispatch, Reply
from reach_server.model.call import Attempt, Call, Effect, Failure, Notice, NoticeKind, Outcome
from reach_server.model.clock import Clock
from reach_server.model.errors import Delivery, Problem, ReachError, Reason
from reach_server.pipeline.snapshot import Capability, Node
from reach_server.registry.liveness import Liveness
from reach_server.routing.router import Router

_MAX_NODES = 3
_NODE_FAULTS = {Reason.PROVIDER_FAILED, Reason.TIMEOUT, Reason.OUTCOME_UNKNOWN, Reason.CONTRACT_VIOLATION}


class Attempts:
    def __init__(self, router: Router, liveness: Liveness, clock: Clock) -> None:
        self._router = router
        self._liveness = liveness
        self._clock = clock

    async def run(self, call: Call, capability: Capability, nodes: list[Node]) -> Outcome:
        deadline = min(self._clock() + capability.timeout, call.deadline or float("inf"))
        down = await self._liveness.down({node.provider for node in nodes if node.watched})
        nodes = [node for node in nodes if node.provider not in down]
        error = ReachError(Reason.NO_HEALTHY_NODE, f"No provider of {capability.name} is available now.")
        while nodes and len(call.attempts) < _MAX_NODES:
            node = self._router.pick(capability.name, nodes, may_sample=not call.attempts)
            nodes.remove(node)
            try:
                return await self._attempt(
                    call, capability, node, min(node.timeout, deadline - self._clock())
                )
            except ReachError as failed:
                error = failed
            may_repeat = capability.effect is Effect.READ or error.delivery is Delivery.NOT_SENT
            if not may_repeat or error.reason not in _NODE_FAULTS or self._clock() >= deadline:
                break
        if capability.effect is Effect.WRITE and error.delivery is Delivery.UNKNOWN:
            message = f"{error.message} The write may have happened: verify before you repeat it."
            raise ReachError(Reason.OUTCOME_UNKNOWN, message, delivery=Delivery.UNKNOWN, detail=error.detail)
        raise error

    async def _attempt(self, call: Call, capability: Capability, node: Node, timeout: float) -> Outcome:
        attempt, began, good = Attempt(node.provider), self._clock(), None
        call.attempts.append(attempt)
        self._router.begin(node)
        try:
            reply = await _send(node, Dispatch(call.arguments, call.trace_id, node.connect_timeout), timeout)
            outcome, good = _check(reply, capability, node, attempt), True
            return outcome
        except ReachError as error:
            attempt.failure = Failure.of(error)
            good = False if error.reason in _NODE_FAULTS else None
            raise
        finally:
            attempt.seconds = self._clock() - began
            self._router.end(node, attempt.seconds, good)


async def _send(node: Node, dispatch: Dispatch, timeout: float) -> Reply:
    try:
        async with asyncio.timeout(timeout):
            return await node.send(dispatch)
    except TimeoutError:
        delivery = Delivery.UNKNOWN if dispatch.sent else Delivery.NOT_SENT
        message = f"The provider did not answer within {timeout:.3g} s."
        raise ReachError(Reason.TIMEOUT, message, delivery=delivery) from None


def _check(reply: Reply, capability: Capability, node: Node, attempt: Attempt) -> Outcome:
    output = capability.output.conform(reply.value, xml=reply.xml, selected=reply.selected)
    mismatches, broken = (
        ([Problem((), reply.unmapped)], True) if reply.unmapped else capability.output.check(output)
    )
    # A write that has happened must never look like a failure, which would invite a repeat.
    if broken and capability.effect is Effect.READ:
        attempt.evidence = output
        message = f"The provider's output broke the contract: {'; '.join(map(str, mismatches))}."
        raise ReachError(Reason.CONTRACT_VIOLATION, message, delivery=Delivery.UNKNOWN)
    lead = "The write happened, so do not repeat it, but its output" if broken else "The output"
    notices = tuple(
        Notice(NoticeKind.CONTRACT_MISMATCH, problem.path, f"{lead} differs from its schema: {problem}.")
        for problem in mismatches
    )
    return Outcome(output, node.provider, node.group, notices)
