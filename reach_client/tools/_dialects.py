"""What each vendor takes as a tool's schema. One schema that it refuses fails the whole request."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from reach_client import _wire as wire
from reach_client.tools._plain_schema import Schema, noted, plain

_STRUCTURE = frozenset(
    {"type", "description", "properties", "required", "additionalProperties", "items", "anyOf"}
)
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


@dataclass(frozen=True)
class Dialect:
    rules: frozenset[str] | None = None
    """The keywords that it takes beside those of structure, if not all."""
    enum_types: tuple[type, ...] = tuple(_TYPES)
    argument_name: str = r"(?s).*"


OPENAI = Dialect()
ANTHROPIC = Dialect(argument_name=r"[A-Za-z0-9_.-]{1,64}")
GEMINI = Dialect(
    rules=frozenset({"enum", "format", "minimum", "maximum", "minItems", "maxItems"}),
    enum_types=(str, int, float),
    argument_name=r"[A-Za-z_][A-Za-z0-9_]{0,63}",
)


def rewritten(schema: Schema, dialect: Dialect) -> Schema:
    """A copy, of only the types that `json` can write."""
    copy: Schema = json.loads(_rewrite(wire.dump(schema), dialect)[0])
    return copy


def real_names(schema: Schema, dialect: Dialect) -> dict[str, str]:
    """Of the arguments that `rewritten` had to rename."""
    return _rewrite(wire.dump(schema), dialect)[1]


@lru_cache(maxsize=1024)
def _rewrite(text: bytes, dialect: Dialect) -> tuple[str, dict[str, str]]:
    root = _in_dialect(plain(json.loads(text)), dialect)
    safe = {name: _safe(name) for name in root["properties"] if not re.fullmatch(dialect.argument_name, name)}
    root["properties"] = {
        safe.get(name, name): noted(one, f"Stands for `{name}`.") if name in safe else one
        for name, one in root["properties"].items()
    }
    if "required" in root:
        root["required"] = [safe.get(name, name) for name in root["required"]]
    return json.dumps(root), {new: name for name, new in safe.items()}


def _in_dialect(schema: Schema, dialect: Dialect) -> Schema:
    """A rule that the vendor has no keyword for is given to the model in words."""
    schema = _completed(schema)
    kept = {keyword: value for keyword, value in schema.items() if _takes(dialect, keyword, value)}
    for keyword in ("items", "additionalProperties"):
        if isinstance(kept.get(keyword), dict):
            kept[keyword] = _in_dialect(kept[keyword], dialect)
    if "properties" in kept:
        kept["properties"] = {name: _in_dialect(one, dialect) for name, one in kept["properties"].items()}
    if "anyOf" in kept:
        kept["anyOf"] = [_in_dialect(one, dialect) for one in kept["anyOf"]]
    rules = [f"{key}: {json.dumps(schema[key], ensure_ascii=False)}" for key in schema if key not in kept]
    return noted(kept, f"({', '.join(rules)})") if rules else kept


def _completed(schema: Schema) -> Schema:
    """With what JSON Schema leaves implied, and vendors want said."""
    schema = dict(schema)
    types = {_TYPES.get(type(value)) for value in schema.get("enum", ())}
    if len(types) == 1 and None not in types:
        schema.setdefault("type", types.pop())
    if "array" in schema.get("type", ()):
        schema.setdefault("items", {})
    if "object" in schema.get("type", ()) and "properties" not in schema:
        schema.setdefault("additionalProperties", True)  # Or an empty `properties` reads as "takes nothing".
    if "object" in schema.get("type", ()) or "required" in schema:
        declared, others = schema.get("properties", {}), schema.get("additionalProperties")
        undeclared = [name for name in schema.get("required", ()) if name not in declared]
        schema["properties"] = declared | dict.fromkeys(
            undeclared, others if isinstance(others, dict) else {}
        )
    return schema


def _takes(dialect: Dialect, keyword: str, value: Any) -> bool:
    if keyword in _STRUCTURE:
        return True
    if keyword == "enum" and not (value and all(type(one) in dialect.enum_types for one in value)):
        return False
    try:
        json.dumps(value, allow_nan=False)  # 1e999 has been read as infinity.
        if keyword == "pattern":  # OpenAI refuses one that Python cannot compile, such as `\p{L}`.
            re.compile(value)
    except (ValueError, re.error):
        return False
    return dialect.rules is None or keyword in dialect.rules


def _safe(name: str) -> str:
    stem = "_".join(re.findall(r"[A-Za-z0-9]+", name))[:48]
    return f"{stem if stem[:1].isalpha() else f'arg{stem}'}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
