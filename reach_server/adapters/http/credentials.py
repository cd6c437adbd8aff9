"""The kinds of credential, each with its settings and its way of signing a request."""

import base64
import hmac
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BeforeValidator, Field

from reach_server.adapters.http.address import Address, HeaderName
from reach_server.adapters.http.transport import Request
from reach_server.expressions.template import TextTemplate
from reach_server.model.settings import LowerCase, Settings, Text, compiled, suggest
from reach_server.model.values import loose_name
from reach_server.secrets.reference import SecretSetting, TextOrSecret, reveal


def basic_token(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode()).decode()


class Bearer(Settings):
    type: Literal["bearer"]
    token: SecretSetting

    def secrets(self) -> list[str]:
        return [self.token.reveal()]

    def sign(self, request: Request, now: float) -> None:
        request.headers["Authorization"] = f"Bearer {self.token.reveal()}"


class HeaderKey(Settings):
    type: Literal["header"]
    name: HeaderName
    key: SecretSetting

    def secrets(self) -> list[str]:
        return [self.key.reveal()]

    def sign(self, request: Request, now: float) -> None:
        request.headers[self.name] = self.key.reveal()


class QueryKey(Settings):
    type: Literal["query"]
    name: Text
    key: SecretSetting

    def secrets(self) -> list[str]:
        return [self.key.reveal()]

    def sign(self, request: Request, now: float) -> None:
        path, _, query = request.target.partition("?")
        name = quote(self.name, safe="")
        # An argument of the same name would let the model choose the credential.
        pairs = [
            pair for pair in query.split("&") if pair and loose_name(pair.split("=")[0]) != loose_name(name)
        ]
        request.target = f"{path}?" + "&".join([*pairs, f"{name}={quote(self.key.reveal(), safe='')}"])


class Basic(Settings):
    type: Literal["basic"]
    username: TextOrSecret
    password: SecretSetting

    def secrets(self) -> list[str]:
        return [self.password.reveal(), self._token()]

    def sign(self, request: Request, now: float) -> None:
        request.headers["Authorization"] = f"Basic {self._token()}"

    def _token(self) -> str:
        return basic_token(reveal(self.username), self.password.reveal())


def _signed_text(source: str) -> TextTemplate:
    template, known = TextTemplate(source), ("timestamp", "method", "path", "body")
    for name in map(".".join, template.placeholders):
        if name not in known:
            raise ValueError(f"there is no placeholder '{name}'. {suggest(name, known)}")
    return template


class Hmac(Settings):
    type: Literal["hmac"]
    secret: SecretSetting
    message: Annotated[TextTemplate, compiled(_signed_text)] = _signed_text(
        "{timestamp}\n{method}\n{path}\n{body}"
    )
    algorithm: Annotated[Literal["sha1", "sha256", "sha512"], LowerCase] = "sha256"
    encoding: Annotated[Literal["hex", "base64"], LowerCase] = "hex"
    header: HeaderName = "X-Signature"
    prefix: Text = ""
    timestamp_header: HeaderName = "X-Timestamp"

    def secrets(self) -> list[str]:
        return [self.secret.reveal()]

    def sign(self, request: Request, now: float) -> None:
        timestamp = str(int(now))
        body = (request.body or b"").decode(errors="surrogateescape")
        parts = {"timestamp": timestamp, "method": request.method, "path": request.target, "body": body}
        message = str(self.message.text(parts)).encode(errors="surrogateescape")
        digest = hmac.digest(self.secret.reveal().encode(), message, self.algorithm)
        signature = digest.hex() if self.encoding == "hex" else base64.b64encode(digest).decode()
        request.headers[self.timestamp_header] = timestamp
        request.headers[self.header] = self.prefix + signature


class OAuth2(Settings):
    """Client credentials. Its token is state, which `oauth.py` keeps."""

    type: Literal["oauth2"]
    token_url: Address
    client_id: TextOrSecret
    client_secret: SecretSetting
    client_auth: Annotated[Literal["basic", "body"], LowerCase] = "basic"
    scopes: tuple[Text, ...] = ()
    audience: Text = ""


def _lower_case_type(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        return value | {"type": value["type"].lower()}
    return value


Auth = Annotated[
    Bearer | HeaderKey | QueryKey | Basic | Hmac | OAuth2,
    Field(discriminator="type"),
    BeforeValidator(_lower_case_type),
]
