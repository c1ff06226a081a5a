"""`kvgate doctor`."""

import logging

import typer
from rich.console import Console
from rich.text import Text

from engines.errors import SetupError
from gateway.cli import arguments
from gateway.tools.doctor.checks import Doctor
from gateway.tools.doctor.findings import Doubt
from gateway.tools.terminal import text


def doctor(context: typer.Context) -> None:
    """Check the settings that `serve` would take, and say how to mend each failure."""
    if {"-h", "--help"} & set(context.args):
        arguments.print_help("kvgate doctor [MODEL] [FLAGS]", doctor.__doc__ or "")
        return
    # Its warning is meant for a gateway that serves.
    logging.getLogger("gateway.redis_client").disabled = True
    console, failed = Console(soft_wrap=True), False
    for subject, check in Doctor(arguments.read_settings(context.args)).checks():
        try:
            verdict, finding = Text("ok     ", "green"), check()
        except Doubt as doubt:
            verdict, finding = Text("note   ", "yellow"), str(doubt)
        except SetupError as error:
            verdict, finding, failed = Text("FAILED ", "red"), str(error), True
        console.print(verdict + text(f"{subject}: {finding}"))
    raise typer.Exit(int(failed))
