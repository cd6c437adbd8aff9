"""Keeps an error within a token limit. It can quote arguments, of any size and number."""

from typing import Any

from reach_client import _wire as wire
from reach_client.tools._results import BYTES_PER_TOKEN

_LEAST_ROOM = 1000  # Bytes. With fewer, an error could not say what to do.
_OTHER_FIELDS = 400
_PROBLEM_TEXT = 200


def fitted(error: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    room = max(max_tokens * BYTES_PER_TOKEN - _OTHER_FIELDS, _LEAST_ROOM)
    if _size(error) <= room:
        return error
    if not (problems := error.get("problems")):
        return error | {"message": _clipped(error["message"], room)}
    # The message lists the problems too, so it gives way to them.
    message = "The call has more problems than can be shown in full. These are the first."
    kept = []
    for problem in problems:
        short = {field: _clipped(text, _PROBLEM_TEXT) for field, text in problem.items()}
        if (room := room - _size(short) - 1) < len(message):
            break
        kept.append(short)
    return error | {"message": message, "problems": kept}


def _clipped(text: str, room: int) -> str:
    """The middle goes, since a message tends to end in what to do."""
    short, half = text, room // 2
    while _size(short) > room:
        half = half * 9 // 10
        short = f"{text[:half]}…{text[-half:]}"
    return short


def _size(value: Any) -> int:
    return len(wire.dump(value))
