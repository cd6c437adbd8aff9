"""The steps of `normalize`, which a schema declares to put a text argument into shape."""

from collections.abc import Callable

import re2

from reach_server.model.allowance import Allowance
from reach_server.model.values import Json, as_text

Normalizer = Callable[[str, Allowance], str]

_PLAIN: dict[str, Callable[[str], str]] = {"trim": str.strip, "upper": str.upper, "lower": str.lower}
_USAGE = "expected a list of steps: trim, upper, lower, {pad: WIDTH} or {replace: REGEX, with: TEXT}"


def compile_normalizers(steps: Json) -> list[Normalizer]:
    if not isinstance(steps, list):
        raise ValueError(_USAGE)
    return [_compile(step) for step in steps]


def _compile(step: Json) -> Normalizer:
    match step:
        case str() if step in _PLAIN:
            return lambda text, _: _PLAIN[step](text)
        case {"pad": int(width), **rest} if rest.keys() <= {"with"}:
            fill = as_text(rest.get("with", "0"))
            if len(fill) != 1:
                raise ValueError("pad takes one character to fill with")
            # Padding nothing would make up a value.
            return lambda text, _: text and text.rjust(width, fill)
        case {"replace": str(pattern), "with": replacement} if len(step) == 2:
            return _replacer(pattern, as_text(replacement))
    raise ValueError(_USAGE)


def _replacer(pattern: str, replacement: str) -> Normalizer:
    # RE2 never backtracks, so no argument can make a pattern slow.
    options = re2.Options()
    options.log_errors = False
    try:
        regex = re2.compile(pattern, options)
        always = re2.compile(f"(?:{pattern})|", options)
    except re2.error as error:
        raise ValueError(f"not a valid RE2 pattern: {error.args[0].decode()}") from None
    try:
        always.sub(replacement, "")
    except (IndexError, ValueError):
        raise ValueError("`with` names a group that the pattern lacks. Groups are \\1, \\2, ...") from None

    def replace(text: str, replacements: Allowance) -> str:
        # Each search is a slow trip through Python, and so is the last one, which finds nothing.
        replaced, count = regex.subn(replacement, text, replacements.left + 1)
        replacements.spend(count or 1)
        return str(replaced)

    return replace
