"""Makes a prompt from a row, as `--prompt 'Classify: {Title}'` asks."""

import json
import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

from engines.errors import SetupError
from engines.text import printable
from gateway.batches.input_line import BadLine, InputEntry, Row, id_of, normalize_name

log = logging.getLogger(__name__)

MAX_NAMED_COLUMNS = 20
MAX_WARNINGS = 5
BRACES_HINT = "For a brace that is text, write {{ or }}."
# str.format would read the dot in {No.} and the colon in {Q1: Age} as its own syntax.
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|([{}])")


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._text, self._empty_rows = text, 0
        marks = _BRACES.findall(text)
        if stray := next((brace for _, brace in marks if brace), None):
            raise SetupError(f"--prompt has a {stray} that is around no name.", BRACES_HINT)
        self.names = list(dict.fromkeys(name for name, _ in marks if name))
        if not self.names:
            cause = "--prompt names no column, so every request would be the same."
            raise SetupError(cause, "Name one in single braces, as in 'Classify: {Title}'.")

    def missing_from(self, labels: Sequence[str]) -> list[str]:
        return [name for name in self.names if not _columns(name, labels)]

    def entry(self, line: int, row: Row, ignored: Collection[str]) -> InputEntry:
        """Build a row's request. No column sets an option: a `model` column may list cars."""
        labels = tuple(label for label, _ in row)
        cells = {name: as_text(row[_column_of(name, labels)][1]) for name in self.names}
        prompt = _BRACES.sub(lambda mark: cells[mark[1]] if mark[1] else mark[0][0], self._text)
        if not prompt.strip():
            raise BadLine(f"its {quoted(self.names)} is empty, so it has no prompt")
        if not any(map(str.strip, cells.values())):
            # Warn, because a row whose template columns are all empty may be a total, and not data.
            self._empty_rows += 1
            if self._empty_rows <= MAX_WARNINGS:
                log.warning("Line %d is sent with nothing in %s", line, quoted(self.names))
        return InputEntry(line, id_of(line, row, ignored), prompt)


def as_text(value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{printable(name[:40])}"' for name in names[:MAX_NAMED_COLUMNS])


def _column_of(name: str, labels: Sequence[str]) -> int:
    match _columns(name, labels):
        case [column]:
            return column
        case []:
            hint = f"It has {quoted(labels)}. {BRACES_HINT}"
            raise BadLine(f"it has no {quoted([name])}, which --prompt names", hint=hint)
    raise BadLine(f"two columns are named {quoted([name])}", hint="Rename one.")


def _columns(name: str, labels: Sequence[str]) -> list[int]:
    """Return the columns with this exact name, or else those that differ in case or punctuation."""
    exact = [column for column, label in enumerate(labels) if label.strip() == name.strip()]
    if exact or not (loose := normalize_name(name)):
        return exact
    return [column for column, label in enumerate(labels) if normalize_name(label) == loose]
