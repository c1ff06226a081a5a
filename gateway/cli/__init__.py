"""The `kvgate` command: a file a subcommand."""

import importlib
import sys
from typing import Annotated

import typer

from engines.errors import SetupError
from gateway import __version__
from gateway.telemetry import logs

# Each command's file. Only the one that is asked for is imported, so that it starts quickly.
_COMMANDS = {
    "serve": "serve",
    "run": "run",
    "status": "status",
    "explain": "explain",
    "reload": "status",
    "sleep": "sleep",
    "wake": "sleep",
    "bench": "bench",
    "cache": "cache",
    "config": "config",
    "key": "key",
}
# These take any vLLM flag, so they read their own arguments.
_OPEN_ENDED = ("serve", "run", "doctor", "batch")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvgate {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """One OpenAI-compatible endpoint in front of vLLM workers."""


def _build(wanted: str) -> typer.Typer:
    cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    cli.callback()(_options)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        if group := getattr(module, "commands", None):
            cli.add_typer(group, name=name)
        elif name in _OPEN_ENDED:
            anything = {"allow_extra_args": True, "ignore_unknown_options": True}
            cli.command(context_settings=anything, add_help_option=False)(getattr(module, name))
        else:
            cli.command()(getattr(module, name))
    return cli


def main() -> None:
    logs.configure()
    try:
        _build("".join(sys.argv[1:2]))(prog_name="kvgate")
    except SetupError as error:
        logs.flush()
        sys.exit(f"kvgate: {error}")
