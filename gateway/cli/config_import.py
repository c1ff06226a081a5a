"""The `kvgate config import` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml

from engines.errors import SetupError
from engines.text import printable
from gateway.config.kvcached_import import convert

commands = typer.Typer(no_args_is_help=True, help="Convert config files.")


@commands.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="A kvcached controller's YAML file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new file, or - for standard output.")
    ] = Path("kvgate.yaml"),
) -> None:
    """Turn a kvcached controller's file into kvgate.yaml, and list what was dropped or changed."""
    config, notes = convert(file)
    text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    if str(output) == "-":
        print(text, end="")
    else:
        _create(output, text)
        notes.append(f"Wrote {output}. Start it with: kvgate serve --config {output}")
    for note in notes:
        print(printable(note), file=sys.stderr)


def _create(path: Path, text: str) -> None:
    try:
        # Only the owner may read the file, because it may hold keys.
        path.touch(0o600, exist_ok=False)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        cause = f"Can't create {path}: {error.strerror}."
        raise SetupError(cause, "Name a new file with -o.") from None
