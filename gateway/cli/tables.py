"""Terminal output in which others' text stays text: no markup, and no escape codes."""

from collections.abc import Iterable, Sequence

from rich.table import Column, Table
from rich.text import Text

from gateway.telemetry.logs import printable


def text(value: object, style: str = "") -> Text:
    return Text("" if value is None else printable(str(value)), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = (Column(heading, overflow="fold") for heading in headings)
    result = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        result.add_row(*map(text, row))
    return result


def duration(seconds: float | None) -> str:
    return "" if not seconds else f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
