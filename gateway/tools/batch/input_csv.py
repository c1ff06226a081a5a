"""Reads prompts from a CSV or TSV file, as a spreadsheet saves it."""

import csv
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from gateway.tools.batch import input_line, options
from gateway.tools.batch.input_line import (
    ID_NAMES,
    INSTRUCTION,
    PROMPT_NAMES,
    SYSTEM_NAMES,
    BadLine,
    Entry,
)
from gateway.tools.batch.table_rows import Rows

HEADER_WITHIN_LINES = 50
_MAX_HEADER_LENGTH = 10_000
_KNOWN_NAMES = {*PROMPT_NAMES, INSTRUCTION, *ID_NAMES, *SYSTEM_NAMES}
_DELIMITERS = ",;\t|"
# A table with one column uses this delimiter, so that a comma in a prompt does not split it.
_NO_DELIMITER = "\0"


@dataclass(frozen=True)
class Header:
    """A line of the file, read as a table's header with one particular delimiter."""

    line: int
    delimiter: str
    names: list[str]
    # A space after a delimiter suggests that the line is a sentence.
    has_space_after_delimiter: bool

    @property
    def column_count(self) -> int:
        return _count_filled(self.names)

    @property
    def known_count(self) -> int:
        return len(_KNOWN_NAMES & set(self.names))

    @property
    def has_short_names(self) -> bool:
        """Return whether every cell is a single word or a known column name."""
        return all(name in _KNOWN_NAMES or "_" not in name for name in self.names)

    @property
    def is_prose(self) -> bool:
        return self.has_space_after_delimiter and not self.has_short_names

    @property
    def is_unmistakable(self) -> bool:
        """Return whether the line is certainly a header.

        One known column name does not prove it, since words such as `text` and `id` occur in
        prompts.
        """
        if self.column_count < 2 or self.is_prose:
            return False
        return "prompt" in self.names or (self.has_short_names and self.known_count > 1)


def as_header(line: int, text: str) -> Header | None:
    """Read a line as a header with the best delimiter, or return None if no column is a prompt."""
    readings = (Header(line, mark, _names(text, mark), f"{mark} " in text) for mark in _DELIMITERS)
    headers = (header for header in readings if set(header.names) & {*PROMPT_NAMES, INSTRUCTION})
    return max(headers, key=lambda header: (header.known_count, len(header.names)), default=None)


def find_header(path: Path, head: Sequence[str]) -> Header:
    """Return the first line that can be the table's header.

    A line with the single cell "Prompts" may be a title, so it counts only if no header follows.
    """
    title: Header | None = None
    for line, (above, text) in enumerate(zip(["", *head], head, strict=False), 1):
        if not (header := as_header(line, text)):
            continue
        # If the line above has at least as many cells, this line is probably data and not the
        # header.
        is_under_a_row = _count_filled(_names(above, header.delimiter)) >= header.column_count
        if header.column_count == 1:
            title = title or header
        elif header.is_unmistakable or not (is_under_a_row or (title and header.is_prose)):
            return header
    if title:
        return title
    raise SetupError(
        f"{path} has no header with a column named prompt in its first {len(head)} lines.",
        "Add one; id and system are optional columns. Or save it as .txt, one prompt per line.",
    )


def read(
    path: Path, lines: Iterable[str], header: Header, ignored: Collection[str]
) -> Iterator[Entry]:
    """Yield an entry for each row below the header that is not blank."""
    names = [name or f"column_{number}" for number, name in enumerate(header.names, 1)]
    rows = Rows(
        path,
        islice(lines, header.line, None),
        first_line=header.line + 1,
        delimiter=header.delimiter if len(names) > 1 else _NO_DELIMITER,
        is_tsv=header.delimiter == "\t" if len(names) > 1 else path.suffix.lower() == ".tsv",
        columns=len(names),
        id_column=next((names.index(name) for name in ID_NAMES if name in names), None),
    )
    number = header.line
    try:
        if doubled := [name for name in _KNOWN_NAMES if names.count(name) > 1]:
            raise BadLine(f"two columns are named {doubled[0]}")
        for number, row in rows:
            if any(cell.strip() for cell in row[len(names) :]):
                raise BadLine(f"it has more cells than the header's {len(names)}; quote its text")
            if any(cell.strip() for cell in row) and not _repeats_header(header, row):
                cells = input_line.filled(_values(names, row, ignored), ignored)
                yield input_line.from_fields(number, cells, earlier_options=())
    except BadLine as error:
        raise error.at(path, number) from None


def _values(
    names: list[str], row: list[str], ignored: Collection[str]
) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(names, row, strict=False):
        # pandas writes its row numbers in a first column that has no name.
        is_row_number = name in ("column_1", "unnamed_0") and cell.isdecimal()
        if is_row_number or name in ignored or not cell.strip():
            continue
        if name not in options.OPTIONS:
            yield name, cell.strip() if name in ID_NAMES else cell
            continue
        try:
            yield name, options.from_cell(name, cell)
        except ValueError as wanted:
            hint = f"Write {wanted}. If it is no option of the request, add --ignore-fields {name}."
            raise BadLine(f"its {name} is {cell[:40]!r}", hint=hint) from None


def _repeats_header(header: Header, row: list[str]) -> bool:
    """Return whether a row is the header again, as happens when two files are concatenated."""
    return (
        len(row) > 1
        and len(row[0]) < 100
        and list(map(input_line.normalize_name, row)) == header.names
    )


def _count_filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell)


def _names(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text[:_MAX_HEADER_LENGTH].rstrip("\r\n")], delimiter=delimiter), [])
    return list(map(input_line.normalize_name, cells))
