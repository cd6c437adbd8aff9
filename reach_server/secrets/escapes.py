"""Text as it reads once its escapes are undone, with the way back to where each character stood."""

import html
import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from urllib.parse import unquote_plus

_PERCENT = r"(?i:%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3})"
_BACKSLASH = r'\\(?:["\\/bfnrt]|u(?:(?i:d[89ab][0-9a-f]{2})\\u)?(?i:[0-9a-f]{4}))'
_ENTITY = r"&(?:[A-Za-z]{2,8}|#[0-9]{1,7}|#[xX][0-9A-Fa-f]{1,6});"
# Each kind alone, since a secret may itself hold what looks like another kind; then all, for a URL in JSON.
_KINDS = [
    re.compile(kind)
    for kind in (_PERCENT, rf"{_PERCENT}|\+", _BACKSLASH, _ENTITY, f"{_PERCENT}|{_BACKSLASH}|{_ENTITY}")
]
_ANY_ESCAPE = re.compile(r"[%+\\&]")


class Reading:
    def __init__(self, original: str, escape: re.Pattern[str] | None = None) -> None:
        self.text = escape.sub(_character, original) if escape else original
        self._escapes = escape.finditer(original) if escape else iter(())
        self._places: list[int] = []
        self._shifts = [0]

    def original_index(self, index: int) -> int:
        for escape in self._escapes:  # on first use only, as most texts hold no secret
            self._places.append(escape.start() - self._shifts[-1])
            self._shifts.append(self._shifts[-1] + len(escape[0]) - 1)
        return index + self._shifts[bisect_left(self._places, index)]


def readings(text: str) -> Iterator[Reading]:
    yield Reading(text)
    if _ANY_ESCAPE.search(text):
        yield from (Reading(text, kind) for kind in _KINDS if kind.search(text))


def _character(match: re.Match[str]) -> str:
    """Always exactly one, which `original_index` counts on."""
    escape = match[0]
    if escape[0] == "\\":
        return str(json.loads(f'"{escape}"')[0])
    return (html.unescape(escape) if escape[0] == "&" else unquote_plus(escape))[:1] or "?"
