"""Reads a batch's input as JSON lines, a table or plain text, and logs which format it chose."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from gateway.config.files import all_lines, numbered
from gateway.tools.batch import input_csv, input_line
from gateway.tools.batch.input_line import BadLine, Entry, normalize_name

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 64 << 20
MAX_NAMED_FIELDS = 20
_JSON_OBJECT = re.compile(r'\s*\{\s*".*\}\s*$')
_JSON_ARRAY = re.compile(r'\s*\[\s*($|\{|")')

# Is told of each bad line, with its number. Reading goes on unless it raises.
OnFault = Callable[[int, BadLine], None]


def stop_at_fault(path: Path) -> OnFault:
    def stop(line: int, fault: BadLine) -> None:
        raise fault.at(path, line) from None

    return stop


def read(path: Path, ignored_fields: Collection[str] = ()) -> Iterator[Entry]:
    """Yield the requests in a file. The path "-" means standard input."""
    ignored = set(map(normalize_name, ignored_fields))
    format_name, entries = _open(Path("/dev/stdin") if str(path) == "-" else path, ignored)
    count = 0
    unused: set[str] = set()
    for count, entry in enumerate(entries, 1):  # noqa: B007
        if len(unused) < MAX_NAMED_FIELDS:
            unused.update(entry.unused)
        yield entry
    log.info("Read %d request(s) from %s, as %s", count, path, format_name)
    if unused:
        log.warning("These fields of %s are not sent to the model: %s", path, listed(unused))


def listed(names: Collection[str]) -> str:
    return ",".join(name[:40] or "_" for name in sorted(names)[:MAX_NAMED_FIELDS])


def read_api_input(path: Path, endpoint: str, on_fault: OnFault) -> Iterator[Entry]:
    """Yield the requests in a file that was uploaded to the Files API."""
    as_entry = partial(input_line.from_api_line, endpoint=endpoint)
    return _jsonl(all_lines(path, MAX_LINE_BYTES), as_entry, on_fault)


def _open(path: Path, ignored: Collection[str]) -> tuple[str, Iterator[Entry]]:
    """Return the name of the file's format, and the file's entries.

    The suffix decides the format, or else the first line does. The file is read only once, because
    it may be a pipe.
    """
    suffix = path.suffix.lower()
    rest = all_lines(path, MAX_LINE_BYTES)
    head = list(islice(rest, input_csv.HEADER_WITHIN_LINES))
    lines = chain(head, rest)
    number, first = next(numbered(head), (0, ""))
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_OBJECT.match(first):
        if _JSON_ARRAY.match(first):
            hint = "Write an element on each line, as `jq -c '.[]'` does."
            raise SetupError(f"{path} is a JSON array.", hint)
        as_entry = partial(input_line.from_json, ignored=ignored)
        return "JSON lines", _jsonl(lines, as_entry, stop_at_fault(path))
    header = input_csv.as_header(number, first)
    if suffix in (".csv", ".tsv") or (header and header.is_unmistakable):
        header = input_csv.find_header(path, head)
        entries = input_csv.read(path, lines, header, ignored)
        return f"a table whose header is line {header.line}", entries
    return "text, one prompt per line", (Entry(n, f"line-{n}", text) for n, text in numbered(lines))


def _jsonl(
    lines: Iterable[str], as_entry: Callable[[int, Any], Entry], on_fault: OnFault
) -> Iterator[Entry]:
    for number, line in numbered(lines):
        try:
            yield as_entry(number, json.loads(line))
        except (ValueError, RecursionError) as error:
            cause = f"this is not JSON ({getattr(error, 'msg', 'too large')})"
            hint = "Write one whole object on each line."
            on_fault(number, BadLine(cause, "invalid_json_line", hint=hint))
        except BadLine as fault:
            on_fault(number, fault)
