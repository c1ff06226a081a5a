"""Writes results as CSV: in fixed columns, or as the input's own table with the answers added."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from engines.text import spreadsheet_text
from gateway.batches.input_line import BadLine, Row
from gateway.batches.output_format import JsonLayout, Layout, Result, Verdict
from gateway.batches.prompt_template import as_text
from gateway.batches.reply_schema import ReplySchema
from gateway.batches.spool import SpooledRequest
from gateway.batches.table_rows import MAX_CELL_LENGTH

# Excel needs the byte order mark to read a file as UTF-8.
_BOM = "\ufeff".encode()
_UNSUPPORTED_SUFFIXES = (".tsv", ".xls", ".xlsx", ".parquet", ".gz", ".zst", ".zip")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
MAX_COLUMNS = 2000
# A cell that starts with + or - gets an apostrophe, so that a spreadsheet won't run it as a
# formula. Numbers are exempt, because the apostrophe would turn them into text.
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?%?")


def layout_for(
    path: Path, schema: ReplySchema | None = None, *, has_template: bool = False
) -> Layout:
    suffix = path.suffix.lower()
    if suffix in _DELIMITERS and (has_template or schema):
        return TableLayout(_DELIMITERS[suffix], schema)
    if str(path) == "-" or suffix in _UNSUPPORTED_SUFFIXES:
        raise SetupError(f"Results can't go to {path}.", "Name a .jsonl or .csv file.")
    return CsvLayout() if suffix == ".csv" else JsonLayout(schema.check if schema else None)


def _csv_row(cells: Iterable[str], delimiter: str = ",") -> bytes:
    csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue().encode(errors="backslashreplace")


def _csv_cells(row: bytes, delimiter: str = ",") -> list[str]:
    csv.field_size_limit(MAX_CELL_LENGTH)
    try:
        return next(csv.reader([row.decode(errors="replace")], delimiter=delimiter))
    except csv.Error as error:
        raise ValueError(error) from None


class CsvLayout:
    _COLUMNS = "id status custom_id text finish_reason prompt_tokens output_tokens error"
    header = _BOM + _csv_row(_COLUMNS.split())
    has_quotes = True

    def start_of(self, id_prefix: str) -> bytes:
        return f'"{id_prefix}'.encode()

    def encode(self, name: str, request: SpooledRequest, result: Result) -> bytes:
        # A failure with HTTP 200 gets status 0, or a resumed job would take it for a success.
        status = result.status if (result.status == 200) == (result.problem is None) else 0
        usage = result.reply.get("usage") or {}
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        cells = name, status, request.custom_id, result.text, result.finish_reason, *counts
        return _csv_row(map(spreadsheet_text, (*cells, result.problem)))

    def decode(self, content: bytes) -> tuple[str, Verdict]:
        name, status, _, _, finish_reason, *_ = _csv_cells(content)
        served = Verdict.of(is_cut_off=finish_reason == "length")
        return name, served if status == "200" else Verdict.FAILED


class TableLayout:
    """The input's table with the answers added. A last column of ids lets the job be resumed."""

    has_quotes = True

    def __init__(self, delimiter: str, schema: ReplySchema | None) -> None:
        self._delimiter, self._schema = delimiter, schema
        self._fields = schema.fields if schema else []
        # Column labels may repeat, so a column's key is its label and which occurrence it is.
        self._columns: dict[tuple[str, int], None] = {}

    def keep(self, row: Row) -> bytes:
        """Note a row's columns, and return its cells as JSON. Pass every row before writing any."""
        seen: Counter[str] = Counter()
        cells = {}
        for label, value in row:
            seen[label] += 1
            cells[label, seen[label]] = as_text(value)
        self._columns |= dict.fromkeys(cells)
        if len(self._columns) > MAX_COLUMNS:
            raise BadLine(f"the table would have over {MAX_COLUMNS} columns")
        return json.dumps([cells.get(column, "") for column in self._columns]).encode()

    @cached_property
    def header(self) -> bytes:
        labels = [label for label, _ in self._columns]
        taken = {label.casefold() for label in labels}
        for name in ("answer", *self._fields, "answer_status", "answer_error", "answer_id"):
            names = (name if n == 1 else f"{name}_{n}" for n in count(1))
            labels.append(next(each for each in names if each.casefold() not in taken))
            taken.add(labels[-1].casefold())
        return _BOM + self._row(labels)

    def start_of(self, id_prefix: str) -> bytes:
        return b'"'

    def encode(self, name: str, request: SpooledRequest, result: Result) -> bytes:
        cells = json.loads(request.cells)
        cells += [""] * (len(self._columns) - len(cells))
        answer, value, error, verdict = result.text, None, result.problem, Verdict.FAILED
        if error is None:
            value, error = self._schema.check(answer) if self._schema else (None, None)
            verdict = Verdict.of(is_cut_off=result.finish_reason == "length", is_unfit=bool(error))
        members = value if isinstance(value, dict) else {}
        # If the schema is an enum of strings, the reply is a JSON string. Drop its quotes.
        answer = value if isinstance(value, str) else answer
        return self._row([*cells, answer, *map(members.get, self._fields), verdict, error, name])

    def decode(self, content: bytes) -> tuple[str, Verdict]:
        *_, verdict, _, name = _csv_cells(content, self._delimiter)
        return name, Verdict(verdict)

    def _row(self, values: list[Any]) -> bytes:
        texts = map(as_text, values)
        cells = (text if _NUMBER.fullmatch(text) else spreadsheet_text(text) for text in texts)
        return _csv_row(cells, self._delimiter)
