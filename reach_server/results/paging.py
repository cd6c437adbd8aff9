"""One page of a selection."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from reach_server.model.budget import bytes_in
from reach_server.model.call import Notice
from reach_server.model.errors import Problem, invalid_arguments
from reach_server.model.limits import MAX_MESSAGE_BYTES
from reach_server.model.values import Json, dump_json, parse_json
from reach_server.results.cutting import start_of
from reach_server.results.trimming import trim

_TOKENS_IN_A_MESSAGE = MAX_MESSAGE_BYTES // bytes_in(1)


class Paging(NamedTuple):
    size: int
    token: str
    max_tokens: int | None
    as_fragments: bool

    @property
    def start(self) -> int:
        if not re.fullmatch(r"([0-9]{1,12})?", self.token):
            raise invalid_arguments(Problem(("page_token",), "is not one that ReadResult gave"))
        return int(self.token or 0)


class Page(NamedTuple):
    text: bytes
    next_token: str = ""
    is_fragment: bool = False
    total_items: int | None = None
    notices: Sequence[Notice] = ()


class Selection:
    """Its value and its text are each made only when a page needs them."""

    def __init__(self, value: Json = None, *, text: bytes | None = None) -> None:
        if text is None:
            self.value = value
        else:
            self.text = text

    @cached_property
    def value(self) -> Json:
        return parse_json(self.text.decode())

    @cached_property
    def text(self) -> bytes:
        return dump_json(self.value)

    @cached_property
    def _has_a_huge_item(self) -> bool:
        return len(self.text) > MAX_MESSAGE_BYTES and any(
            len(dump_json(item)) + 2 > MAX_MESSAGE_BYTES for item in self.value
        )

    def page(self, paging: Paging) -> Page:
        is_array = isinstance(self.value, list) if "value" in vars(self) else self.text.startswith(b"[")
        if paging.max_tokens:
            tokens = min(paging.max_tokens, _TOKENS_IN_A_MESSAGE)
            if is_array:
                return self._items(paging, tokens)
            if isinstance(self.value, str):
                return self._characters(paging.start, tokens)
            trimmed = trim(self.value, tokens)
            return Page(dump_json(trimmed.value), notices=trimmed.briefly)
        if is_array and not paging.as_fragments and not self._has_a_huge_item:
            return self._items(paging, _TOKENS_IN_A_MESSAGE)
        return (
            self._fragment(paging.start)
            if paging.as_fragments or len(self.text) > MAX_MESSAGE_BYTES
            else Page(self.text)
        )

    def _items(self, paging: Paging, tokens: int) -> Page:
        rows, start, left = self.value, paging.start, bytes_in(tokens) - 1
        end, last = start, min(len(rows), start + paging.size) if paging.size > 0 else len(rows)
        while end < last and (left := left - len(dump_json(rows[end])) - 1) >= 0:
            end += 1
        # An item that does not fit alone is trimmed, or no page could get past it.
        end = max(end, start + 1)
        trimmed = trim(rows[start:end], tokens)
        notices = [replace(one, path=(start, *one.path[1:])) if one.path else one for one in trimmed.briefly]
        return Page(
            dump_json(trimmed.value),
            str(end) if end < len(rows) else "",
            total_items=len(rows),
            notices=notices,
        )

    def _characters(self, start: int, tokens: int) -> Page:
        piece = (
            start_of(self.value[start : start + bytes_in(tokens)], bytes_in(tokens))
            or self.value[start : start + 1]
        )
        end = start + len(piece)
        return Page(dump_json(piece), str(end) if end < len(self.value) else "")

    def _fragment(self, start: int) -> Page:
        text = self.text[start : start + MAX_MESSAGE_BYTES].decode(errors="ignore").encode()
        end = start + len(text)
        return Page(text, str(end) if text and end < len(self.text) else "", is_fragment=True)
