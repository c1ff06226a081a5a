"""`kvgate key new`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from engines.errors import SetupError
from engines.paths import expand
from gateway.config.keys import NamedKey, add_to_file, as_yaml, fingerprint_of, new_secret

commands = typer.Typer(no_args_is_help=True, help="Named API keys.")


@commands.command()
def new(
    name: Annotated[str, typer.Argument(help="Whose it is. It appears in logs and metrics.")],
    admin: Annotated[bool, typer.Option("--admin", help="Allow the control routes too.")] = False,
    model: Annotated[list[str] | None, typer.Option(help="Allow only these. Repeat it.")] = None,
    max_concurrent: int | None = None,
    requests_per_minute: int | None = None,
    config: Annotated[Path, typer.Option(envvar="KVGATE_CONFIG")] = Path("kvgate.yaml"),
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the entry, and change no file.")
    ] = False,
) -> None:
    """Make a key, store its hash in the config file, and print it this once."""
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
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{first['loc'][0]} is not valid.", f"{first['msg']}.") from None
    if only_print:
        print(f"Put this under `keys:` in the config file:\n\n{as_yaml(key)}", file=sys.stderr)
    else:
        add_to_file(key, expand(config))
        print(f"Added {name} to {config}; `kvgate reload` takes it up. The key:", file=sys.stderr)
    print(secret)
