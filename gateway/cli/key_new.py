"""The `kvgate key new` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from engines.errors import SetupError
from engines.paths import expand
from gateway.config import load_env_file
from gateway.config.add_key import add_to_file, as_yaml
from gateway.config.keys import NamedKey, fingerprint_of, new_secret
from gateway.routing.priority import Priority
from gateway.runtime import connection_file

commands = typer.Typer(no_args_is_help=True, help="Make named API keys.")


@commands.command()
def new(
    name: Annotated[str, typer.Argument(help="The key's name, as shown in logs and metrics.")],
    admin: Annotated[bool, typer.Option("--admin", help="Allow the control routes too.")] = False,
    model: Annotated[
        list[str] | None, typer.Option(help="Allow only this model. May be repeated.")
    ] = None,
    max_concurrent: Annotated[
        int | None, typer.Option(help="The most requests that the key may have in flight.")
    ] = None,
    requests_per_minute: Annotated[
        int | None, typer.Option(help="The most requests that the key may send in a minute.")
    ] = None,
    priority: Annotated[
        Priority, typer.Option(help="The highest priority that the key's requests may have.")
    ] = Priority.NORMAL,
    config: Annotated[
        Path | None,
        typer.Option(
            help="The file to change. Default: KVGATE_CONFIG, your gateway's, or kvgate.yaml."
        ),
    ] = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the entry, and change no file.")
    ] = False,
) -> None:
    """Make a key, store its hash in the config file, and print the key once."""
    if name == "default":
        raise SetupError("default is the name of the plain api_key.", "Choose another.")
    secret = new_secret()
    try:
        key = NamedKey(
            name=name,
            hash=fingerprint_of(secret.encode()),
            role="admin" if admin else "inference",
            models=model or [],
            max_concurrent=max_concurrent,
            requests_per_minute=requests_per_minute,
            priority=priority,
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{first['loc'][0]} is not valid.", f"{first['msg']}.") from None
    if only_print:
        print(f"Put this under `keys:` in the config file:\n\n{as_yaml(key)}", file=sys.stderr)
    else:
        _store(key, config)
    print(secret)


def _store(key: NamedKey, config: Path | None) -> None:
    load_env_file()
    in_use = {record.get("config") for record in connection_file.running_gateways()}
    running_config = next(iter(in_use)) if len(in_use) == 1 else None
    config = expand(config or os.environ.get("KVGATE_CONFIG") or running_config or "kvgate.yaml")
    add_to_file(key, config)
    if str(config.resolve()) in in_use:
        next_step = "run `kvgate reload` to apply it"
    else:
        next_step = f"it works in a gateway that is started with --config {config}"
    print(f"Added {key.name} to {config}; {next_step}. The key:", file=sys.stderr)
