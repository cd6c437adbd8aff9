"""`uniqueItems` in linear time. The validator's own compares all numbers that round to one double."""

import decimal
from collections.abc import Hashable
from decimal import Decimal

from reach_server.model.values import Json

_without_trailing_zeros = decimal.Context(prec=decimal.MAX_PREC).normalize


class UniqueItems:
    def __init__(self, parent_schema: dict[str, Json], value: Json, schema_path: list[str | int]) -> None:
        self._demanded = value is True

    def validate(self, instance: Json) -> None:
        if (
            self._demanded
            and isinstance(instance, list)
            and len(set(map(_identity, instance))) < len(instance)
        ):
            raise ValueError("has non-unique elements")


def _identity(value: Json) -> Hashable:
    if isinstance(value, list):
        return "array", *map(_identity, value)
    if isinstance(value, dict):
        return frozenset((name, _identity(item)) for name, item in value.items())
    if type(value) in (int, Decimal):
        # As text, because numbers are easily chosen to share a hash.
        return "number", str(_without_trailing_zeros(value or 0))
    return "scalar", value
