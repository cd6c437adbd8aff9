"""URLs, methods and header names in the configuration."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PlainValidator
from yarl import URL

from reach_server.expressions.template import TextTemplate
from reach_server.model.settings import UpperCase, compiled


def _address(text: str) -> URL:
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("expected a URL such as https://api.example.com/v1")
    if url.user or url.password or url.query_string or url.fragment:
        raise ValueError("a URL here has no user, password or query. Use `auth`, or a node's `query`")
    return url


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("not a valid header name")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ValueError("the gateway sets this header itself")
    return name


def _path(text: Any) -> str:
    if not isinstance(text, str) or not text.startswith("/") or "#" in text:
        raise ValueError("expected a path that starts with / and has no #, such as /orders/{id}")
    placeholders_in(text)
    return text


def placeholders_in(path: str) -> set[str]:
    return {name for piece in re.split(r"[/?&=]", path) for name, *_ in TextTemplate(piece).placeholders}


Method = Annotated[Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"], UpperCase]
UrlPath = Annotated[str, PlainValidator(_path)]
Address = Annotated[URL, compiled(_address)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
