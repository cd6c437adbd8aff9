"""A request's body in each format, and its query."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote_plus

import aiohttp

from reach_server.adapters.http.xml import write_xml
from reach_server.model.allowance import Allowance
from reach_server.model.limits import MAX_PARTS
from reach_server.model.values import Json, as_text, dump_json

_MEDIA_TYPE = re.compile(r"[\w.+-]+/[ -~]+", re.ASCII)


def encode_pairs(groups: Iterable[dict[str, Json]], escape: Callable[[str], str], room: Allowance) -> str:
    pairs = []
    for fields in groups:
        for name, value in _each(fields):
            pairs.append(f"{escape(name)}={escape(as_text(value))}")
            room.spend(len(pairs[-1]) + 1)
    return "&".join(pairs)


async def encode_body(kind: str, value: Json, room: Allowance) -> tuple[bytes, str]:
    """The bytes and their content type. Raises `ValueError` for what the format cannot hold."""
    match kind:
        case "json":
            body = dump_json(value)
            room.spend(len(body))
            return body, "application/json"
        case "xml":
            return write_xml(value, room), "text/xml; charset=utf-8"
        case "form":
            return encode_pairs([value], quote_plus, room).encode(), "application/x-www-form-urlencoded"
    form = aiohttp.FormData(default_to_multipart=True)
    parts = Allowance(MAX_PARTS, "parts in a multipart body")
    for name, item in _each(value):
        parts.spend(1)
        room.spend(len(quote_plus(name)) + len(as_text(item).encode()))
        _check_name(name)
        if isinstance(item, dict) and "filename" in item and ("text" in item or "base64" in item):
            _add_file(form, name, item)
        else:
            form.add_field(name, as_text(item))
    payload = form()
    return await payload.as_bytes(), payload.content_type


def _each(fields: dict[str, Json]) -> Iterator[tuple[str, Json]]:
    """A list repeats its name, and a null is left out."""
    for name, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield name, item


def _add_file(form: aiohttp.FormData, name: str, file: dict[str, Json]) -> None:
    media_type = as_text(file.get("content_type", "application/octet-stream"))
    if not _MEDIA_TYPE.fullmatch(media_type):
        raise ValueError("a file's content_type must be a media type, such as text/csv")
    try:
        content = (
            as_text(file["text"]).encode() if "text" in file else _decode_base64(as_text(file["base64"]))
        )
    except ValueError:
        raise ValueError("a file's base64 is not valid") from None
    form.add_field(name, content, filename=_check_name(as_text(file["filename"])), content_type=media_type)


def _check_name(name: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", name):
        raise ValueError("the name of a field or a file cannot hold a line break or control character")
    return name


def _decode_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)
