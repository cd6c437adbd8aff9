"""Names that the model must not use, in any form that a provider might read as one of them."""

import re
from collections.abc import Iterable
from itertools import accumulate

from reach_server.model.values import loose_name

_PREFIX = re.compile(r"@?(?:[^:.\[]*:)?")
_SEPARATOR = re.compile(r"[.\[\]\s]+")
_MAX_PIECES = 16


class ReservedNames:
    """`user_id` also reserves `@userId`, `x:user_id`, `user_id[]`, `user_id.a`, and PHP's `user.id`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {"".join(_pieces(name)) for name in names}

    def __contains__(self, name: str) -> bool:
        return not self._names.isdisjoint(accumulate(_pieces(name)))


def _pieces(name: str) -> list[str]:
    return _SEPARATOR.split(loose_name(_PREFIX.sub("", name, count=1)), maxsplit=_MAX_PIECES)
