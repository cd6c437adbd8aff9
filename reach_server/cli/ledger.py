"""`reach ledger`: an operator's view of the writes in doubt."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from reach_server.cli.options import address_option, config_option, connection, echo_json, fail, json_option

if TYPE_CHECKING:
    from reach_client.v1.admin_pb2 import Claim

Ask = Callable[..., Any]
"""Calls a method of AdminService by name, with the fields of its request."""


def _as_operator(command: Callable[..., None]) -> Callable[..., None]:
    @config_option
    @address_option
    @click.option(
        "--operator", default="", help="Your name. Your key is $REACH_OPERATOR_KEY, or the configuration's."
    )
    @json_option
    @functools.wraps(command)
    def run(file: Path, address: str | None, operator: str, **options: Any) -> None:
        import grpc

        from reach_client._errors import from_rpc_error
        from reach_client._wire import CHANNEL_OPTIONS, CONTROL_TIMEOUT, bearer
        from reach_client.v1 import admin_pb2, admin_pb2_grpc

        address, key = connection(file, address, "operator", operator)

        def ask(method: str, **fields: Any) -> Any:
            request = getattr(admin_pb2, f"{method}Request")(**fields)
            return getattr(stub, method)(request, metadata=bearer(key), timeout=CONTROL_TIMEOUT)

        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            stub = admin_pb2_grpc.AdminServiceStub(channel)
            try:
                command(ask, **options)
            except grpc.RpcError as error:
                fail(from_rpc_error(error), options["as_json"])

    return run


@click.group()
def ledger() -> None:
    """See and settle the writes whose outcome is unknown."""


@ledger.command("list")
@_as_operator
def list_claims(ask: Ask, as_json: bool) -> None:
    """List the writes that are unknown or running, oldest first."""
    pages = [ask("ListClaims")]
    while pages[-1].next_page_token:
        pages.append(ask("ListClaims", page_token=pages[-1].next_page_token))
    found = sorted(
        (claim for page in pages for claim in page.claims), key=lambda c: c.create_time.ToDatetime()
    )
    claims = list(map(_plain, found))
    if as_json:
        return echo_json({"claims": claims})
    columns = "call_id", "state", "create_time", "capability", "provider", "agent_id", "user_id", "arguments"
    rows = [[_text(claim[column]) or "-" for column in columns] for claim in claims]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for *cells, arguments in rows:
        shown = arguments if len(arguments) <= 100 else f"{arguments[:99]}…"
        click.echo("  ".join([*map(str.ljust, cells, widths), shown]))
    if not claims:
        click.echo("No write is unknown or running.", err=True)
    return None


@ledger.command()
@click.argument("call_id")
@_as_operator
def show(ask: Ask, call_id: str, as_json: bool) -> None:
    """Show one write."""
    _echo(ask("GetClaim", call_id=call_id).claim, as_json)


@ledger.command()
@click.argument("call_id")
@click.option("--happened/--not-happened", default=None, help="What the provider's own books say. Required.")
@click.option("--output", default="", help="The JSON that a repeat gets, if it happened.  [default: null]")
@click.option("--note", default="", help="How you know, for the record.")
@_as_operator
def settle(ask: Ask, call_id: str, happened: bool | None, output: str, note: str, as_json: bool) -> None:
    """Say what became of an unknown write. If it did not happen, a repeat will be sent."""
    if happened is None:
        raise click.UsageError("Say --happened or --not-happened.")
    _echo(
        ask("SettleClaim", call_id=call_id, happened=happened, output_json=output, note=note).claim, as_json
    )


def _echo(claim: "Claim", as_json: bool) -> None:
    if as_json:
        return echo_json(_plain(claim))
    for name, value in _plain(claim).items():
        if value:
            click.echo(f"{name:12} {_text(value)}")
    return None


def _plain(claim: "Claim") -> dict[str, Any]:
    import msgspec

    plain: dict[str, Any] = {}
    for field in claim.DESCRIPTOR.fields:
        value = getattr(claim, field.name)
        if field.name.endswith("_json"):
            value = msgspec.Raw(value) if value else None
        elif field.name.endswith("_time"):
            value = f"{value.ToDatetime():%Y-%m-%dT%H:%M:%SZ}" if value.seconds else None
        plain[field.name.removesuffix("_json")] = value
    return plain | {"state": claim.State.Name(claim.state).removeprefix("STATE_").lower()}


def _text(value: Any) -> str:
    """A model wrote some of this, so nothing in it may steer a terminal."""
    text = value if isinstance(value, str) else bytes(value).decode()
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
