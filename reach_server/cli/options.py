"""What several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from reach_server.config.load import Configuration

config_option = click.option(
    "--config",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    default="reach.yaml",
    show_default=True,
    help="The configuration file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a program.")


def load_or_exit(file: Path, *, read_secrets: bool, warn: bool = True) -> "Configuration":
    from reach_server.config.load import load
    from reach_server.config.mistakes import ConfigError

    try:
        config = load(file, read_secrets=read_secrets)
    except ConfigError as error:
        click.echo(error, err=True)
        raise SystemExit(1) from None
    for warning in config.warnings if warn else ():
        click.echo(warning, err=True)
    return config


def echo_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.Encoder(decimal_format="number").encode(value)).decode())
