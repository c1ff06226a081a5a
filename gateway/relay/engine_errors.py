"""Finds out whether an engine has failed or aborted a request, where the HTTP status does not say.

vLLM aborts its requests when it sleeps or stops. Chat and completions say so. On some other routes
it reports an abort as a success, and must be asked.

Quotes inside a JSON string are escaped, so generated text can't match any of these patterns.
"""

import json
import re
from contextlib import suppress

import msgspec

from engines.vllm.client import EngineClient, EngineFault
from gateway.http.sse import Dialect, data_of

FAULT_STATUSES = (500, 502, 503, 504)
MAX_ERROR_BYTES = 64 << 10
# vLLM answers /is_sleeping only between two engine steps, and on a CPU a step can take this long.
STEP_SECONDS = 60

# An error in Anthropic's format has no status code, so a crash is known by its type. vLLM 0.25,
# which kvcached needs, sends `internal_error`.
_CRASH_TYPES = ("internal_error", "api_error", "overloaded_error")
_NO_ROUTE = re.compile(rb'"(detail|message)": ?"Not Found"')
_ABORT = re.compile(rb'"finish_reason": ?"abort"')
_MESSAGE_END = re.compile(rb'"type": ?"message(_delta)?"')
_STOP_REASON = re.compile(rb'"stop_reason": ?"')
_COUNTED_ABORT = re.compile(rb'request_success_total\{[^\n]*"abort"[^\n]*\} [1-9]')


class _OutputCount(msgspec.Struct):
    output_tokens: int = 0


class _ResponseStatus(msgspec.Struct):
    """A /v1/responses reply or event. A regex could be fooled by the client's own `metadata`."""

    status: str | None = None
    max_output_tokens: int | None = None
    usage: _OutputCount | None = None
    response: "_ResponseStatus | None" = None


def is_crash_event(event: bytes) -> bool:
    """Return whether the event is a server error, which vLLM streams when its engine core dies."""
    error = error_in(data_of(event))
    code = str(error.get("code"))
    return error.get("type") in _CRASH_TYPES or re.fullmatch("5[0-9][0-9]", code) is not None


def is_missing_route(reply: bytes) -> bool:
    """Return whether a 404 means that vLLM lacks the route, as when the model can't serve it."""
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


def says_aborted(dialect: Dialect, reply: bytes) -> bool:
    """Return whether a whole reply, or the end of a stream, says that it was aborted."""
    if dialect is Dialect.ANTHROPIC:
        # Anthropic's API has no `stop_reason` for an abort, so vLLM ends the message without one.
        return bool(_MESSAGE_END.search(reply)) and not _STOP_REASON.search(reply)
    return dialect is Dialect.OPENAI and _ABORT.search(reply) is not None


async def was_aborted(engine: EngineClient, reply: bytes) -> bool:
    """Return whether a reply that reports success was aborted, asking the engine if need be."""
    with suppress(ValueError, RecursionError):
        decoded = msgspec.json.decode(reply, type=_ResponseStatus)
        response = decoded.response or decoded
        # Only with gpt-oss does the status show an abort. For other models the engine is asked.
        if response.status in ("cancelled", "failed"):
            return True
        limit, usage = response.max_output_tokens, response.usage
        if response.status == "queued" or (limit and usage and usage.output_tokens >= limit):
            return False
    return await _has_stopped(engine)


async def _has_stopped(engine: EngineClient) -> bool:
    """Return whether the engine is asleep, paused or shutting down."""
    with suppress(EngineFault):
        if (is_sleeping := await engine.is_sleeping(STEP_SECONDS)) is not None:
            return is_sleeping
        # An engine without sleep routes aborts everything only when it shuts down, which /health
        # does not show. So if its metrics count any abort, test it with a one-token request.
        _, page = await engine.call("GET", "/metrics?name%5B%5D=vllm:request_success_total")
        if not _COUNTED_ABORT.search(page):
            return False
    try:
        test = {"prompt": "1", "max_tokens": 1}
        status, reply = await engine.call("POST", "/v1/completions", test, seconds=None)
    except EngineFault:
        return True
    return status >= 500 or says_aborted(Dialect.OPENAI, reply)
