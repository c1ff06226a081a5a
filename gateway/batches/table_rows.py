"""Cuts a table's lines into rows.

A spreadsheet puts quotes around a cell that spans several lines. But most other programs write TSV
with no quoting, so a cell may begin with a quote that is just text. A CSV parser would then join
the following rows into that cell. If a file could be read either way, it is refused.
"""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from gateway.batches.input_line import ID_NAMES
from gateway.config.files import LineError

log = logging.getLogger(__name__)

MAX_CELL_LENGTH = 64 << 20
MAX_WARNINGS = 5
# This is what `_shape` returns for an id such as 7 or q7.
_NUMBERED = True, True
_QUOTES_ARE_TEXT = "%s, line %d: its quotes are read as part of the text"
_QUOTING_HINT = 'Put a cell that begins with " in quotes as a whole, and double the quotes in it.'


def rows(
    path: Path, lines: Iterator[tuple[int, str]], delimiter: str, names: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row of these numbered lines, with the number of its first line."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    width, is_tsv, warnings = len(names), delimiter == "\t", 0
    if width == 1:
        # With one column, a comma in a prompt must not split it.
        delimiter, is_tsv = "\0", path.suffix.lower() == ".tsv"
    id_column = next((names.index(name) for name in ID_NAMES if name in names), None)
    # `taken` holds the current row's lines. If a quote joined them wrongly, the extra lines go to
    # `put_back`, to be parsed again.
    taken: list[tuple[int, str]] = []
    put_back: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        while line := (put_back.popleft() if put_back else next(lines, None)):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            row, error = next(reader, []), None
        except csv.Error as caught:
            row, error = [], caught
        if not taken:
            return
        number = taken[0][0]
        if error or len(taken) > 1:
            # These are the rows that the same lines would be if their quotes were text.
            plain = [text.rstrip("\r\n").split(delimiter) for _, text in taken if text.strip()]
            may_be_rows = all(len(cells) <= width and cells[0].strip() for cells in plain)
            are_whole = may_be_rows and all(len(cells) == width for cells in plain)
            has_ids = are_whole and id_column is not None
            id_shapes = {_shape(cells[id_column or 0]) for cells in plain if has_ids}
            # The quotes may be text if the joined row has the wrong width, or a tab in a cell.
            is_odd = width == 1 or len(row) != width or any("\t" in cell for cell in row)
            may_join_rows = (may_be_rows and is_odd) if is_tsv else id_shapes == {_NUMBERED}
            if is_tsv and are_whole and (error or len(id_shapes) == 1):
                if (warnings := warnings + 1) <= MAX_WARNINGS:
                    log.warning(_QUOTES_ARE_TEXT, path, number)
                put_back.extendleft(reversed(taken[1:]))
                row = plain[0]
            elif error:
                raise LineError(path, number, str(error), _QUOTING_HINT)
            elif may_join_rows:
                raise _joined_rows(path, number, taken[-1][0], "CSV" if is_tsv else "JSON lines")
        yield number, row


def _shape(cell: str) -> tuple[bool, bool]:
    """Return (is one word, has a digit). If lines' ids agree in both, each is probably a row."""
    return bool(re.fullmatch(r'\s*[^\s"]+\s*', cell)), bool(re.search(r"\d", cell))


def _joined_rows(path: Path, first: int, last: int, safer_format: str) -> LineError:
    problem = f"a quote joins the lines up to {last} into one row, though each may be a row"
    hint = "If the quotes are text, put each such cell in quotes and double the quotes in it."
    return LineError(path, first, problem, f"{hint} If it is one cell, save it as {safer_format}.")
