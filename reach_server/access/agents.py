"""Agents and operators, and the keys that prove them."""

import hashlib
import hmac
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated

from reach_server.access.budgets import BudgetSettings
from reach_server.model.errors import ReachError, Reason
from reach_server.model.settings import Duration, Settings, Text, name_of
from reach_server.secrets.reference import Secret, SecretSetting


class Agent(Settings):
    key: SecretSetting
    roles: tuple[Annotated[Text, name_of("role")], ...] = ()
    token_ttl: Duration = 3600
    idle_timeout: Duration = 2 * 3600
    budget: BudgetSettings = BudgetSettings()
    user: Text = ""
    require_keys: bool = False
    webhooks: tuple[Annotated[Text, name_of("webhook")], ...] = ()

    @cached_property
    def key_id(self) -> str:
        """Tells a changed key from the old one, and is too short to confirm a guess at either."""
        return hashlib.sha256(self.key.reveal().encode()).hexdigest()[:6]


class Operator(Settings):
    key: SecretSetting


def is_key(key: Secret, presented: str) -> bool:
    return hmac.compare_digest(key.reveal().encode(), presented.encode())


def identify(agents: Mapping[str, Agent], agent_id: str, key: str) -> str:
    claimed = [agent_id] if agent_id else agents
    proven = [name for name in claimed if name in agents and is_key(agents[name].key, key)]
    if len(proven) != 1:
        message = "The key does not belong to this agent. Send it as `authorization: Bearer KEY`."
        raise ReachError(Reason.UNAUTHENTICATED, message)
    return proven[0]


def identify_operator(operators: Mapping[str, Operator], key: str) -> str:
    for name, operator in operators.items():
        if is_key(operator.key, key):
            return name
    raise ReachError(Reason.UNAUTHENTICATED, "The key does not belong to an operator.")
