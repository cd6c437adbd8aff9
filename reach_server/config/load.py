"""Reads a configuration file and compiles it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from reach_server.access.agents import Agent, Operator
from reach_server.access.rights import Policy
from reach_server.access.roles import Role
from reach_server.adapters.http.settings import HttpProvider
from reach_server.adapters.http.webhook import Webhook
from reach_server.config.capabilities import CapabilityCompiler
from reach_server.config.document import Document, Unreadable
from reach_server.config.mistakes import ConfigError, Mistake, Model, Report
from reach_server.config.providers import compile_provider, protocol_of
from reach_server.config.references import References, check_buckets, check_operator_keys
from reach_server.config.settings import FileSettings, ServerSettings
from reach_server.config.slips import warn_of_slips
from reach_server.config.waits import check_callbacks, check_cycles, report_tickets_without_operators
from reach_server.model.clock import Clock, system_clock
from reach_server.model.settings import Scope
from reach_server.model.values import Json
from reach_server.pipeline.snapshot import Capability, Snapshot
from reach_server.search.index import Entry, Index
from reach_server.search.settings import SearchSettings


@dataclass(frozen=True)
class Configuration:
    server: ServerSettings
    state_folder: Path
    snapshot: Snapshot
    warnings: list[Mistake]


def load(file: Path, *, read_secrets: bool = True, clock: Clock = system_clock) -> Configuration:
    """Raises `ConfigError`, with every mistake that can be found."""
    document = _read(file)
    report = Report(str(file), document)
    top = document.value if isinstance(document.value, dict) else {}
    section = {
        key: value if isinstance(value := top.get(key), dict) else {} for key in FileSettings.model_fields
    }
    folder = file.absolute().parent
    scope = Scope(folder, read_secrets, _names(section))

    def each(kind: str, model: type[Model]) -> dict[str, Model]:
        checked = {
            name: report.validate(model, data, (kind, name), scope) for name, data in section[kind].items()
        }
        return {name: settings for name, settings in checked.items() if settings}

    report.validate(FileSettings, document.value, (), scope)
    server = report.validate(ServerSettings, top.get("server"), ("server",), scope)
    agents, operators, roles = each("agents", Agent), each("operators", Operator), each("roles", Role)
    webhooks = {name: Webhook(settings, clock) for name, settings in each("webhooks", HttpProvider).items()}
    providers = {
        name: compile_provider(name, data, report, scope, clock)
        for name, data in section["providers"].items()
    }
    check_buckets({name: one.settings for name, one in providers.items() if one and one.settings}, report)
    if read_secrets:
        check_operator_keys(operators, agents, report)
    compiler = CapabilityCompiler(report, scope, providers, server.zone if server else "")
    compiled = [compiler.compile(name, data) for name, data in sorted(section["capabilities"].items())]
    capabilities = {capability.name: capability for capability in compiled if capability}
    served = {name: provider for name, one in providers.items() if one and (provider := one.served(name))}
    References(report, capabilities, served).check(roles)
    check_cycles(capabilities, report)
    if server:
        check_callbacks(capabilities, server, report)
    if not section["operators"]:
        report_tickets_without_operators(capabilities, roles, served, report)
    if report.mistakes or not server:
        raise ConfigError(report.mistakes)

    groups = {name: frozenset(node.group for node in one.nodes) for name, one in capabilities.items()}
    warn_of_slips(roles, capabilities, report)
    # Only a gateway that will serve needs the model, as only it needs the secrets.
    index = _index(capabilities.values(), server.search if read_secrets else None, folder, report)
    policy = Policy(agents, roles, groups)
    snapshot = Snapshot(agents, operators, policy, served, capabilities, webhooks, index)
    return Configuration(server, folder / server.state, snapshot, report.warnings)


def _index(
    capabilities: Iterable[Capability], settings: SearchSettings | None, folder: Path, report: Report
) -> Index:
    entries = [Entry(one.name, one.description, one.input.declared, one.examples) for one in capabilities]
    if not settings:
        return Index(entries, None)
    from reach_server.search.embedder import load_embedder

    try:
        return Index(entries, load_embedder(settings, folder))
    except ValueError as error:
        report.add(("server", "search"), str(error))
        raise ConfigError(report.mistakes) from None


def _names(section: dict[str, dict[str, Json]]) -> dict[str, Collection[str]]:
    names: dict[str, Collection[str]] = {
        kind: section[f"{kind}s"] for kind in ("agent", "operator", "role", "provider", "webhook")
    }
    people = [name for name, data in section["providers"].items() if protocol_of(data) == "human"]
    return names | {"capability": section["capabilities"], "human provider": people}


def _read(file: Path) -> Document:
    try:
        return Document(file.read_bytes())
    except OSError as error:
        hint = ". `reach init` writes one" if isinstance(error, FileNotFoundError) else ""
        raise ConfigError([Mistake(str(file), 1, "", f"{error.strerror}{hint}")]) from None
    except Unreadable as error:
        raise ConfigError([Mistake(str(file), error.line, "", error.message)]) from None
