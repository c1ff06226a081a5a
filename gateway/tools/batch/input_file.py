"""Reads prompts from the files that people keep them in, and says how it has read them."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from engines.errors import SetupError
from gateway.config.files import all_lines, numbered
from gateway.tools.batch import input_csv, input_line
from gateway.tools.batch.input_line import BadLine, Entry

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 64 << 20
MAX_NAMED_FIELDS = 20
_OBJECT, _ARRAY = re.compile(r'\s*\{\s*".*\}\s*$'), re.compile(r'\s*\[\s*($|\{|")')


def read(path: Path) -> Iterator[Entry]:
    form, found = _open(Path("/dev/stdin") if str(path) == "-" else path)
    count, unused = 0, set[str]()
    for count, entry in enumerate(found, 1):  # noqa: B007
        if len(unused) < MAX_NAMED_FIELDS:
            unused.update(entry.unused)
        yield entry
    log.info("Read %d request(s) from %s, as %s", count, path, form)
    if names := [name[:40] or "(unnamed)" for name in sorted(unused)[:MAX_NAMED_FIELDS]]:
        log.warning("These fields of %s are not sent to the model: %s", path, ", ".join(names))


def _open(path: Path) -> tuple[str, Iterator[Entry]]:
    """By its suffix, or else by its first line. It may be a pipe, so it is read once."""
    rest, suffix = all_lines(path, MAX_LINE_BYTES), path.suffix.lower()
    head = list(islice(rest, input_csv.HEADER_WITHIN_LINES))
    lines, (number, first) = chain(head, rest), next(numbered(head), (0, ""))
    if suffix in (".jsonl", ".ndjson", ".json") or _OBJECT.match(first):
        if _ARRAY.match(first):
            hint = "Write an element on each line, as `jq -c '.[]'` does."
            raise SetupError(f"{path} is a JSON array.", hint)
        return "JSON lines", _jsonl(path, lines)
    header = input_csv.as_header(number, first)
    if suffix in (".csv", ".tsv") or (header and header.is_unmistakable):
        header = input_csv.find_header(path, head)
        return f"a table whose header is line {header.line}", input_csv.read(path, lines, header)
    return "text, a prompt a line", (Entry(n, f"line-{n}", text) for n, text in numbered(lines))


def _jsonl(path: Path, lines: Iterable[str]) -> Iterator[Entry]:
    for number, line in numbered(lines):
        try:
            yield input_line.from_json(number, json.loads(line))
        except (ValueError, RecursionError) as error:
            cause = f"this is not JSON ({getattr(error, 'msg', 'too large')})"
            hint = "Write one whole object on each line."
            raise SetupError(f"{path}, line {number}: {cause}.", hint) from None
        except BadLine as error:
            raise error.at(path, number) from None
