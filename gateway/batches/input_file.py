"""Reads a batch's input as JSON lines, a table or plain text, and logs which format it chose."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from engines.errors import SetupError
from gateway.batches import input_table
from gateway.batches.input_line import InputEntry, Row, at_line, from_json, json_row, normalize_name
from gateway.batches.prompt_template import PromptTemplate
from gateway.config.files import all_lines, numbered

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 64 << 20
MAX_NAMED_FIELDS = 20
_JSON_OBJECT = re.compile(r'\s*\{\s*".*\}\s*$')
_JSON_ARRAY = re.compile(r'\s*\[\s*($|\{|")')

# A function that builds a request from a line number, a row, and the field names to ignore.
_Build = Callable[[int, Row, Collection[str]], InputEntry]


def read(
    path: Path, ignored_fields: Collection[str] = (), template: PromptTemplate | None = None
) -> Iterator[InputEntry]:
    """Yield the requests in a file. The path "-" means standard input."""
    ignored = set(map(normalize_name, ignored_fields))
    source = Path("/dev/stdin") if str(path) == "-" else path
    format_name, rows, build = _open(source, template)
    count = 0
    unused: set[str] = set()
    for line, row in rows:
        with at_line(source, line):
            entry = (template.entry if template else build)(line, row, ignored)
        entry.row = row
        count += 1
        if len(unused) < MAX_NAMED_FIELDS:
            unused.update(entry.unused)
        yield entry
    log.info("Read %d request(s) from %s, as %s", count, path, format_name)
    if unused:
        log.warning("These fields of %s are not sent to the model: %s", path, listed(unused))


def listed(names: Collection[str]) -> str:
    return ",".join(name[:40] or "_" for name in sorted(names)[:MAX_NAMED_FIELDS])


def _open(
    path: Path, template: PromptTemplate | None
) -> tuple[str, Iterator[tuple[int, Row]], _Build]:
    """Return the file's format, its numbered rows, and the function that builds a request from one.

    The suffix decides the format, or else the first line does. The file is read only once, because
    it may be a pipe.
    """
    rest = all_lines(path, MAX_LINE_BYTES)
    head = list(islice(rest, input_table.HEADER_WITHIN_LINES))
    lines = chain(head, rest)
    _, first = next(numbered(head), (0, ""))
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _JSON_OBJECT.match(first):
        if _JSON_ARRAY.match(first):
            hint = "Write an element on each line, as `jq -c '.[]'` does."
            raise SetupError(f"{path} is a JSON array.", hint)
        return "JSON lines", _json_rows(path, lines), from_json
    if header := input_table.find_header(path, head, template):
        return f"a table whose header is line {header.line}", header.rows(path, lines), header.entry
    rows = ((line, [("text", text)]) for line, text in numbered(lines))
    return "text, one prompt per line", rows, _from_text


def _json_rows(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Row]]:
    for line, text in numbered(lines):
        with at_line(path, line):
            yield line, json_row(text)


def _from_text(line: int, row: Row, _ignored: Collection[str]) -> InputEntry:
    [(_, text)] = row
    return InputEntry(line, f"line-{line}", text)
