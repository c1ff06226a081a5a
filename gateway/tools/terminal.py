"""Prints tables, text and progress bars, and never interprets markup or escape codes in them."""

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


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[str] = ()
) -> Table:
    """Make a table. The columns whose headings are in `numbers` are aligned to the right."""
    columns = (
        Column(heading, overflow="fold", justify="right" if heading in numbers else "left")
        for heading in headings
    )
    result = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        result.add_row(*map(text, row))
    return result


def duration(seconds: float | None) -> str:
    """Format a duration, as in "40 ms" or "1.5 s". Zero and None give an empty string."""
    if not seconds:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s"


@contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Show a progress bar, and yield the function that advances it by one.

    Without a terminal, print a line after each tenth of the work, and at most one per 100 steps.
    """
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    steps_per_line = max(100, total // 10)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(escape(label), total=total, completed=done)
        steps = count(done + 1)

        def advance() -> None:
            bar.advance(task)
            step = next(steps)
            if step % steps_per_line == 0 and not console.is_terminal:
                console.print(text(f"{label}: {step} of {total}"))

        yield advance
