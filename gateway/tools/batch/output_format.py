"""Encodes one result as a line of OpenAI's batch JSONL, or as a CSV row.

A record starts with its id and then its success or failure, so resuming need not parse the rest.
"""

import csv
import io
import json
from dataclasses import dataclass
from typing import Any

from engines.text import spreadsheet_text
from gateway.tools.batch.spool import Request

_COLUMNS = (
    *("id", "status", "custom_id", "text", "finish_reason"),
    *("prompt_tokens", "output_tokens", "error"),
)


@dataclass(frozen=True)
class Outcome:
    """The reply to one request, or the error that it ended in."""

    # The HTTP status is 0 if no reply came.
    status: int
    body: Any = None
    request_id: str = ""
    # The error message is None if the request succeeded.
    problem: str | None = None
    # This is true if a worker may have crashed while it held the request.
    worker_crashed: bool = False
    # This is the error's code, where the HTTP status does not tell it.
    code: str | None = None
    # Identifies the weights that answered, if the gateway has told.
    weights: str | None = None


def as_json(name: str, request: Request, outcome: Outcome) -> bytes:
    error = {
        "code": outcome.code or (f"http_{outcome.status}" if outcome.status else "no_reply"),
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
    body: dict[str, Any] = {}
    if outcome.problem is None and isinstance(outcome.body, dict):
        body = outcome.body
    usage = body.get("usage") or {}
    choices = body.get("choices") or [{}]
    message = choices[0].get("message") or {}
    text = None
    if len(choices) == 1 and not message.get("tool_calls"):
        text = message.get("content", choices[0].get("text"))
    if text is None and body:
        # The reply is not a single text, so the cell holds the whole JSON body.
        text = json.dumps(body, ensure_ascii=False)
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
    # A resumed job treats a row with status 200 as a success, so a failed request must not have it.
    status = outcome.status if (outcome.status == 200) == (outcome.problem is None) else 0
    finish_reason = choices[0].get("finish_reason")
    return _row((name, status, request.custom_id, text, finish_reason, *counts, outcome.problem))


def _row(cells: tuple[object, ...]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(spreadsheet_text, cells))
    return line.getvalue().encode(errors="backslashreplace")
