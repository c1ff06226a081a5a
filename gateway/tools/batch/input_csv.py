"""Prompts in a table, as a spreadsheet saves it."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from engines.errors import SetupError
from gateway.tools.batch import input_line
from gateway.tools.batch.input_line import ID_NAMES, PROMPT_NAMES, SYSTEM_NAMES, BadLine, Entry

HEADER_WITHIN_LINES = 50
MAX_CELL_LENGTH = 64 << 20
_MAX_HEADER_LENGTH = 10_000
_KNOWN = {*PROMPT_NAMES, *ID_NAMES, *SYSTEM_NAMES}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # with one column, a comma in a prompt is just a comma


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # after its delimiters, as prose is

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_terse(self) -> bool:
        """Whether each cell is one word, or a name that is known."""
        return all(name in _KNOWN or "_" not in name for name in self.names)

    @property
    def is_prose(self) -> bool:
        return self.is_spaced and not self.is_terse

    @property
    def is_unmistakable(self) -> bool:
        """Words such as `text` and `id` also turn up in rows, and in prose."""
        is_marked = "prompt" in self.names or (self.is_terse and len(_KNOWN & set(self.names)) > 1)
        return self.width > 1 and is_marked and not self.is_prose


def as_header(line: int, text: str) -> Header | None:
    """The line's best reading as one, if any has a column of prompts."""
    readings = (Header(line, mark, _names(text, mark), f"{mark} " in text) for mark in _DELIMITERS)
    headers = (header for header in readings if set(header.names) & set(PROMPT_NAMES))
    return max(headers, key=lambda h: (len(_KNOWN & set(h.names)), len(h.names)), default=None)


def find_header(path: Path, head: Sequence[str]) -> Header:
    """The first line that can be one. A title may stand above it, even one that says "Prompts"."""
    title: Header | None = None
    for line, (above, text) in enumerate(zip(["", *head], head, strict=False), 1):
        if not (header := as_header(line, text)):
            continue
        is_under_a_row = sum(map(bool, _names(above, header.delimiter))) >= header.width
        if header.width == 1:
            title = title or header
        elif header.is_unmistakable or not (is_under_a_row or (title and header.is_prose)):
            return header
    if title:
        return title
    raise SetupError(
        f"{path} has no header with a column named prompt in its first {len(head)} lines.",
        "Add one; id and system are optional columns. Or save it as .txt, a prompt a line.",
    )


def read(path: Path, lines: Iterable[str], header: Header) -> Iterator[Entry]:
    names, number = header.names, header.line
    csv.field_size_limit(MAX_CELL_LENGTH)
    rows = csv.reader(
        islice(lines, header.line, None),
        delimiter=header.delimiter if names[1:] else _NO_DELIMITER,
        strict=True,
        skipinitialspace=True,
    )
    try:
        if doubled := [name for name in _KNOWN if names.count(name) > 1]:
            raise BadLine(f"two columns are named {doubled[0]}")
        number += 1
        for row in rows:
            if any(cell.strip() for cell in row[len(names) :]):
                raise BadLine(f"it has more cells than the header's {len(names)}; quote its text")
            if any(cell.strip() for cell in row) and not _repeats(header, row):
                cells = dict(zip(names, chain(row, [""] * len(names)), strict=False))
                cells |= {name: cells[name].strip() for name in ID_NAMES if name in cells}
                yield input_line.from_fields(number, cells)
            number = header.line + rows.line_num + 1
    except BadLine as error:
        raise error.at(path, number) from None
    except csv.Error as error:
        hint = 'Put a cell that begins with " in quotes as a whole, and double its own.'
        raise SetupError(f"{path}, line {number}: {error}.", hint) from None


def _repeats(header: Header, row: list[str]) -> bool:
    """As where two files were joined."""
    return len(row) > 1 and len(row[0]) < 100 and list(map(input_line.plain, row)) == header.names


def _names(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text[:_MAX_HEADER_LENGTH].rstrip("\r\n")], delimiter=delimiter), [])
    return list(map(input_line.plain, cells))
