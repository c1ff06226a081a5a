"""The command `kvgate config import`."""

from pathlib import Path

import typer
import yaml

from gateway.cli.options import argument, option
from gateway.config.files import writing
from gateway.config.kvcached_import import convert
from gateway.tools.terminal import remark

config = typer.Typer(no_args_is_help=True, help="Convert config files.")


@config.command("import")
def import_(
    file: Path = argument(..., "A kvcached controller's YAML file."),
    output: Path = option("kvgate.yaml", "A new file, or - for standard output.", "--output", "-o"),
) -> None:
    """Turn a kvcached controller's file into kvgate.yaml, and list what was dropped or changed."""
    settings, notes = convert(file)
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    if str(output) == "-":
        print(text, end="")
    else:
        with writing(output, "Name a new file with -o."):
            # Only the owner may read the file, because it may hold keys.
            output.touch(0o600, exist_ok=False)
            output.write_text(text, encoding="utf-8")
        notes.append(f"Wrote {output}. Start it with: kvgate serve --config {output}")
    for note in notes:
        remark(note)
