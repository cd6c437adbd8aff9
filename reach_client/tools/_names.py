"""Names that every vendor accepts. Each depends on one capability's name alone, so it never changes."""

import hashlib
import re

OWN_PREFIX = "reach_"
MAX_LENGTH = 64

# With no two separators in a row, `__` can only stand for a dot, and `___` only marks a digest.
_ORDINARY = re.compile(r"[A-Za-z][A-Za-z0-9]*([._-][A-Za-z0-9]+)*")


def alias(capability: str) -> str:
    readable = capability.replace(".", "__")
    if (
        _ORDINARY.fullmatch(capability)
        and len(readable) <= MAX_LENGTH
        and not capability.startswith(OWN_PREFIX)
    ):
        return readable
    suffix = "___" + hashlib.sha256(capability.encode()).hexdigest()[:12]
    stem = "_".join(re.findall(r"[A-Za-z0-9]+", capability))
    if not stem[:1].isalpha():
        stem = f"tool_{stem}"
    return stem[: MAX_LENGTH - len(suffix)].rstrip("_") + suffix
