"""Defines a request's result, and how it is written as a line of OpenAI's batch JSONL."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from gateway.batches.spool import SpooledRequest

CUT_SHORT = re.compile(
    rb'"(finish_reason|stop_reason|reason)": ?"(length|max_tokens|max_output_tokens)"', re.I
)
# A line starts with its id and then its success or failure, so resuming need not parse the rest.
_JSON_START = re.compile(rb'\{"id": "(\w+)",( "error": null(, "schema_error")?)?')


class Verdict(StrEnum):
    OK = "ok"
    CUT_OFF = "cut_off"
    UNFIT = "unfit"
    FAILED = "failed"

    @classmethod
    def of(cls, *, is_cut_off: bool, is_unfit: bool = False) -> "Verdict":
        """Classify a successful reply. CUT_OFF comes first, as it explains a schema mismatch."""
        return cls.CUT_OFF if is_cut_off else cls.UNFIT if is_unfit else cls.OK


class Result(NamedTuple):
    """The reply to one request, or the error that it ended in."""

    # The HTTP status is 0 if no reply came.
    status: int
    body: Any = None
    request_id: str = ""
    # The error message is None if the request succeeded.
    problem: str | None = None
    # An error code, for a failure that the HTTP status does not describe.
    code: str | None = None
    # This is true if a worker may have crashed while it held the request.
    worker_crashed: bool = False
    # The hash of the model's weights, from the reply's x-kvgate-weights header.
    weights: str | None = None

    @property
    def reply(self) -> dict[str, Any]:
        return self.body if self.problem is None and isinstance(self.body, dict) else {}

    @property
    def finish_reason(self) -> str:
        return str((self.reply.get("choices") or [{}])[0].get("finish_reason") or "")

    @property
    def text(self) -> str:
        """The answer, or the whole JSON body if the reply is not a single text."""
        choices = self.reply.get("choices") or [{}]
        message = choices[0].get("message") or {}
        text = message.get("content", choices[0].get("text"))
        if message and text is None and self.finish_reason == "length":
            # A reasoning model reached its token limit before it began the answer.
            text = ""
        if isinstance(text, str) and len(choices) == 1 and not message.get("tool_calls"):
            return text
        return json.dumps(self.reply, ensure_ascii=False) if self.reply else ""


class Layout(Protocol):
    """The format of an output file: JSON lines, CSV, or the input's table with added columns."""

    # True for CSV, where a line break inside quotes does not end the record.
    has_quotes: bool

    @property
    def header(self) -> bytes: ...

    def start_of(self, id_prefix: str) -> bytes:
        """Return the bytes with which each of a job's records begins."""

    def encode(self, name: str, request: SpooledRequest, result: Result) -> bytes: ...

    def decode(self, content: bytes) -> tuple[str, Verdict]:
        """Return a record's id and verdict, or raise ValueError if it is no record."""


@dataclass(frozen=True)
class JsonLayout:
    # With --json-schema, this is `ReplySchema.check`, which validates each reply.
    check: Callable[[str], tuple[Any, str | None]] | None = None
    header = b""
    has_quotes = False

    def start_of(self, id_prefix: str) -> bytes:
        return f'{{"id": "{id_prefix}'.encode()

    def encode(self, name: str, request: SpooledRequest, result: Result) -> bytes:
        status = result.status
        record: dict[str, Any] = {"id": name, "error": None}
        if result.problem is not None:
            code = result.code or (f"http_{status}" if status else "no_reply")
            record["error"] = {"code": code, "message": result.problem}
        elif self.check and (reason := self.check(result.text)[1]):
            record["schema_error"] = reason
        reply = {"status_code": status, "request_id": result.request_id, "body": result.body}
        record |= {"custom_id": request.custom_id, "response": reply if status else None}
        return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    def decode(self, content: bytes) -> tuple[str, Verdict]:
        if not (start := _JSON_START.match(content)):
            raise ValueError("no id")
        served = Verdict.of(is_cut_off=bool(CUT_SHORT.search(content)), is_unfit=bool(start[3]))
        return start[1].decode(), served if start[2] else Verdict.FAILED
