"""Sets of fields, written `output.items.price`, to hide from a reader or to mask in a record.

A step passes through arrays, and `*` stands for any one key.
"""

import re
from collections.abc import Callable, Iterable
from typing import Annotated

from reach_server.model.settings import compiled
from reach_server.model.values import Json, Path, loose_name

Field = tuple[str, ...]
Fields = frozenset[Field]


def _parser(*roots: str) -> Callable[[str], Field]:
    def parse(text: str) -> Field:
        field = tuple(re.sub(r"\[\*?\]", "", text).split("."))
        if field[0] not in roots or not all(field) or "[" in "".join(field):
            examples = " or ".join(f"{root}.customer.phone" for root in roots)
            raise ValueError(f"expected a field such as {examples}. It covers every item of an array")
        return field

    return parse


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
            inner = ((key, item, _step(fields, key)) for key, item in value.items())
            return {k: replace(v, rest, replacement) for k, v, rest in inner if replacement or () not in rest}
        case str() if value.lstrip().startswith(("{", "[")):
            # An object sent as a JSON string still holds the field.
            return replacement(value) if replacement else None
    return value


def covers(fields: Fields, path: Path) -> bool:
    for step in path:
        if isinstance(step, str) and () not in fields:
            fields = _step(fields, step)
    return () in fields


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
        if all("*" in (a, b) or loose_name(a) == loose_name(b) for a, b in zip(one, other, strict=False))
    )


def _step(fields: Fields, key: str) -> Fields:
    # Loosely, so that a provider that renames `card_number` to `cardNumber` uncovers nothing.
    name = loose_name(key)
    return frozenset(field[1:] for field in fields if field[0] == "*" or loose_name(field[0]) == name)


OutputField = Annotated[Field, compiled(_parser("output"))]
AnyField = Annotated[Field, compiled(_parser("args", "output"))]
