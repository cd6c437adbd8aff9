"""The short form of a schema: a map from each field to its type, or to its rules."""

from reach_server.model.values import Json


def expand(fields: dict[str, Json]) -> dict[str, Json]:
    """The form lists every field, so any other is a mismatch."""
    return {"type": "object", **_expand_field({"properties": fields}), "additionalProperties": False}


def _expand_field(field: Json) -> Json:
    if isinstance(field, str):
        return {"type": field}
    if not isinstance(field, dict):
        return field
    schema = {key: value for key, value in field.items() if key != "required" or type(value) is not bool}
    if "items" in schema:
        schema["items"] = _expand_field(schema["items"])
    if isinstance(inner := schema.get("properties"), dict):
        schema["properties"] = {name: _expand_field(rules) for name, rules in inner.items()}
        marked = [
            name for name, rules in inner.items() if isinstance(rules, dict) and rules.get("required") is True
        ]
        if marked and isinstance(listed := schema.get("required", []), list):
            schema["required"] = list(dict.fromkeys(listed + marked))
    return schema
