"""Reads prompts from the files that people keep them in."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from gateway.api.routes import ROUTES
from gateway.config.files import all_lines, numbered_lines

MAX_LINE_BYTES = 64 << 20
MAX_ID_LENGTH = 512
HEADER_WITHIN_LINES = 50

_URLS = [route.path for route in ROUTES if not route.multipart]
_PROMPT_NAMES = ("prompt", "prompts", "question", "input", "text")  # the first present counts
_ID_NAMES = ("custom_id", "id")
_OPTIONS = (
    "model",
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "response_format",
    "tools",
)
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"


@dataclass(slots=True)
class Entry:
    line: int
    custom_id: str
    prompt: str | None = None
    system: str | None = None
    url: str = "/v1/chat/completions"
    body: dict[str, Any] = field(default_factory=dict)


class _BadLine(Exception):
    pass


def read(path: Path) -> Iterator[Entry]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _csv(path)
    lines = numbered_lines(path, MAX_LINE_BYTES)
    first = list(islice(lines, 1))
    lines = chain(first, lines)
    if suffix in (".jsonl", ".ndjson", ".json") or (first and _is_object(first[0][1])):
        return _jsonl(path, lines)
    return (Entry(number, f"line-{number}", line) for number, line in lines)


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _jsonl(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Entry]:
    for number, line in lines:
        try:
            yield _from_json(number, json.loads(line))
        except (ValueError, RecursionError) as error:
            cause = (
                f"{path}, line {number}: this is not JSON ({getattr(error, 'msg', 'too large')})."
            )
            raise SetupError(cause, "Write one whole object on each line.") from None
        except _BadLine as error:
            raise SetupError(f"{path}, line {number}: {error}.", "Mend or remove it.") from None


def _from_json(number: int, value: Any) -> Entry:
    if not isinstance(value := {"prompt": value} if isinstance(value, str) else value, dict):
        raise _BadLine("this is neither an object nor a string")
    fields = {_plain(name): member for name, member in value.items() if member is not None}
    if "body" not in fields and "url" not in fields:
        entry = _from_fields(number, fields)
        entry.body |= {name: fields[name] for name in _OPTIONS if name in fields}
        return entry
    if fields.get("url") not in _URLS or str(fields.get("method", "POST")).upper() != "POST":
        raise _BadLine(f"it must POST to a url among {', '.join(_URLS[:4])} and their like")
    if not isinstance(fields.get("body"), dict) or not fields["body"]:
        raise _BadLine("its body must be an object with the request in it")
    return Entry(number, _id(number, fields), url=fields["url"], body=fields["body"])


def _from_fields(number: int, fields: Mapping[str, Any]) -> Entry:
    if not isinstance(system := fields.get("system"), str | None):
        raise _BadLine("its system must be text")
    if isinstance(messages := fields.get("messages"), list) and messages:
        return Entry(number, _id(number, fields), system=system, body={"messages": messages})
    prompt = next((fields[name] for name in _PROMPT_NAMES if name in fields), None)
    if not isinstance(prompt, str) or not prompt.strip():
        raise _BadLine("it has no text as its prompt, and no messages")
    return Entry(number, _id(number, fields), prompt, system or None)


def _id(number: int, fields: Mapping[str, Any]) -> str:
    given = next((fields[name] for name in _ID_NAMES if name in fields), "")
    if type(given) not in (str, int) or len(str(given)) > MAX_ID_LENGTH:
        raise _BadLine(f"its id must be a number, or text of up to {MAX_ID_LENGTH} characters")
    return str(given) or f"line-{number}"


def _plain(name: str) -> str:
    """A heading, however it was typed."""
    if name.isascii() and name.isidentifier():
        return name.lower()
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def _csv(path: Path) -> Iterator[Entry]:
    lines = all_lines(path, MAX_LINE_BYTES)
    head = list(islice(lines, HEADER_WITHIN_LINES))
    above, delimiter, names = _find_header(path, head)
    csv.field_size_limit(MAX_LINE_BYTES)
    rows = csv.reader(
        chain(head[above:], lines), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    number = above + 1
    try:
        for row in rows:
            is_heading = len(row) > 1 and len(row[0]) < 100 and list(map(_plain, row)) == names
            if any(cell.strip() for cell in row[len(names) :]):
                raise _BadLine(f"it has more cells than the header's {len(names)}; quote its text")
            if any(cell.strip() for cell in row) and not is_heading:
                cells = dict(zip(names, chain(row, [""] * len(names)), strict=False))
                cells |= {name: cells[name].strip() for name in _ID_NAMES if name in cells}
                yield _from_fields(number, cells)
            number = above + rows.line_num + 1
    except (csv.Error, _BadLine) as error:
        raise SetupError(f"{path}, line {number}: {error}.", "Mend or remove it.") from None


def _find_header(path: Path, head: list[str]) -> tuple[int, str, list[str]]:
    """How many lines it ends, the delimiter, and the columns. A title may stand above it."""
    found = []
    for number, text in enumerate(head, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text[:10_000].rstrip("\r\n")], delimiter=delimiter), [])
            if set(names := list(map(_plain, cells))) & set(_PROMPT_NAMES):
                known = set(names) & {*_PROMPT_NAMES, *_ID_NAMES, "system"}
                # With one column, a comma in a prompt is just a comma.
                found.append(
                    (
                        len(known),
                        -number,
                        len(names),
                        delimiter if names[1:] else _NO_DELIMITER,
                        names,
                    )
                )
    if not found:
        raise SetupError(
            f"{path} has no header with a column named prompt in its first {len(head)} lines.",
            "Add one; id and system are optional columns. Or save it as .txt, a prompt a line.",
        )
    _, line, _, delimiter, names = max(found)
    if doubled := [n for n in (*_PROMPT_NAMES, *_ID_NAMES, "system") if names.count(n) > 1]:
        raise SetupError(
            f"{path}, line {-line}: two columns are named {doubled[0]}.", "Rename one."
        )
    return -line, delimiter, names
