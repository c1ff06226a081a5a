"""Prints tables, text and progress bars, and never interprets markup or escape codes in them."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from rich.console import Console, RenderableType
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

from engines.text import printable

_UNLIMITED_COLUMNS = 10_000


def say(line: str) -> None:
    print(printable(line), flush=True)


def remark(line: str) -> None:
    """Print a line to standard error, so that it stays out of a piped result."""
    print(printable(line), file=sys.stderr)


def show(part: RenderableType) -> None:
    Console(soft_wrap=isinstance(part, Text)).print(part)


def show_wide(part: Table) -> None:
    """Keep each row on one line, however narrow the terminal, so that its cells can be copied."""
    Console(width=_UNLIMITED_COLUMNS).print(part)


def show_json(result: object) -> None:
    print(json.dumps(result, indent=2))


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
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def local_time(unix_time: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(unix_time))


@contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Show a progress bar, and yield the function that advances it by one.

    Without a terminal, print a line after each tenth of the work, and at most one per 100 steps.
    """
    console, steps = Console(stderr=True), count(done + 1)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(escape(label), total=total, completed=done)

        def advance() -> None:
            bar.advance(task)
            if (step := next(steps)) % max(100, total // 10) == 0 and not console.is_terminal:
                remark(f"{label}: {step} of {total}")

        yield advance
