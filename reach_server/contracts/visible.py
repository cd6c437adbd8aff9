"""A schema without the fields that its reader must not know of."""

from reach_server.contracts.keywords import REPAIR_KEYWORDS, subschemas
from reach_server.contracts.shape import Shape
from reach_server.expressions.fields import field_name
from reach_server.model.values import Field, Fields, Json, dump_json, parse_json


def without(schema: Json, fields: Fields) -> Json:
    # Through JSON, because a YAML alias makes two places share one object.
    schema = parse_json(dump_json(schema).decode())
    doomed = [pair for field in fields if field for pair in _declarations(Shape.of(schema), field, set())]
    for holder, name in doomed:
        holder.get("properties", {}).pop(name, None)
        if "required" in holder:
            holder["required"] = [other for other in holder["required"] if other != name]
    return {} if () in fields else schema


def published(schema: Json, hidden: Fields = frozenset()) -> str:
    """As Discover shows it: plain JSON Schema, without Reach's own keywords."""
    schema = without(schema, hidden)
    for _, subschema in list(subschemas(schema)):
        for keyword in REPAIR_KEYWORDS:
            subschema.pop(keyword, None)
    return dump_json(schema).decode()


def _declarations(shape: Shape, field: Field, seen: set[tuple[Shape, Field]]) -> list[tuple[Json, str]]:
    if (shape, field) in seen:
        return []
    seen.add((shape, field))
    found = []
    for option in shape.alternatives():
        found += _declarations(option.child(0), field, seen)
        for name in {*option.properties, *option.required}:
            if field[0] != "*" and field_name(name) != field_name(field[0]):
                continue
            if field[1:]:
                found += _declarations(option.child(name), field[1:], seen)
            else:
                found += [(holder, name) for holder in option.schemas()]
    return found
