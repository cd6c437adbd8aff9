"""Roles, as the configuration writes them."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from reach_server.expressions.cel import ConditionSetting
from reach_server.expressions.fields import OutputField
from reach_server.model.settings import LowerCase, RateLimit, Settings, Text

Patterns = Annotated[tuple[Text, ...], Field(min_length=1)]


class Rule(Settings):
    capabilities: Patterns
    groups: Patterns = ("*",)


class Grant(Rule):
    groups: Patterns = ("default",)
    when: ConditionSetting | None = None
    rate_limit: RateLimit | None = None
    rate_limit_per: Annotated[Literal["agent", "user"], LowerCase] = "agent"
    hide: tuple[OutputField, ...] = ()


class Role(Settings):
    allow: tuple[Grant, ...] = ()
    deny: tuple[Rule, ...] = ()


def matches(name: str, patterns: Iterable[str]) -> bool:
    """`*` stands for any run of characters. Callers send patterns too, so this never backtracks."""
    return any(_matches(name, pattern) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    if "*" not in pattern:
        return name == pattern
    first, *middle, last = pattern.split("*")
    if not name.startswith(first):
        return False
    position = len(first)
    for piece in middle:
        if (position := name.find(piece, position)) < 0:
            return False
        position += len(piece)
    return name.endswith(last, position)
