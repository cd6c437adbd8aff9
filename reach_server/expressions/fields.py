"""Sets of fields, written `output.items.price`, to hide from a reader or to mask in a record.

A step passes through arrays, and `*` stands for any one key.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import Annotated

from reach_server.model.settings import compiled
from reach_server.model.values import Field, Fields, Json, Path, TooDeep, loose_name, parse_json

_QUOTED_KEY = re.compile(r"""["']([^"'\\]{1,256})\\*["']\s*:""")


def _parser(*roots: str) -> Callable[[str], Field]:
    def parse(text: str) -> Field:
        field = tuple(re.sub(r"\[\*?\]", "", text).split("."))
        if field[0] not in roots or not all(field) or "[" in "".join(field):
            examples = " or ".join(f"{root}.customer.phone" for root in roots)
            raise ValueError(f"expected a field such as {examples}. It covers every item of an array")
        return field

    return parse


def field_name(name: str) -> str:
    """An XML attribute is the same field as an element of its name."""
    return loose_name(name).removeprefix("@")


def under(root: str, fields: Iterable[Field]) -> Fields:
    return frozenset(field[1:] for field in fields if field[0] == root)


def replace(value: Json, fields: Fields, replacement: Callable[[Json], Json] | None = None) -> Json:
    """A copy with the fields replaced, or removed if there is no replacement."""
    if not fields:
        return value
    if () in fields:
        return replacement(value) if replacement else None
    match value:
        case list():
            return [replace(item, fields, replacement) for item in value]
        case dict():
            copy, (named, otherwise) = dict(value), _steps(fields)
            for key, item in value.items():
                if rest := named.get(field_name(key), otherwise):
                    copy[key] = replace(item, rest, replacement)
                    if () in rest and not replacement:
                        del copy[key]
            return copy
        case str() if value.lstrip().startswith(("{", "[")) and _holds(value, fields, replacement):
            return replacement(value) if replacement else None
    return value


def _holds(text: str, fields: Fields, replacement: Callable[[Json], Json] | None) -> bool:
    """An object sent as a JSON string still holds the field, and so does one that is cut short."""
    try:
        value = parse_json(text)
        return bool(replace(value, fields, replacement) != value)
    except (RecursionError, TooDeep):  # strings within strings can nest past any limit
        return True
    except ValueError:
        names = {field_name(field[-1]) for field in fields}
        return any("*" in names or field_name(key) in names for key in _QUOTED_KEY.findall(text))


def inside(fields: Fields, key: str) -> Fields:
    """What is left of the fields under one key."""
    if () in fields:
        return fields
    named, otherwise = _steps(fields)
    return named.get(field_name(key), otherwise)


def touches(fields: Fields, path: Path) -> bool:
    """Whether the path leads to one of the fields, or into one."""
    return bool(_at(fields, path))


def covers(fields: Fields, path: Path) -> bool:
    return () in _at(fields, path)


def _at(fields: Fields, path: Path) -> Fields:
    return reduce(inside, (step for step in path if isinstance(step, str)), fields)


def common(first: Fields, second: Fields) -> Fields:
    """The fields that both sets cover."""
    return frozenset(
        (
            *(b if a == "*" else a for a, b in zip(one, other, strict=False)),
            *one[len(other) :],
            *other[len(one) :],
        )
        for one in first
        for other in second
        if all("*" in (a, b) or field_name(a) == field_name(b) for a, b in zip(one, other, strict=False))
    )


@lru_cache(maxsize=4096)
def _steps(fields: Fields) -> tuple[dict[str, Fields], Fields]:
    """What is left of the fields under each key that they name, and under any other."""
    otherwise = under("*", fields)
    named: dict[str, Fields] = {}
    for first, *rest in fields:
        # Loosely, so that a provider that renames `card_number` to `cardNumber` uncovers nothing.
        named[field_name(first)] = named.get(field_name(first), otherwise) | {tuple(rest)}
    return named, otherwise


OutputField = Annotated[Field, compiled(_parser("output"))]
AnyField = Annotated[Field, compiled(_parser("args", "output"))]
