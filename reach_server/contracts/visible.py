"""A schema without the fields that its reader must not know of."""

from collections.abc import Iterable, Iterator

from reach_server.contracts.keywords import CONSEQUENCES, REPAIR_KEYWORDS, subschemas
from reach_server.contracts.shape import Shape
from reach_server.expressions.fields import field_name, replace
from reach_server.model.values import Field, Fields, Json, dump_json, parse_json


def without(schema: Json, fields: Fields) -> Json:
    # Through JSON, because a YAML alias makes two places share one object.
    schema = parse_json(dump_json(schema).decode())
    root = Shape.of(schema)
    places = [place for field in fields if field for place in _places(root, field, set())]
    for holder, field in places:
        _remove_from_samples(holder, field)
        if len(field) == 1:
            _undeclare(holder, field[0])
    return {} if () in fields else schema


def published(schema: Json, hidden: Fields = frozenset()) -> str:
    """As Discover shows it: plain JSON Schema, without Reach's own keywords."""
    schema = without(schema, hidden)
    for _, subschema in list(subschemas(schema)):
        for keyword in REPAIR_KEYWORDS:
            subschema.pop(keyword, None)
    return dump_json(schema).decode()


def _places(shape: Shape, field: Field, seen: set[tuple[Shape, Field]]) -> Iterator[tuple[Json, Field]]:
    """Each schema on the way to the field, with what is left of the field there."""
    if (shape, field) in seen:
        return
    seen.add((shape, field))
    # Not `if` or `not`: taking a field out of a test would turn the test around.
    shape = shape.joined_with("anyOf", "oneOf", *CONSEQUENCES)
    yield from ((holder, field) for holder in shape.schemas())
    yield from _places(shape.child(0), field, seen)
    if field[1:]:
        for name in {field[0], *shape.properties}:
            if _is_named(name, field[0]):
                yield from _places(shape.child(name), field[1:], seen)


def _is_named(name: str, step: str) -> bool:
    return step == "*" or field_name(name) == field_name(step)


def _undeclare(holder: dict[str, Json], step: str) -> None:
    def others(names: Iterable[str]) -> list[str]:
        return [name for name in names if not _is_named(name, step)]

    if "required" in holder:
        holder["required"] = others(holder["required"])
    for keyword in holder.keys() & {"properties", "dependentRequired", "dependentSchemas", "dependencies"}:
        kept = {name: holder[keyword][name] for name in others(holder[keyword])}
        holder[keyword] = {
            name: others(rule) if isinstance(rule, list) else rule for name, rule in kept.items()
        }


def _remove_from_samples(holder: dict[str, Json], field: Field) -> None:
    for keyword in holder.keys() & {"examples", "example", "default"}:
        holder[keyword] = replace(holder[keyword], frozenset({field}))
