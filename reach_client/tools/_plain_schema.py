"""A JSON Schema without references, `allOf`, `oneOf`, tuples or conditions, and with no union at its root.

What cannot be said that way is left out, which makes it looser. The gateway enforces the original.
"""

from contextlib import suppress
from functools import reduce
from typing import Any

from reach_client.tools._arguments import resolve

Schema = dict[str, Any]

# fmt: off
_COPIED = (
    "type", "description", "enum", "default", "examples", "format", "pattern", "minLength", "maxLength",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minItems", "maxItems", "uniqueItems", "required", "minProperties", "maxProperties",
)
# fmt: on
_OF_AN_OBJECT = "description", "properties", "required", "additionalProperties"
_MAX_BRANCHES = 32
_MAX_INLINED = 500
"""Subschemas. A few references to one another can stand for millions."""


class _TooLarge(Exception):
    pass


def plain(schema: Schema) -> Schema:
    for depth in (8, 5, 4, 3, 2, 1):
        with suppress(_TooLarge):
            return _one_object(_Inliner(schema, depth).plain(schema, ("#",)))
    return _one_object(_Inliner(schema, 0).plain(schema, ("#",)))


class _Inliner:
    def __init__(self, root: Schema, max_depth: int) -> None:
        self._root = root
        self._max_depth = max_depth
        self._inlined = 0

    def plain(self, schema: Any, trail: tuple[str, ...]) -> Schema:
        """`trail` holds the references that led here."""
        if not isinstance(schema, dict):
            return {}
        self._inlined += len(trail) > 1
        if self._inlined > _MAX_INLINED:
            raise _TooLarge
        own = {keyword: schema[keyword] for keyword in _COPIED if keyword in schema}
        if "const" in schema:
            own["enum"] = [schema["const"]]
        parts = [own | self._fields(schema, trail) | self._items(schema, trail)]
        if "$ref" in schema:
            parts.append(self._referenced(schema["$ref"], trail))
        parts += [self.plain(part, trail) for part in schema.get("allOf", ())]
        parts += [
            _either([self.plain(branch, trail) for branch in schema[keyword]])
            for keyword in ("anyOf", "oneOf")
            if keyword in schema
        ]
        return self._with_conditional_fields(reduce(_both, parts), schema, trail)

    def _with_conditional_fields(self, merged: Schema, schema: Schema, trail: tuple[str, ...]) -> Schema:
        """The condition is lost, but the model must still hear of the fields that it brings."""
        for consequence in (
            schema.get("then"),
            schema.get("else"),
            *schema.get("dependentSchemas", {}).values(),
        ):
            for name, field in self.plain(consequence, trail).get("properties", {}).items():
                outline = {"description": field["description"]} if "description" in field else {}
                merged = _both(merged, {"properties": {name: outline}})
        return merged

    def _fields(self, schema: Schema, trail: tuple[str, ...]) -> Schema:
        fields: Schema = {}
        if "properties" in schema:
            allowed = {name: one for name, one in schema["properties"].items() if one is not False}
            fields["properties"] = {name: self.plain(one, trail) for name, one in allowed.items()}
        if "additionalProperties" in schema and "patternProperties" not in schema:
            others = schema["additionalProperties"]
            fields["additionalProperties"] = others if isinstance(others, bool) else self.plain(others, trail)
        return fields

    def _items(self, schema: Schema, trail: tuple[str, ...]) -> Schema:
        leading, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # draft 7
            leading, rest = rest, schema.get("additionalItems", True)
        if not leading:
            return {"items": self.plain(rest, trail)} if "items" in schema else {}
        closed = rest is False or schema.get("maxItems", len(leading) + 1) <= len(leading)
        return {
            "items": _either([self.plain(one, trail) for one in (leading if closed else [*leading, rest])])
        }

    def _referenced(self, reference: str, trail: tuple[str, ...]) -> Schema:
        target = resolve(self._root, reference)
        if not isinstance(target, dict):
            return {}
        if reference not in trail and len(trail) <= self._max_depth:
            return self.plain(target, (*trail, reference))
        outline = {keyword: target[keyword] for keyword in ("type", "description") if keyword in target}
        if reference in trail:
            fields = ", ".join(target.get("properties", ()))
            return noted(outline, f"Recursive: shaped like the one around it{fields and f' ({fields})'}.")
        return outline


def noted(schema: Schema, note: str) -> Schema:
    return schema | {"description": f"{schema.get('description', '')} {note}".strip()}


def _both(one: Schema, other: Schema) -> Schema:
    """Where they differ, either rule alone is looser than the two."""
    merged = other | one
    if "properties" in one and "properties" in other:
        ours, theirs = one["properties"], other["properties"]
        merged["properties"] = {
            name: _both(ours.get(name, {}), theirs.get(name, {})) for name in ours | theirs
        }
    if 0 < len(one.get("anyOf", ())) * len(other.get("anyOf", ())) <= _MAX_BRANCHES:
        merged["anyOf"] = [_both(left, right) for left in one["anyOf"] for right in other["anyOf"]]
    if "required" in merged:
        merged["required"] = list(dict.fromkeys([*one.get("required", ()), *other.get("required", ())]))
    return merged


def _either(branches: list[Schema]) -> Schema:
    distinct = list({repr(branch): branch for branch in branches}.values())
    if {} in distinct:
        return {}
    if len(distinct) == 1:
        return distinct[0]
    if all(branch.keys() <= {"type", "enum"} and "enum" in branch for branch in distinct):
        return {"enum": [value for branch in distinct for value in branch["enum"]]}
    return {"anyOf": distinct}


def _one_object(schema: Schema) -> Schema:
    """Offers the properties of every branch, and says in words which go together."""
    root: Schema = {"type": "object", "properties": {}}
    root |= {keyword: schema[keyword] for keyword in _OF_AN_OBJECT if keyword in schema}
    branches = [_one_object(one) for one in schema.get("anyOf", ()) if "object" in one.get("type", "object")]
    if not branches:
        return root
    properties = {
        name: _either([branch["properties"][name] for branch in branches if name in branch["properties"]])
        for name in dict.fromkeys(name for branch in branches for name in branch["properties"])
    }
    needs = [branch.get("required", []) for branch in branches]
    required = [name for name in needs[0] if all(name in need for need in needs)]
    forms = "; ".join(dict.fromkeys(map(_form, branches)))
    root = _both(root, {"properties": properties, "required": required})
    return noted(root, f"The arguments take one of these forms: {forms}.")


def _form(branch: Schema) -> str:
    required, properties = branch.get("required", []), branch["properties"]
    words = []
    for name in dict.fromkeys([*required, *properties]):
        values = properties.get(name, {}).get("enum", ())
        words.append(name + ("" if name in required else "?") + (f"={values[0]}" if len(values) == 1 else ""))
    return f"({', '.join(words)})"
