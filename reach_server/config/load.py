"""Reads a configuration file and compiles it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from reach_server.access.agents import Agent
from reach_server.access.rights import Policy
from reach_server.access.roles import Role, matches
from reach_server.config.capabilities import CapabilityCompiler
from reach_server.config.document import Document, Unreadable
from reach_server.config.mistakes import ConfigError, Mistake, Model, Report
from reach_server.config.providers import compile_provider
from reach_server.config.settings import FileSettings, ServerSettings
from reach_server.model.clock import Clock, system_clock
from reach_server.model.settings import Scope, suggest
from reach_server.pipeline.snapshot import Provider, Snapshot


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
    scope = Scope(folder, read_secrets, {"role": section["roles"], "provider": section["providers"]})

    def each(kind: str, model: type[Model]) -> dict[str, Model]:
        checked = {
            name: report.validate(model, data, (kind, name), scope) for name, data in section[kind].items()
        }
        return {name: settings for name, settings in checked.items() if settings}

    report.validate(FileSettings, document.value, (), scope)
    server = report.validate(ServerSettings, top.get("server"), ("server",), scope)
    agents, roles = each("agents", Agent), each("roles", Role)
    providers = {
        name: compile_provider(name, data, report, scope, clock)
        for name, data in section["providers"].items()
    }
    compiler = CapabilityCompiler(report, scope, providers, server.zone if server else "")
    compiled = [compiler.compile(name, data) for name, data in sorted(section["capabilities"].items())]
    if report.mistakes or not server:
        raise ConfigError(report.mistakes)

    capabilities = {capability.name: capability for capability in compiled if capability}
    groups = {name: frozenset(node.group for node in one.nodes) for name, one in capabilities.items()}
    _warn_of_idle_rules(roles, groups, report)
    served = {
        name: Provider(name, one.adapter, one.settings.heartbeat, one.settings.health)
        for name, one in providers.items()
        if one and one.adapter and one.settings
    }
    snapshot = Snapshot(agents, Policy(agents, roles, groups), served, capabilities)
    return Configuration(server, folder / server.state, snapshot, report.warnings)


def _read(file: Path) -> Document:
    try:
        return Document(file.read_bytes())
    except OSError as error:
        hint = ". `reach init` writes one" if isinstance(error, FileNotFoundError) else ""
        raise ConfigError([Mistake(str(file), 1, "", f"{error.strerror}{hint}")]) from None
    except Unreadable as error:
        raise ConfigError([Mistake(str(file), error.line, "", error.message)]) from None


def _warn_of_idle_rules(
    roles: Mapping[str, Role], groups: Mapping[str, Collection[str]], report: Report
) -> None:
    """A rule that matches nothing is usually a slip, but may be meant for what comes later."""
    for name, role in roles.items():
        for kind, rules in (("allow", role.allow), ("deny", role.deny)):
            for index, rule in enumerate(rules):
                path = "roles", name, kind, index
                served: set[str] = set()
                for pattern in rule.capabilities:
                    matched = (
                        [one for one in groups if matches(one, [pattern])]
                        if pattern not in groups
                        else [pattern]
                    )
                    served.update(group for one in matched for group in groups[one])
                    if not matched:
                        report.warn(path, f"no capability matches '{pattern}'. {suggest(pattern, groups)}")
                if served and not any(matches(group, rule.groups) for group in served):
                    report.warn(
                        path, f"its `groups` cover none of its providers, which are in {sorted(served)}"
                    )
