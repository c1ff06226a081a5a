"""The `kvgate` command: a file a subcommand."""

import sys
from typing import Annotated

import typer

from engines.errors import SetupError
from gateway import __version__
from gateway.cli import bench, cache, config, serve, sleep

# These take any vLLM flag, so they read their own arguments.
_OPEN_ENDED = {"allow_extra_args": True, "ignore_unknown_options": True}

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
cli.command(context_settings=_OPEN_ENDED, add_help_option=False)(serve.serve)
cli.command()(sleep.sleep)
cli.command()(sleep.wake)
cli.command()(bench.bench)
cli.add_typer(config.commands, name="config")
cli.add_typer(cache.commands, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvgate {__version__}")
        raise typer.Exit


@cli.callback()
def kvgate(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """One OpenAI-compatible endpoint in front of vLLM workers."""


def main() -> None:
    try:
        cli(prog_name="kvgate")
    except SetupError as error:
        sys.exit(f"kvgate: {error}")
