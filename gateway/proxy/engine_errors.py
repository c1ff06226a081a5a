"""Tells a failure of the engine from a client's mistake, where the HTTP status does not.

Quotes inside a JSON string are escaped, so generated text can't match any of these patterns.
"""

import json
import re

from gateway.proxy import sse
from gateway.proxy.sse import Dialect

FAULT_STATUSES = (500, 502, 503, 504)
MAX_ERROR_BYTES = 64 << 10

_FAILURE_WORD = re.compile(rb'"(?:error|abort|message_delta)"')
_ABORT = re.compile(rb'"finish_reason": ?"abort"')
_MESSAGE_END = re.compile(rb'"type": ?"message(_delta)?"')
_STOP_REASON = re.compile(rb'"stop_reason": ?"')
_NO_ROUTE = re.compile(rb'"(detail|message)": ?"Not Found"')
_PROMPT_TOO_LONG = re.compile(r"maximum context length|longer than the maximum model length")


def is_aborted(dialect: Dialect, reply: bytes) -> bool:
    """Return whether the engine gave up on this reply, as vLLM does when it sleeps or stops."""
    if dialect is Dialect.ANTHROPIC:
        # Anthropic's API has no such stop reason, so vLLM gives none.
        return bool(_MESSAGE_END.search(reply)) and not _STOP_REASON.search(reply)
    return _ABORT.search(reply) is not None


def may_report_failure(events: bytes) -> bool:
    """Rule most events out, much faster than parsing them would."""
    return _FAILURE_WORD.search(events) is not None


def is_abort_event(dialect: Dialect, event: bytes) -> bool:
    if dialect is Dialect.ANTHROPIC and b'"message_delta"' not in event:
        return False
    return is_aborted(dialect, event)


def is_crash_event(event: bytes) -> bool:
    """Return whether the event is a server error, which vLLM streams when its engine core dies."""
    error = error_in(sse.data_of(event))
    code = str(error.get("code"))
    return error.get("type") == "internal_error" or re.fullmatch("5[0-9][0-9]", code) is not None


def as_client_error(reply: bytes) -> bytes | None:
    """Return the body of a 400 to send in place of this 500, if the prompt was too long.

    vLLM 0.25 turns every exception on /v1/messages into a 500, including this one.
    """
    error = error_in(reply)
    message = str(error.get("message"))
    if error.get("type") != "internal_error" or not _PROMPT_TOO_LONG.search(message):
        return None
    corrected = {"type": "invalid_request_error", "message": message}
    return json.dumps({"type": "error", "error": corrected}).encode()


def is_missing_route(reply: bytes) -> bool:
    """Return whether a 404 is about the route, which vLLM has only if the model serves it."""
    return _NO_ROUTE.search(reply) is not None


def error_in(reply: bytes) -> dict[str, object]:
    """Return the `error` object of a JSON reply, or an empty one."""
    if len(reply) > MAX_ERROR_BYTES:
        return {}
    try:
        error = json.loads(reply)["error"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}
    return error if isinstance(error, dict) else {}
