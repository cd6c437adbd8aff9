"""A response's body, as a value."""

from email.message import EmailMessage
from functools import lru_cache
from typing import NamedTuple

from reach_server.adapters.http.transport import Response
from reach_server.adapters.http.xml import read_xml
from reach_server.model.values import Json, parse_json

_HTML = "it is an HTML page, not data"


class Document(NamedTuple):
    value: Json = None
    xml: bool = False


def read_document(response: Response, expect_xml: bool) -> Document:
    """Raises `ValueError`, with words that complete "The reply could not be read: ..."."""
    if not response.body or response.body.isspace():
        return Document()
    media_type, charset = _content_type(response.headers.get("Content-Type", "text/plain"))
    try:
        if media_type.endswith("xml") or (expect_xml and not media_type.endswith("json")):
            return _read_xml(response.body, charset)
        return Document(_read_text(response.body.decode(charset or "utf-8"), media_type))
    except LookupError:
        raise ValueError("its charset is unknown") from None
    except UnicodeError:
        raise ValueError(f"it is not {charset or 'UTF-8'} text") from None
    except ValueError:
        # Old servers label JSON and XML as HTML, so the label counts only once parsing has failed.
        if media_type == "text/html":
            raise ValueError(_HTML) from None
        raise


def _read_xml(body: bytes, charset: str | None) -> Document:
    document = read_xml(body, charset)
    if next(iter(document)).lower() == "html":
        raise ValueError(_HTML)
    return Document(document, xml=True)


def _read_text(text: str, media_type: str) -> Json:
    try:
        return parse_json(text)
    except ValueError:
        start = text.lstrip("\ufeff \t\r\n")[:15].lower()
        if start.startswith(("<!doctype html", "<html")):
            raise ValueError(_HTML) from None
        if not media_type.startswith("text/") or media_type == "text/html" or start.startswith(("{", "[")):
            raise
        return text.removeprefix("\ufeff")


@lru_cache(maxsize=64)
def _content_type(header: str) -> tuple[str, str | None]:
    message = EmailMessage()
    message["Content-Type"] = header
    return message.get_content_type(), message.get_content_charset()
