"""The output file, which is also the record of what has been done.

Each result's id is batch_req_v1_JOB_NUMBER. So the file alone says whose it is and what is left,
and there is no second file to fall out of step with it.
"""

import csv
import fcntl
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import SetupError
from engines.paths import expand
from gateway.batch.work import Request

_COLUMNS = (
    "id",
    "status",
    "custom_id",
    "text",
    "finish_reason",
    "prompt_tokens",
    "output_tokens",
    "error",
)
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+@\-\uff1d\uff0b\uff20\uff0d]")


@dataclass(frozen=True)
class Outcome:
    status: int  # 0 if no reply came
    body: Any = None
    request_id: str = ""
    problem: str | None = None


class Results:
    def __init__(self, path: Path, identity: str, count: int) -> None:
        self.done = bytearray(count)
        self.failed = 0
        self._path = path
        self._prefix = f"batch_req_v1_{identity}_"
        self._is_csv = path.suffix.lower() == ".csv"
        try:
            self._file = expand(path).open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._take_stock()
        except BlockingIOError:
            raise SetupError(f"Another kvgate is writing {path}.", "Let it finish.") from None
        except OSError as error:
            raise SetupError(
                f"Can't use {path}: {error.strerror or error}.", "Name a file."
            ) from None

    def close(self) -> None:
        with suppress(OSError):  # already reported, by the write that failed
            self._file.close()

    def add(self, request: Request, outcome: Outcome) -> None:
        name = f"{self._prefix}{request.number}"
        record = (_as_csv if self._is_csv else _as_json)(name, request, outcome)
        try:
            self._file.write(record)
            self._file.flush()
        except OSError as error:
            cause = f"Can't write {self._path}: {error.strerror}."
            raise SetupError(cause, "Make room; the same command then goes on from here.") from None
        self.done[request.number] = 1
        self.failed += outcome.problem is not None

    def _take_stock(self) -> None:
        """Note what an earlier run has done, and cut off a record that it left half written."""
        header = "\ufeff".encode() + _row(_COLUMNS) if self._is_csv else b""
        opening = (f'"{self._prefix}' if self._is_csv else f'{{"id": "{self._prefix}').encode()
        ours = re.compile(re.escape(opening) + rb'(\d{1,12})",(?: "error": (null)|"(200)")?')
        self._file.seek(0)
        if not header.startswith(found := self._file.read(len(header))):
            raise self._not_ours()
        whole = len(header) if found == header else 0
        for record, is_whole in self._records():
            if not is_whole and opening.startswith(record.rstrip(b"\0")[: len(opening)]):
                break
            if not (match := ours.match(record)) or int(match[1]) >= len(self.done):
                raise self._not_ours()
            self.done[int(match[1])] = 1
            self.failed += not (match[2] or match[3])
            whole += len(record)
        self._file.truncate(whole)
        self._file.write(b"" if whole else header)
        self._file.flush()

    def _records(self) -> Iterator[tuple[bytes, bool]]:
        pieces: list[bytes] = []
        quotes = 0
        for line in self._file:
            pieces.append(line)
            quotes += line.count(b'"') if self._is_csv else 0
            if line.endswith(b"\n") and not quotes % 2:
                yield b"".join(pieces), True
                pieces = []
        if pieces:
            yield b"".join(pieces), False

    def _not_ours(self) -> SetupError:
        return SetupError(
            f"{self._path} holds something other than this job's results; another input, model or "
            "flag makes another job.",
            "Name another output, or remove that file.",
        )


def _as_json(name: str, request: Request, outcome: Outcome) -> bytes:
    error = {
        "code": f"http_{outcome.status}" if outcome.status else "no_reply",
        "message": outcome.problem,
    }
    response = {
        "status_code": outcome.status,
        "request_id": outcome.request_id,
        "body": outcome.body,
    }
    record = {
        "id": name,
        "error": None if outcome.problem is None else error,
        "custom_id": request.custom_id,
        "response": response if outcome.status else None,
    }
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _as_csv(name: str, request: Request, outcome: Outcome) -> bytes:
    body = outcome.body if outcome.problem is None and isinstance(outcome.body, dict) else {}
    usage, choices = body.get("usage") or {}, body.get("choices") or [{}]
    message = choices[0].get("message") or {}
    plain = len(choices) == 1 and not message.get("tool_calls")
    text = message.get("content", choices[0].get("text")) if plain else None
    if text is None and body:  # no one cell's worth of text, so all of it
        text = json.dumps(body, ensure_ascii=False)
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
    status = outcome.status if (outcome.status == 200) == (outcome.problem is None) else 0
    return _row(
        (
            name,
            status,
            request.custom_id,
            text,
            choices[0].get("finish_reason"),
            *counts,
            outcome.problem,
        )
    )


def _row(cells: tuple[object, ...]) -> bytes:
    """A spreadsheet would run a cell that begins as a formula does, so that gets an apostrophe."""
    texts = ("" if cell is None else str(cell).replace("\0", "") for cell in cells)
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(
        f"'{text}" if _FORMULA.match(text) else text for text in texts
    )
    return line.getvalue().encode(errors="backslashreplace")
