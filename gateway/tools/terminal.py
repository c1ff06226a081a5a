"""Terminal output in which others' text stays text: no markup, and no escape codes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from engines.text import printable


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


@contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. Without a terminal, a line each tenth of the way."""
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, counts = bar.add_task(escape(label), total=total, completed=done), count(done + 1)

        def advance() -> None:
            bar.advance(task)
            if (now := next(counts)) % max(100, total // 10) == 0 and not console.is_terminal:
                console.print(text(f"{label}: {now} of {total}"))

        yield advance
