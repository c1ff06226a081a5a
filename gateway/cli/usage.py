"""The `kvgate usage` command."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from engines.errors import SetupError
from engines.text import spreadsheet_text
from gateway.cli.common_options import JsonOption, UrlOption
from gateway.tools import usage_report
from gateway.tools.terminal import table, text
from gateway.usage.store import COUNTS


def usage(
    by: Annotated[
        str, typer.Option(help="Sum by key, model or day, or by several, as in key,day.")
    ] = "key",
    since: Annotated[
        str | None, typer.Option(help="Count from this date, or the last days, as in 7d.")
    ] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")] = False,
    url: UrlOption = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="Read this data folder, and ask no gateway.")
    ] = None,
) -> None:
    """Show who has used how many requests and tokens."""
    if as_json and as_csv:
        raise SetupError("--json and --csv exclude each other.", "Give one of them.")
    if url and data_dir:
        raise SetupError("--url and --data-dir exclude each other.", "Give one of them.")
    report = usage_report.fetch(by, since, url=url, data_dir=data_dir)
    if report["problem"]:
        Console(stderr=True).print(text(report["problem"], "red"))
    if as_json:
        print(json.dumps(report, indent=2))
    elif as_csv:
        _print_csv(report)
    else:
        _print_table(report)


def _print_csv(report: dict[str, Any]) -> None:
    columns = (*report["by"], *COUNTS)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([spreadsheet_text(row[name]) for name in columns] for row in report["rows"])


def _print_table(report: dict[str, Any]) -> None:
    by, rows = report["by"], report["rows"]
    if len(rows) > 1:
        totals = {name: sum(row[name] for row in rows) for name in COUNTS}
        rows = [*rows, dict.fromkeys(by, "") | {by[0]: "total"} | totals]
    cells = [[*(row[name] for name in by), *(f"{row[name]:,}" for name in COUNTS)] for row in rows]
    headings = ("requests", "input", "of it cached", "output")
    console = Console()
    if cells:
        console.print(table((*by, *headings), cells, numbers=headings))
    else:
        console.print(f"Nothing has been used since {report['since'] or 'counting began'}.")
    if limits := report["limits"]:
        shown = (f"{name}: {json.dumps(value)}" for name, value in limits.items() if value)
        console.print(text(f"This key has {', '.join(shown) or 'no limits'}."))
