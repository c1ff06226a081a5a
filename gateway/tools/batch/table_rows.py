"""Cuts a table's lines into rows.

A spreadsheet quotes a cell that has several lines. Most other programs write TSV with no quoting,
so there a quote at the start of a cell may be mere text, and must not join the rows after it.
Where the file does not show which is meant, it is refused.
"""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from gateway.config.files import LineError

log = logging.getLogger(__name__)

MAX_CELL_LENGTH = 64 << 20
MAX_WARNINGS = 5
# The shape of an id such as 7 or q7.
_NUMBERED = (True, True)


@dataclass
class Rows:
    path: Path
    lines: Iterator[str]
    _: KW_ONLY
    first_line: int
    delimiter: str
    is_tsv: bool
    columns: int
    id_column: int | None
    # The lines of the row that is being read, and the lines that must be read again.
    _taken: list[str] = field(default_factory=list)
    _put_back: deque[str] = field(default_factory=deque)
    _warnings: int = 0

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with the number of its first line."""
        csv.field_size_limit(MAX_CELL_LENGTH)
        number = self.first_line
        while True:
            self._taken.clear()
            if (row := self._next_row(number)) is None:
                return
            yield number, row
            number += len(self._taken)

    def _next_row(self, number: int) -> list[str] | None:
        rows = csv.reader(
            self._feed(), delimiter=self.delimiter, strict=True, skipinitialspace=True
        )
        try:
            row = next(rows, None)
        except csv.Error as error:
            if self.is_tsv and self._are_whole_rows():
                return self._first_line_as_text(number)
            hint = (
                'Put a cell that begins with " in quotes as a whole, and double the quotes in it.'
            )
            raise LineError(self.path, number, str(error), hint) from None
        if not row or len(self._taken) == 1:
            return row
        id_shapes = self._id_shapes() if self._are_whole_rows() else set()
        if self.is_tsv and len(id_shapes) == 1:
            return self._first_line_as_text(number)
        if self._may_join_rows(row) if self.is_tsv else id_shapes == {_NUMBERED}:
            last = number + len(self._taken) - 1
            raise LineError(
                self.path,
                number,
                f"a quote joins the lines up to {last} into one row, though each may be a row",
                "If the quotes are text, put each such cell in quotes and double the quotes in it. "
                "If it is one cell, save the file as " + ("CSV." if self.is_tsv else "JSON lines."),
            )
        return row

    def _feed(self) -> Iterator[str]:
        while line := (self._put_back.popleft() if self._put_back else next(self.lines, None)):
            self._taken.append(line)
            yield line

    def _are_whole_rows(self) -> bool:
        """Return whether each of the lines would be a row by itself."""
        return all(len(cells) == self.columns and cells[0].strip() for cells in self._cells())

    def _may_join_rows(self, row: list[str]) -> bool:
        """Return whether the lines of a TSV's row may be rows that lack their last cells."""
        # A program that quotes cells also writes all of them.
        is_odd = self.columns == 1 or len(row) != self.columns or any("\t" in cell for cell in row)
        return is_odd and all(
            len(cells) <= self.columns and cells[0].strip() for cells in self._cells()
        )

    def _id_shapes(self) -> set[tuple[bool, bool]]:
        if self.id_column is None:
            return set()
        return {_shape(cells[self.id_column]) for cells in self._cells()}

    def _cells(self) -> Iterator[list[str]]:
        return (line.rstrip("\r\n").split(self.delimiter) for line in self._taken if line.strip())

    def _first_line_as_text(self, number: int) -> list[str]:
        self._warnings += 1
        if self._warnings <= MAX_WARNINGS:
            log.warning("%s, line %d: its quotes are read as part of the text", self.path, number)
        self._put_back.extendleft(reversed(self._taken[1:]))
        del self._taken[1:]
        return next(self._cells())


def _shape(cell: str) -> tuple[bool, bool]:
    """Say whether a cell is a single word, and whether that word has a digit."""
    word = cell.strip()
    return bool(re.fullmatch(r'[^\s"]+', word)), bool(re.search(r"\d", word))
