"""One result as a record of OpenAI's batch JSONL, or of CSV.

Each begins with its id, and then with whether it failed, so that a resumed job need parse no more.
"""

import csv
import io
import json
import re
from dataclasses import dataclass
from typing import Any

from gateway.tools.batch.spool import Request

_COLUMNS = (
    *("id", "status", "custom_id", "text", "finish_reason"),
    *("prompt_tokens", "output_tokens", "error"),
)
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+@\-\uff1d\uff0b\uff20\uff0d]")


@dataclass(frozen=True)
class Outcome:
    status: int  # 0 if no reply came
    body: Any = None
    request_id: str = ""
    problem: str | None = None
    met_crash: bool = False


def as_json(name: str, request: Request, outcome: Outcome) -> bytes:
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


def csv_header() -> bytes:
    return "\ufeff".encode() + _row(_COLUMNS)


def as_csv(name: str, request: Request, outcome: Outcome) -> bytes:
    body = outcome.body if outcome.problem is None and isinstance(outcome.body, dict) else {}
    usage, choices = body.get("usage") or {}, body.get("choices") or [{}]
    message = choices[0].get("message") or {}
    plain = len(choices) == 1 and not message.get("tool_calls")
    text = message.get("content", choices[0].get("text")) if plain else None
    if text is None and body:  # no one cell's worth of text, so all of it
        text = json.dumps(body, ensure_ascii=False)
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
    status = outcome.status if (outcome.status == 200) == (outcome.problem is None) else 0
    ending = choices[0].get("finish_reason")
    return _row((name, status, request.custom_id, text, ending, *counts, outcome.problem))


def _row(cells: tuple[object, ...]) -> bytes:
    """A spreadsheet would run a cell that begins as a formula does, so that gets an apostrophe."""
    texts = ("" if cell is None else str(cell).replace("\0", "") for cell in cells)
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(
        f"'{text}" if _FORMULA.match(text) else text for text in texts
    )
    return line.getvalue().encode(errors="backslashreplace")
