"""The `kvgate` command: a file a subcommand."""

import importlib
import io
import signal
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
_WITH_OWN_HELP = ("serve", "run", "doctor")  # since their flags are the settings
_OPEN_ENDED = (*_WITH_OWN_HELP, "batch")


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
    cli.callback(context_settings={"help_option_names": ["-h", "--help"]})(_options)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        if group := getattr(module, "commands", None):
            cli.add_typer(group, name=name)
        elif name in _OPEN_ENDED:
            from gateway.cli.arguments import OpenEnded

            register = cli.command(cls=OpenEnded, add_help_option=name not in _WITH_OWN_HELP)
            register(getattr(module, name))
        else:
            cli.command()(getattr(module, name))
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
    except KeyboardInterrupt:  # during the imports; Typer sees to any later one
        sys.exit(128 + signal.SIGINT)
