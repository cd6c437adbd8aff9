"""URLs and header names in the configuration."""

import re
from typing import Annotated

from pydantic import AfterValidator
from yarl import URL

from reach_server.model.settings import compiled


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


Address = Annotated[URL, compiled(_address)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
