"""JMESPath from a model. The language has no loops, but a short expression can double a value often."""

from collections import Counter
from itertools import takewhile
from typing import Any

from reach_server.expressions.selector import Selector, nodes_of
from reach_server.model.values import Json

_MAX_LENGTH = 500
_MAX_COPIES = 8
_MAX_PASSES = 12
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
        nodes, copies = list(nodes_of(self._tree)), 1
        for node in nodes:
            copies *= _copies(node)
        if copies > _MAX_COPIES or sum(node["type"] in _PASSES for node in nodes) > _MAX_PASSES:
            raise ValueError("would copy or walk the result too many times. Ask in smaller steps")


def _copies(node: dict[str, Any]) -> int:
    """How many times over this step can hold what it is given."""
    if node["type"] == "function_expression" and node["value"] == "join":
        if node["children"] and (
            node["children"][0]["type"] != "literal" or len(str(node["children"][0]["value"])) > 8
        ):
            raise ValueError("join() takes a literal separator of at most 8 characters here")
        return 4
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
