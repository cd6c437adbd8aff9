"""A configuration, compiled once and never changed. A call keeps the one that it started with."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from reach_server.access.agents import Agent, Operator
from reach_server.access.rights import Policy, Rights
from reach_server.adapters.interface import Adapter, Route
from reach_server.contracts.input import InputContract
from reach_server.contracts.output import OutputContract
from reach_server.expressions.cel import Expression
from reach_server.ledger.claim import DedupeWindow
from reach_server.model.call import Caller, Effect
from reach_server.model.errors import ReachError, Reason
from reach_server.model.values import Fields, shorten
from reach_server.pipeline.settings import Fallback, Verify
from reach_server.registry.liveness import HealthCheck, Heartbeat
from reach_server.routing.target import Target


@dataclass(frozen=True, slots=True)
class Provider:
    name: str
    adapter: Adapter
    heartbeat: Heartbeat | None
    health: HealthCheck | None


@dataclass(frozen=True, slots=True, eq=False)
class Node(Target):
    """One provider's way of serving one capability."""

    group: str
    send: Route
    drops_repeats: bool
    watched: bool
    """Its provider has a heartbeat or a health check."""
    timeout: float
    connect_timeout: float
    attempt_timeout: float | None


@dataclass(frozen=True, slots=True, eq=False)
class Capability:
    name: str
    version: str
    description: str
    effect: Effect
    input: InputContract
    output: OutputContract
    bind: Mapping[str, Expression]
    mask: Fields
    timeout: float
    retries: int
    dedupe_on: tuple[str, ...] | None
    dedupe_window: DedupeWindow
    verify: Verify | None
    fallbacks: tuple[Fallback, ...]
    nodes: tuple[Node, ...]

    def nodes_for(self, rights: Rights, route: tuple[str, ...] = ()) -> list[Node]:
        return [
            node
            for node in self.nodes
            if node.group in rights.groups and (node.group, node.provider)[: len(route)] == route
        ]


@dataclass(frozen=True, slots=True)
class Snapshot:
    agents: Mapping[str, Agent]
    operators: Mapping[str, Operator]
    policy: Policy
    providers: Mapping[str, Provider]
    capabilities: Mapping[str, Capability]
    """In the order of their names."""

    def resolve(self, caller: Caller, name: str, route: tuple[str, ...] = ()) -> tuple[Capability, Rights]:
        """What is hidden and what is absent get the same error."""
        rights = self.policy.rights(caller, name)
        if rights is None or (route and not self.capabilities[name].nodes_for(rights, route)):
            raise self._unknown(caller, "/".join((name, *route)))
        return self.capabilities[name], rights.within({route[0]}) if route else rights

    def visible(self, caller: Caller, after: str = "") -> Iterator[tuple[Capability, Rights]]:
        for name, capability in self.capabilities.items():
            if name > after and (rights := self.policy.rights(caller, name)):
                yield capability, rights

    def _unknown(self, caller: Caller, target: str) -> ReachError:
        target = shorten(target, 160)
        # Capped, because comparing with a whole large catalogue would hold up every other call.
        names = [name for name in islice(self.capabilities, 500) if self.policy.rights(caller, name)]
        near = difflib.get_close_matches(target.lower(), names, n=1, cutoff=0.75)
        hint = f"Did you mean '{near[0]}'?" if near else "Discover lists what it can."
        return ReachError(Reason.UNKNOWN_CAPABILITY, f"This session cannot reach '{target}'. {hint}")
