"""JMESPath from a model. The language has no loops, but a short expression can double a value often."""

import math
from collections import Counter
from itertools import takewhile
from typing import Any

from reach_server.expressions.selector import Interpreter, Selector, nodes_of
from reach_server.model.values import Json, dump_json

_MAX_LENGTH = 500
_MAX_COPIES = 8
_MAX_PASSES = 12
_MAX_COST, _STEP = 64 << 20, 8
_TOO_COSTLY = "would copy or walk the result too many times. Ask in smaller steps"
_WRITTEN = {"literal", "key_val_pair"}
_GATHERING = {"multi_select_list", "multi_select_dict"}
_TO_A_NUMBER = {"length", "sum", "avg", "abs", "ceil", "floor", "contains", "type"}
_PASSES = {"projection", "filter_projection", "value_projection", "function_expression"}


class Query(Selector):
    def __init__(self, source: str) -> None:
        """Raises `ValueError`."""
        if len(source) > _MAX_LENGTH:
            raise ValueError(f"must have at most {_MAX_LENGTH} characters")
        try:
            super().__init__(source)
        except RecursionError:
            raise ValueError("is nested too deeply") from None
        except ValueError as error:
            raise ValueError(
                f"{error}. In a filter, text is 'quoted' and a number is in `backticks`"
            ) from None
        self._copies = math.prod(map(_copies, nodes_of(self._tree)))
        if (
            self._copies > _MAX_COPIES
            or sum(node["type"] in _PASSES for node in nodes_of(self._tree)) > _MAX_PASSES
        ):
            raise ValueError(_TOO_COSTLY)

    def run(self, value: Json) -> Json:
        self._interpreter = _Metered(_MAX_COST // self._copies)
        try:
            return self.select(value)
        except _Spent:
            raise ValueError(_TOO_COSTLY) from None


class _Spent(Exception):
    pass


class _Metered(Interpreter):
    """A step costs what it can add to the answer: a literal or a key, once for each row, soon adds up."""

    def __init__(self, allowance: int) -> None:
        super().__init__()
        self._left = allowance

    def visit(self, node: Any, *arguments: Any, **options: Any) -> Json:
        self._left -= _STEP + (len(dump_json(node["value"])) if node["type"] in _WRITTEN else 0)
        if self._left < 0:
            raise _Spent
        return super().visit(node, *arguments, **options)


def _copies(node: dict[str, Any]) -> int:
    """How many times over this step can hold what it is given."""
    if node["type"] == "function_expression" and node["value"] == "join":
        if node["children"] and (
            node["children"][0]["type"] != "literal" or len(str(node["children"][0]["value"])) > 8
        ):
            raise ValueError("join() takes a literal separator of at most 8 characters here")
        return 2
    if node["type"] == "function_expression" and node["value"] == "to_string":
        return 2
    if node["type"] not in _GATHERING:
        return 1
    paths = [_path(child) for child in node["children"]]
    counts = Counter(paths)
    return max(
        (sum(n for other, n in counts.items() if path[: len(other)] == other) for path in paths), default=1
    )


def _path(node: dict[str, Any]) -> tuple[Json, ...]:
    """The fields that lead to all that this expression can hold."""
    match node["type"]:
        case "field":
            return (node["value"],)
        case "subexpression":
            plain = takewhile(lambda child: child["type"] == "field", node["children"])
            return tuple(child["value"] for child in plain) or _path(node["children"][0])
        case "function_expression" if node["value"] in _TO_A_NUMBER:
            return (id(node),)
        case "key_val_pair" | "index_expression" | "projection" | "filter_projection" | "flatten" | "pipe":
            return _path(node["children"][0])
    return ()
