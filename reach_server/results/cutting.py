"""Cuts a value down to a number of bytes. It keeps its shape, stays JSON, and says what it left out."""

from collections.abc import Iterable
from itertools import islice
from random import Random
from typing import NamedTuple

from reach_server.expressions import fields
from reach_server.model.values import Fields, Json, Path, dump_json, shorten

_USEFUL = 160
"""A large member gets these bytes or is left out: a few members are better than stumps of them all."""
_EMPTY = len("[]")
_ELLIPSIS = "…"


def size_of(value: Json) -> int:
    return len(dump_json(value))


def start_of(text: str, room: int) -> str:
    start = text[: max(room, 0)]
    while start and (size := size_of(start)) > room:
        start = start[: min(len(start) - 1, len(start) * room // size)]
    return start


class _Member(NamedTuple):
    name: str
    size: int
    least: int
    is_core: bool

    @property
    def label(self) -> int:
        return size_of(self.name) + len(":,")


class Cut:
    def __init__(self, core: Fields = frozenset(), sample: Random | None = None) -> None:
        self.losses: dict[Path, str] = {}
        self._core = core
        self._sample = sample

    def to(self, room: int, value: Json, path: Path = ()) -> Json:
        """`room` is at least 2."""
        if size_of(value) <= room:
            return value
        match value:
            case list():
                return self._rows(room, value, path)
            case dict():
                return self._members(room, value, path)
            case str():
                return self._text(room, value, path)
        self.losses[path] = "left out"
        return ""

    def _rows(self, room: int, rows: list[Json], path: Path) -> list[Json]:
        """Whole rows, so that none misleads by what it lacks. Only if none fits is one cut."""
        order: Iterable[int] = range(len(rows))
        if self._sample:
            order = self._sample.sample(range(len(rows)), min(len(rows), room // 2))
        taken, left = [], room - 1
        for index in order:
            if (left := left - size_of(rows[index]) - 1) < 0:
                break
            taken.append(index)
        cut_one = not taken and room >= 2 * _EMPTY
        if (shown := len(taken) + cut_one) < len(rows):
            which = "a sample of" if self._sample and taken else "the first"
            self.losses[path] = f"{which} {shown} of {len(rows)} items"
        if cut_one:
            return [self.to(room - _EMPTY, rows[0], (*path, 0))]
        return [rows[index] for index in sorted(taken)]

    def _members(self, room: int, value: dict[str, Json], path: Path) -> dict[str, Json]:
        """Core members take what they need. The rest share equally, and small ones pass their change on."""
        useful, sizes = (
            max(min(_USEFUL, room // 3), _EMPTY),
            {name: size_of(value[name]) for name in self._candidates(room, value, path)},
        )
        chosen = _choose(
            room,
            [
                _Member(name, size, min(size, useful), self._is_core(path, name))
                for name, size in sizes.items()
            ],
        )
        left = room - 1 - sum(member.label for member in chosen)
        owed, cores, kept = sum(member.least for member in chosen), sum(one.is_core for one in chosen), {}
        for done, member in enumerate(sorted(chosen, key=lambda one: (not one.is_core, one.size))):
            waiting = len(chosen) - done
            share = member.least + (left - owed) // (cores or waiting)
            share = max(min(share, left - _EMPTY * (waiting - 1)), _EMPTY)
            kept[member.name] = self.to(share, value[member.name], (*path, member.name))
            left, owed, cores = left - size_of(kept[member.name]), owed - member.least, cores - member.is_core
        if missing := [name for name in value if name not in kept]:
            names = shorten(", ".join(shorten(name, 40) for name in missing[:20]), 200)
            self.losses[path] = f"{len(missing)} of {len(value)} fields left out ({names})"
        return {name: kept[name] for name in value if name in kept}

    def _candidates(self, room: int, value: dict[str, Json], path: Path) -> list[str]:
        """Of a million members, only so many could ever be shown."""
        cores = (
            [name for name in islice(value, room, None) if self._is_core(path, name)] if self._core else []
        )
        return [*islice(value, room), *cores[:room]]

    def _is_core(self, path: Path, name: str) -> bool:
        return bool(self._core) and fields.touches(self._core, (*path, name))

    def _text(self, room: int, text: str, path: Path) -> str:
        start = start_of(text, room - len(_ELLIPSIS.encode()))
        self.losses[path] = f"the first {len(start)} of {len(text)} characters"
        return start and start + _ELLIPSIS


def _choose(room: int, members: list[_Member]) -> list[_Member]:
    """Core members, then small ones, then large ones. Even a huge core leaves the others a tenth."""
    chosen: list[_Member] = []
    left = room - 1
    for member in members:
        if member.is_core and member.label + _EMPTY <= left:
            chosen.append(member)
            left -= member.label + _EMPTY
    left = max(left - sum(member.size - _EMPTY for member in chosen), min(left, room // 10))
    for member in sorted((one for one in members if not one.is_core), key=lambda one: one.size > one.least):
        if member.label + (member.least if chosen else _EMPTY) <= left:
            chosen.append(member)
            left -= member.label + member.least
    return chosen
