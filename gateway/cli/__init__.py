"""The `kvgate` command: a file a subcommand."""

import importlib
import io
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
    "batch": "batch",
    "plan": "plan",
    "doctor": "doctor",
    "status": "status",
    "explain": "explain",
    "reload": "status",
    "sleep": "sleep",
    "wake": "sleep",
    "bench": "bench",
    "cache": "cache",
    "config": "config",
    "key": "key",
    "kv": "kv",
}
# These hand the flags that they do not know to vLLM.
OPEN_ENDED = {"allow_extra_args": True, "ignore_unknown_options": True}
_WITH_OWN_HELP = ("serve", "run", "doctor")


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
        else:
            own_help = name in _WITH_OWN_HELP
            settings = OPEN_ENDED if own_help or name == "batch" else None
            cli.command(context_settings=settings, add_help_option=not own_help)(
                getattr(module, name)
            )
    return cli


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a terminal that has only ASCII
    logs.configure()
    try:
        _build("".join(sys.argv[1:2]))(prog_name="kvgate")
    except SetupError as error:
        logs.flush()
        sys.exit(f"kvgate: {error}")
