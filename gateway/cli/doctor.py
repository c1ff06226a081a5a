"""The `kvgate doctor` command."""

import logging

import typer
from rich.console import Console
from rich.text import Text

from engines.errors import SetupError
from gateway.cli import arguments
from gateway.tools.doctor.checks import Doctor
from gateway.tools.doctor.findings import Note
from gateway.tools.terminal import text


def doctor(context: typer.Context) -> None:
    """Check the settings that `serve` would take, and say how to fix each failure."""
    if {"-h", "--help"} & set(context.args):
        arguments.print_help("kvgate doctor [MODEL] [FLAGS]", doctor.__doc__ or "")
        return
    # The Redis check reports a failure itself, so the Redis client's warning would repeat it.
    logging.getLogger("gateway.redis_client").disabled = True
    console = Console(soft_wrap=True)
    failed = False
    for subject, check in Doctor(arguments.read_settings(context.args)).checks():
        try:
            finding = check()
            verdict = Text("ok     ", "green")
        except Note as note:
            finding = str(note)
            verdict = Text("note   ", "yellow")
        except SetupError as error:
            finding = str(error)
            verdict = Text("FAILED ", "red")
            failed = True
        console.print(verdict + text(f"{subject}: {finding}"))
    raise typer.Exit(1 if failed else 0)
