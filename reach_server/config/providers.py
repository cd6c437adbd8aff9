"""Compiles the `providers` section. A provider's keys are the common ones and its protocol's."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from reach_server.adapters.interface import Adapter
from reach_server.adapters.protocols import PROTOCOLS
from reach_server.config.mistakes import Report
from reach_server.config.settings import NodeSettings, ProviderSettings
from reach_server.model.clock import Clock
from reach_server.model.settings import Scope, Settings, suggest
from reach_server.model.values import Json


@dataclass(frozen=True)
class CompiledProvider:
    """A provider with mistakes still has a protocol, so that its nodes can be checked."""

    node_model: type[NodeSettings]
    settings: ProviderSettings | None
    adapter: Adapter | None


def compile_provider(
    name: str, data: Json, report: Report, scope: Scope, clock: Clock
) -> CompiledProvider | None:
    path = "providers", name
    protocol = str(data.get("protocol", "http")).lower() if isinstance(data, dict) else "http"
    if protocol not in PROTOCOLS:
        report.add((*path, "protocol"), f"unknown protocol. {suggest(protocol, PROTOCOLS)}")
        return None
    kind = PROTOCOLS[protocol]
    settings = report.validate(_joined(ProviderSettings, kind.provider_settings), data, path, scope)
    return CompiledProvider(
        _joined(NodeSettings, kind.node_settings), settings, settings and kind(settings, clock)
    )


@cache
def _joined(common: type[Settings], specific: type[Settings]) -> Any:
    return type(specific.__name__, (common, specific), {"__module__": specific.__module__})
