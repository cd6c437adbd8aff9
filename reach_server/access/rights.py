"""What one caller may have of one capability. Discover and Invoke both ask here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from reach_server.access.agents import Agent
from reach_server.access.roles import Check, Grant, Role, matches
from reach_server.expressions import fields
from reach_server.model.call import Caller
from reach_server.model.errors import ReachError, Reason
from reach_server.model.values import Fields, Json
from reach_server.store.interface import Take, key_of


@dataclass(frozen=True, slots=True)
class _Held:
    """A grant, with the groups that are left of it once every deny is applied."""

    role: str
    index: int
    grant: Grant
    groups: frozenset[str]


class Rights:
    """Grants add up: any one of them allows a call, and any one that shows a field shows it."""

    def __init__(self, held: list[_Held]) -> None:
        self._held = held
        self._conditional = any(one.grant.when for one in held)
        self.groups = frozenset(group for one in held for group in one.groups)
        unchecked = frozenset(group for one in held if not one.grant.check for group in one.groups)
        self.has_checks = any(one.grant.check for one in held)
        self.checks = [
            (one.grant.check, group)
            for one in held
            if one.grant.check
            for group in sorted(one.groups - unchecked)
        ]
        """What must be asked first, and in which group: an answer from `test` says nothing about `prod`."""

    def within(self, groups: set[str]) -> "Rights":
        narrowed = (_Held(one.role, one.index, one.grant, one.groups & groups) for one in self._held)
        return Rights([one for one in narrowed if one.groups])

    def given(self, caller: Caller, arguments: Json) -> "Rights":
        """The grants whose conditions hold for these arguments."""
        if not self._conditional:
            return self
        held = [
            one for one in self._held if not one.grant.when or one.grant.when.holds(caller, args=arguments)
        ]
        if not held:
            rules = " or ".join(
                dict.fromkeys(f"`{one.grant.when.source}`" for one in self._held if one.grant.when)
            )
            raise ReachError(
                Reason.PERMISSION_DENIED, f"Nothing was sent. This is allowed only when {rules}."
            )
        return Rights(held)

    def after(self, passed: list[tuple[Check, str]]) -> "Rights":
        """The grants that need no check, and the others in the groups where theirs passed."""
        held = [
            replace(one, groups=frozenset(group for check, group in passed if check is one.grant.check))
            if one.grant.check
            else one
            for one in self._held
        ]
        return Rights([one for one in held if one.groups])

    def strictest(self) -> "Rights":
        """For an answer to other arguments than the reader's, so that no condition can say what is shown."""
        hide = tuple(field for one in self._held for field in one.grant.hide)
        return Rights([replace(one, grant=one.grant.model_copy(update={"hide": hide})) for one in self._held])

    def hidden_by_any(self) -> Fields:
        """For an answer that came by another road, where it is not known which grant should speak."""
        return fields.under("output", (field for one in self._held for field in one.grant.hide))

    def hidden(self, group: str | None = None) -> Fields:
        """The output fields hidden in an answer from this group, or from every group."""
        hides = [one.grant.hide for one in self._held if group is None or group in one.groups]
        if not all(hides):
            return frozenset()
        return reduce(fields.common, (fields.under("output", hide) for hide in hides))

    def rate_limits(self, caller: Caller) -> list[Take]:
        """Every grant's limit counts, so that a broad grant does not undo a narrow one's."""
        takes = []
        for one in self._held:
            if one.grant.rate_limit:
                user = caller.user_id if one.grant.rate_limit_per == "user" else ""
                key = key_of("rate", one.role, one.index, caller.agent_id, user)
                takes.append(Take(key, one.grant.rate_limit))
        return takes


class Policy:
    def __init__(
        self, agents: Mapping[str, Agent], roles: Mapping[str, Role], groups: Mapping[str, frozenset[str]]
    ) -> None:
        """`groups` holds, for each capability, the provider groups that serve it."""
        self._agents = agents
        self._roles = roles
        self._groups = groups
        self._cached = lru_cache(maxsize=1 << 16)(self._work_out)

    def rights(self, caller: Caller, capability: str) -> Rights | None:
        """`None` if the capability is absent or hidden."""
        if capability not in self._groups or (caller.patterns and not matches(capability, caller.patterns)):
            return None
        return self._cached(caller.agent_id, caller.roles, capability)

    def _work_out(self, agent_id: str, session_roles: tuple[str, ...], capability: str) -> Rights | None:
        agent = self._agents.get(agent_id)
        roles = {name: self._roles[name] for name in agent.roles} if agent else {}
        # Denies come from all of the agent's roles: asking for fewer roles must never gain a right.
        denied = [
            group
            for role in roles.values()
            for rule in role.deny
            if matches(capability, rule.capabilities)
            for group in rule.groups
        ]
        open_groups = [group for group in self._groups[capability] if not matches(group, denied)]
        held = [
            _Held(name, index, grant, groups)
            for name, role in roles.items()
            if name in session_roles
            for index, grant in enumerate(role.allow)
            if matches(capability, grant.capabilities)
            and (groups := frozenset(group for group in open_groups if matches(group, grant.groups)))
        ]
        return Rights(held) if held else None
