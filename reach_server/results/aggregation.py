"""Replaces a table by one row for each group of its rows."""

from collections.abc import Iterator
from decimal import Context
from typing import NamedTuple

from reach_server.expressions.template import ABSENT, look_up
from reach_server.model.limits import MAX_DIGITS
from reach_server.model.values import Json, Path, as_text, dump_json, exact_number

_exact = Context(prec=MAX_DIGITS)


class Aggregated(NamedTuple):
    value: Json
    path: Path
    words: str


def aggregate(value: Json, group_by: tuple[str, ...], summed: tuple[str, ...]) -> Aggregated | None:
    """The table is the longest array whose rows have one of the fields. `None` if there is none."""
    path, rows = max(_tables(value, (), group_by), key=lambda table: len(table[1]), default=((), []))
    if not rows:
        return None
    groups: dict[bytes, dict[str, Json]] = {}
    for row in rows:
        keys = {name: _field(row, name) for name in group_by}
        group = groups.setdefault(
            dump_json(keys), keys | {"$count": 0} | {f"$sum {name}": 0 for name in summed}
        )
        group["$count"] += 1
        for name in summed:
            group[f"$sum {name}"] = _plus(group[f"$sum {name}"], _field(row, name))
    largest_first = sorted(groups.values(), key=lambda group: -group["$count"])
    condition = " && ".join(_equals(name, largest_first[0][name]) for name in group_by)
    drill_down = f"For one group's items, select {_quoted(path)}[?{condition}]"
    words = f"{len(rows)} items, as {len(groups)} groups. {drill_down}"
    return Aggregated(_replaced(value, path, largest_first), path, words)


def _plus(total: Json, value: Json) -> Json:
    """Money often comes as text. With anything else in it, a sum would be false, so there is none."""
    if value is None or total is None:
        return total
    try:
        number = exact_number(as_text(value).strip())
    except ArithmeticError:
        return None
    return _exact.add(total, number) if number.is_finite() else None


def _tables(value: Json, path: Path, names: tuple[str, ...]) -> Iterator[tuple[Path, list[Json]]]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _tables(member, (*path, name), names)
    elif isinstance(value, list) and any(_field(row, name) is not None for row in value for name in names):
        yield path, value


def _field(row: Json, name: str) -> Json:
    return None if (found := look_up(row, tuple(name.split(".")))) is ABSENT else found


def _replaced(value: Json, path: Path, new: Json) -> Json:
    return value | {path[0]: _replaced(value[path[0]], path[1:], new)} if path else new


def _quoted(path: Path) -> str:
    return ".".join(
        step if str(step).isidentifier() and str(step).isascii() else dump_json(step).decode()
        for step in map(str, path)
    )


def _equals(name: str, value: Json) -> str:
    literal = dump_json(value).decode().replace("`", "\\`") if len(dump_json(value)) < 200 else "VALUE"
    return f"{_quoted(tuple(name.split('.')))} == `{literal}`"
