"""The settings of an HTTP provider and of its nodes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, model_validator

from reach_server.adapters.http.address import Address, HeaderName
from reach_server.adapters.http.credentials import Auth
from reach_server.adapters.http.tls import Tls
from reach_server.adapters.http.xml import check_xml_template
from reach_server.expressions.selector import SelectorSetting
from reach_server.expressions.template import Template, TemplateSetting, TextTemplate
from reach_server.model.settings import LowerCase, Settings, Text, UpperCase, scope_of
from reach_server.model.values import as_text


class HttpProvider(Settings):
    url: Address
    auth: Auth | None = None
    tls: Tls | None = None
    idempotency_header: HeaderName | None = None


Meaning = Literal[
    "OK",
    "INVALID_ARGUMENTS",
    "NOT_FOUND",
    "PERMISSION_DENIED",
    "PROVIDER_REJECTED",
    "RATE_LIMITED",
    "PROVIDER_FAILED",
    "TIMEOUT",
    "OUTCOME_UNKNOWN",
]


class ErrorMap(Settings):
    code: SelectorSetting | None = None
    message: SelectorSetting | None = None
    map: dict[str, Annotated[Meaning, UpperCase]] = Field(default_factory=dict)


def _path(text: Any, info: ValidationInfo) -> str:
    if not isinstance(text, str) or not text.startswith("/") or "#" in text:
        raise ValueError("expected a path that starts with / and has no #, such as /orders/{id}")
    for piece in re.split(r"[/?&=]", text):
        for placeholder in TextTemplate(piece).placeholders:
            scope_of(info).require("argument", placeholder[0])
    return text


def _header_value(template: Template) -> Template:
    if isinstance(template.source, dict):
        raise ValueError('expected text. Put a placeholder in quotes: "{name}"')
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", as_text(template.source)):
        raise ValueError("a header cannot hold a line break")
    return template


class HttpNode(Settings):
    method: Annotated[Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"], UpperCase] = "GET"
    path: Annotated[str, PlainValidator(_path)] = ""
    query: dict[Text, TemplateSetting] = Field(default_factory=dict)
    headers: dict[HeaderName, Annotated[TemplateSetting, AfterValidator(_header_value)]] = Field(
        default_factory=dict
    )
    format: Annotated[Literal["json", "form", "multipart", "xml"], LowerCase] = "json"
    body: TemplateSetting | None = None
    camel_case: bool = False
    select: SelectorSetting | None = None
    errors: ErrorMap = ErrorMap()

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if self.body and self.format == "xml":
            check_xml_template(self.body.source)
        elif self.body and self.format != "json" and not isinstance(self.body.source, dict):
            raise ValueError(f"a {self.format} body is a map from each field to its value")
        return self
