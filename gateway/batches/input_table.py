"""Reads prompts from a CSV or TSV file, as a spreadsheet saves it."""

import csv
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import msgspec

from engines.errors import SetupError
from gateway.batches import input_line, table_rows
from gateway.batches.input_line import ID_NAMES, BadLine, InputEntry, Row, normalize_name
from gateway.batches.prompt_template import BRACES_HINT, PromptTemplate, quoted
from gateway.config.files import LineError, numbered

log = logging.getLogger(__name__)

HEADER_WITHIN_LINES = 50
_MAX_HEADER_LENGTH = 100_000
_DELIMITERS = ",;\t|"
_PROMPT_NAMES = {*input_line.PROMPT_NAMES, input_line.INSTRUCTION}
_KNOWN_NAMES = {*_PROMPT_NAMES, *ID_NAMES, *input_line.SYSTEM_NAMES}
_EXAMPLES = {int: "a whole number", float: "a number such as 0.7", bool: "true or false"}


class Header:
    """A line of the file, read as a table's header with one particular delimiter."""

    def __init__(self, line: int, text: str, delimiter: str, below: Iterable[str] = ()) -> None:
        self.line, self.delimiter = line, delimiter
        try:
            # A label that is wrapped in a spreadsheet's cell goes on in the lines below.
            self.labels, line_count = _labels(chain([text], below), delimiter, strict=True)
        except csv.Error:
            # A stray quote must not swallow the rows below.
            self.labels, line_count = _labels([text], delimiter, strict=False)
        self.last_line = line + line_count - 1
        self.names = names = list(map(normalize_name, self.labels))
        self._fields = [name or f"column_{number}" for number, name in enumerate(names, 1)]
        self.width = sum(map(bool, names))
        self.known_count = len(_KNOWN_NAMES.intersection(names))
        has_only_words = all(name in _KNOWN_NAMES or "_" not in name for name in names)
        self.has_spaces = f"{delimiter} " in text
        self.is_prose = self.has_spaces and not has_only_words
        # One known name does not prove a header, since words such as `text` occur in prompts.
        has_proof = "prompt" in names or (has_only_words and self.known_count > 1)
        self.is_unmistakable = has_proof and self.width > 1 and not self.is_prose

    def rows(self, path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Row]]:
        """Yield each row below the header that is not blank, with its line's number."""
        below, repeats = islice(enumerate(lines, 1), self.last_line, None), 0
        for line, cells in table_rows.rows(path, below, self.delimiter, self.names):
            if not any(map(str.strip, cells)):
                continue
            # Concatenated CSV files repeat the header. Skip it, but warn in case it was real data.
            if len(cells) > 1 and [normalize_name(cell[:100]) for cell in cells] == self.names:
                if (repeats := repeats + 1) <= table_rows.MAX_WARNINGS:
                    log.warning("%s, line %d repeats the header, and is left out", path, line)
            elif any(map(str.strip, cells[len(self.names) :])):
                problem = f"it has more cells than the header's {len(self.names)}; quote its text"
                raise LineError(path, line, problem, BadLine.hint)
            else:
                yield line, list(zip(self.labels, chain(cells, repeat("")), strict=False))

    def entry(self, line: int, row: Row, ignored: Collection[str]) -> InputEntry:
        cells = zip(self._fields, (cell for _, cell in row), strict=True)
        values = ((name, _value(name, cell)) for name, cell in cells if name not in ignored)
        entry = input_line.from_fields(line, input_line.filled(values, ignored))
        entry.is_table_row = True
        return entry


def find_header(path: Path, head: Sequence[str], template: PromptTemplate | None) -> Header | None:
    """Return the header among a file's first lines, or None if the file is plain text."""
    is_table = path.suffix.lower() in (".csv", ".tsv")
    line, first = next(numbered(head), (0, ""))
    if not template:
        header = _as_header(line, first, head[line:])
        if not (is_table or (header and header.is_unmistakable)):
            return None
        header = _header_with_a_prompt(path, head)
        if doubled := [name for name in _KNOWN_NAMES if header.names.count(name) > 1]:
            raise LineError(path, header.line, f"two columns are named {doubled[0]}", BadLine.hint)
        return header
    # A plain text file counts as one column named `text`. So if that is all that the template
    # needs, the file is a table only if its first line looks like a header.
    if not (is_table or template.missing_from(["text"])):
        header = _header_with(template, head[:line])
        return header if header and not header.has_spaces else None
    if header := _header_with(template, head):
        return header
    raise _missing_columns(path, template, head)


def _labels(lines: Iterable[str], delimiter: str, *, strict: bool) -> tuple[list[str], int]:
    """Return the cells of the first row, and how many lines it takes."""
    csv.field_size_limit(table_rows.MAX_CELL_LENGTH)
    cut = (each[:_MAX_HEADER_LENGTH] for each in lines)
    reader = csv.reader(cut, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return [label.strip() for label in next(reader, [])], reader.line_num


def _as_header(line: int, text: str, below: Sequence[str]) -> Header | None:
    """Read a line as a header with the best delimiter, or return None if no column is a prompt."""
    readings = (Header(line, text, delimiter, below) for delimiter in _DELIMITERS)
    headers = (header for header in readings if _PROMPT_NAMES.intersection(header.names))
    return max(headers, key=lambda header: (header.known_count, len(header.names)), default=None)


def _header_with_a_prompt(path: Path, head: Sequence[str]) -> Header:
    """Return the first line that can be the table's header.

    A line with the single cell "Prompts" may be a title, so it counts only if no header follows.
    """
    title: Header | None = None
    for line, (above, text) in enumerate(zip(["", *head], head, strict=False), 1):
        if not (header := _as_header(line, text, head[line:])):
            continue
        # A title above a header has fewer cells. If the line above has as many, this line is data.
        is_under_a_row = Header(line - 1, above, header.delimiter).width >= header.width
        if header.width == 1:
            title = title or header
        elif header.is_unmistakable or not (is_under_a_row or (title and header.is_prose)):
            return header
    if title:
        return title
    raise SetupError(
        f"{path} has no header with a column named prompt in its first {len(head)} lines.",
        "Name its columns in a --prompt such as 'Classify: {Title}', or add that header. "
        "Or save it as .txt, one prompt per line.",
    )


def _header_with(template: PromptTemplate, head: Sequence[str]) -> Header | None:
    """Return the first line that has all the columns of a template."""
    headers = [each for each in _readings(head) if not template.missing_from(each.labels)]
    for header in headers:
        # A line with one cell may be a title, so prefer a later line with several. But a later line
        # with spaces after its commas may be a sentence, so it needs a blank line above it.
        is_set_apart = header is headers[0] or not head[header.line - 2].strip()
        if header.width > 1 and (is_set_apart or not header.has_spaces):
            return header
    return headers[0] if headers else None


def _missing_columns(path: Path, template: PromptTemplate, head: Sequence[str]) -> SetupError:
    def likeness(header: Header) -> tuple[int, int]:
        return -len(template.missing_from(header.labels)), header.width

    if not (header := max(_readings(head), key=likeness, default=None)):
        return SetupError(f"{path} is empty.", "Is it the right file?")
    cause = f"{path} has no column {quoted(template.missing_from(header.labels))} for --prompt."
    return SetupError(cause, f"Line {header.line} has {quoted(header.labels)}. {BRACES_HINT}")


def _readings(head: Sequence[str]) -> Iterator[Header]:
    """Yield each line parsed with each delimiter, beginning with the one that gives most cells."""
    for line, text in enumerate(head, 1):
        readings = (Header(line, text, delimiter, head[line:]) for delimiter in _DELIMITERS)
        yield from sorted(readings, key=lambda header: -len(header.labels))


def _value(name: str, cell: str) -> Any:
    """Return a cell's value in the type that its column needs, or None if it sets nothing."""
    text, kind = cell.strip(), input_line.OPTIONS.get(name)
    # pandas writes its row numbers in a first column that has no name.
    if not text or (name in ("column_1", "unnamed_0") and text.isdecimal()):
        return None
    if not kind:
        return text if name in ID_NAMES else cell
    if kind is str or (name in ("stop", "tool_choice") and not text.startswith(('["', '{"'))):
        # A stop string is not stripped, because its spaces may be intended.
        return cell if name == "stop" else text
    if kind in _EXAMPLES:
        # A spreadsheet writes TRUE, and pandas writes 5.0 in a column of whole numbers with gaps.
        text = text.lower().removesuffix(".0")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError):
        wanted = _EXAMPLES.get(kind, "JSON")
        hint = f"Write {wanted}. If it is no option of the request, add --ignore-fields {name}."
        raise BadLine(f"its {name} is {cell[:40]!r}", hint=hint) from None
