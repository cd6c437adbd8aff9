"""`reach discover` and `reach call`: a session from the command line."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from reach_server.cli.options import config_option, echo_json, json_option, load_or_exit

if TYPE_CHECKING:
    from reach_client import Session


def _in_session(command: Callable[..., None]) -> Callable[..., None]:
    @config_option
    @click.option("--address", help="The gateway's HOST:PORT.  [default: from the configuration]")
    @click.option(
        "--agent", default="", help="The agent. Its key is $REACH_KEY, or else the configuration's."
    )
    @click.option("--user", default="", help="The person that the agent acts for.")
    @json_option
    @functools.wraps(command)
    def run(file: Path, address: str | None, agent: str, user: str, **options: Any) -> None:
        from reach_client import ReachError, Session

        address, key = _connection(file, address, agent)
        try:
            with Session(address, key=key, agent_id=agent, user_id=user) as session:
                command(session, **options)
        except ReachError as error:
            if options["as_json"]:
                echo_json({"error": {"message": str(error), **vars(error)}})
            else:
                click.echo(f"{error.reason or 'Error'}: {error}\nadvice: {error.advice}", err=True)
            raise SystemExit(1) from None

    return run


def _connection(file: Path, address: str | None, agent: str) -> tuple[str, str]:
    key = os.environ.get("REACH_KEY")
    if key and (address or not file.exists()):
        return address or "127.0.0.1:7400", key
    config = load_or_exit(file, read_secrets=False, warn=False)
    if not key:
        agents = config.snapshot.agents
        if agent not in agents and (agent or len(agents) != 1):
            raise click.UsageError(
                f"Choose an agent with --agent: {', '.join(agents) or f'{file} has none'}."
            )
        try:
            key = agents[agent or next(iter(agents))].key.reveal()
        except ValueError as error:
            raise click.ClickException(f"no key for the agent: {error}") from None
    return address or str(config.server.grpc), key


@click.command()
@_in_session
def discover(session: "Session", as_json: bool) -> None:
    """List what an agent may invoke."""
    capabilities = session.discover()
    if as_json:
        return echo_json({"capabilities": capabilities})
    width = max((len(capability.name) for capability in capabilities), default=0)
    for capability in capabilities:
        state = "available" if capability.available else "unavailable"
        summary = capability.description.partition("\n")[0]
        click.echo(f"{capability.name:{width}}  {capability.effect:10}  {state:11}  {summary}".rstrip())
    if not capabilities:
        click.echo("This agent may invoke nothing. Check its roles, and their groups.", err=True)
    return None


@click.command()
@click.argument("capability")
@click.argument("arguments", default="{}")
@_in_session
def call(session: "Session", capability: str, arguments: str, as_json: bool) -> None:
    """Invoke CAPABILITY with ARGUMENTS: a JSON object, or - to read one from standard input."""
    import msgspec

    try:
        text = sys.stdin.buffer.read() if arguments == "-" else os.fsencode(arguments)
        result = session.invoke(capability, text.decode())
    except UnicodeError:
        raise click.ClickException("the arguments are not UTF-8 text") from None
    output = msgspec.Raw(result.output_json)
    if as_json:
        return echo_json({"output": output, **{k: v for k, v in vars(result).items() if k != "output_json"}})
    for notice in result.notices:
        click.echo(" ".join(filter(None, (f"{notice.kind}:", notice.path, notice.message))), err=True)
    return echo_json(output)
