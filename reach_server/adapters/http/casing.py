"""snake_case for the agent, camelCase for the provider. Keys such as `USD` or `sku-1` are data, and stay."""

import re
from functools import lru_cache

from reach_server.model.errors import Problem, invalid_arguments
from reach_server.model.values import Json

_SNAKE = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)+")
_CAMEL = re.compile(r"[a-z][a-zA-Z0-9]{0,127}")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def to_camel(value: Json) -> Json:
    if isinstance(value, list):
        return [to_camel(item) for item in value]
    if not isinstance(value, dict):
        return value
    converted = {}
    for key, item in value.items():
        name = re.sub(r"_(.)", lambda match: match[1].upper(), key) if _SNAKE.fullmatch(key) else key
        if name in converted:
            # Otherwise an unchecked `maxCents` could replace a checked `max_cents`.
            raise invalid_arguments(Problem((key,), "is given twice, in two spellings"))
        converted[name] = to_camel(item)
    return converted


def to_snake(value: Json) -> Json:
    if isinstance(value, list):
        return [to_snake(item) for item in value]
    if not isinstance(value, dict):
        return value
    converted = {}
    for key, item in value.items():
        name = _snake(key) if _CAMEL.fullmatch(key) else key
        converted[key if name in value or name in converted else name] = to_snake(item)
    return converted


@lru_cache(maxsize=4096)
def _snake(key: str) -> str:
    return _WORD_START.sub("_", key).lower()
