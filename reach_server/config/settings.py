"""The file's sections. Agents, roles and each protocol keep their settings beside their code."""

import ipaddress
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from reach_server.expressions.cel import ExpressionSetting
from reach_server.expressions.fields import AnyField
from reach_server.model.call import Effect
from reach_server.model.settings import Duration, LowerCase, Name, Settings, Text, compiled, name_of
from reach_server.registry.liveness import HealthCheck, Heartbeat

Section = Annotated[dict[Name, Any], BeforeValidator(lambda value: {} if value is None else value)]


class FileSettings(Settings):
    server: Any = None
    agents: Section = Field(default_factory=dict)
    roles: Section = Field(default_factory=dict)
    providers: Section = Field(default_factory=dict)
    capabilities: Section = Field(default_factory=dict)


class Listener(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Listener":
        match = re.fullmatch(r"(\[[\da-fA-F:]+\]|[\w.-]+):(\d{1,5})", text)
        if not match or int(match[2]) > 65535:
            raise ValueError("expected HOST:PORT, such as 127.0.0.1:7400")
        return cls(match[1], int(match[2]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def _folder(text: str) -> str:
    if "://" in text:
        raise ValueError("expected a folder: this version keeps its state in local files")
    return text


class ServerSettings(Settings):
    grpc: Annotated[Listener, compiled(Listener.parse)] = Listener("127.0.0.1", 7400)
    http: Annotated[Listener | None, compiled(Listener.parse)] = None
    state: Annotated[Text, AfterValidator(_folder)] = ".reach"
    zone: Text = ""
    allow_plaintext: bool = False

    @model_validator(mode="after")
    def _stay_on_loopback(self) -> Self:
        for listener in (self.grpc, self.http):
            if listener and not listener.is_loopback and not self.allow_plaintext:
                raise ValueError(
                    f"{listener} is beyond loopback, where keys would travel unencrypted. "
                    "If a proxy or a mesh encrypts them, set `allow_plaintext: true`"
                )
        return self


class ProviderSettings(Settings):
    """What every provider has, whatever its protocol."""

    protocol: Text = "http"
    group: Name = "default"
    zone: Text = ""
    timeout: Duration = 10
    connect_timeout: Duration = 1
    max_concurrency: Annotated[int, Field(gt=0)] = 256
    heartbeat: Heartbeat | None = None
    health: HealthCheck | None = None

    @model_validator(mode="after")
    def _one_sign_of_life(self) -> Self:
        if self.heartbeat and self.health:
            raise ValueError("`health` is for a provider that cannot send a `heartbeat`. Keep one")
        return self


class NodeSettings(Settings):
    """What every node has, whatever its protocol."""

    providers: Annotated[list[Annotated[Text, name_of("provider")]], Field(min_length=1)]
    priority: Annotated[int, Field(gt=0)] = 1


class CapabilitySettings(Settings):
    version: Text = ""
    description: Text = ""
    effect: Annotated[Effect, LowerCase] = Effect.WRITE
    mode: Annotated[Literal["unary"], LowerCase] = "unary"
    timeout: Duration | None = None
    connect_timeout: Duration | None = None
    input: dict[str, Any] | None = None
    input_schema: Any = None
    output: dict[str, Any] | None = None
    output_schema: Any = None
    strict: bool = False
    bind: dict[str, ExpressionSetting] = Field(default_factory=dict)
    mask: tuple[AnyField, ...] = ()
    nodes: Annotated[list[Any], Field(min_length=1)]
