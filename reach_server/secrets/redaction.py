"""Providers quote what they were sent. This takes known values back out of what they say."""

from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from reach_server.model.values import Json, dump_json

REDACTED = "[redacted]"

# A shorter value turns up in honest data by chance, and replacing it there would corrupt a result.
_DISTINCTIVE = 8


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets if secret for form in _forms(secret)}
        self._forms = sorted(forms, key=len, reverse=True)
        self._distinctive = [form for form in self._forms if len(form) >= _DISTINCTIVE]
        self._encoded = [dump_json(form)[1:-1] for form in self._distinctive]

    def text(self, text: str) -> str:
        return _replace(text, self._forms)

    def data(self, value: Json) -> Json:
        if not self._encoded:
            return value
        encoded = dump_json(value)
        return self._walk(value) if any(form in encoded for form in self._encoded) else value

    def _walk(self, value: Json) -> Json:
        match value:
            case str():
                return _replace(value, self._distinctive)
            case list():
                return [self._walk(item) for item in value]
            case dict():
                return {self._walk(key): self._walk(item) for key, item in value.items()}
        return value


def _forms(secret: str) -> set[str]:
    if secret.isascii() and secret.isalnum():
        return {secret}
    return {
        secret,
        quote(secret, safe=""),
        quote(secret),
        quote_plus(secret),
        dump_json(secret)[1:-1].decode(),
    }


def _replace(text: str, forms: list[str]) -> str:
    for form in forms:
        text = text.replace(form, REDACTED)
    return text
