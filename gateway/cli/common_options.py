"""Defines the options that several commands share."""

from typing import Annotated

import typer

UrlOption = Annotated[
    str | None,
    typer.Option(help="The gateway's URL. Default: the one that you run on this machine."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
