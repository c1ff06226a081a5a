"""Server-sent events: where one ends, and how each API ends a stream, well or badly."""

import json
import re
from enum import Enum, auto

from gateway.errors import RequestError
from gateway.proxy.upstream import UpstreamError

MAX_EVENT_BYTES = 64 << 20

_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_FINAL = re.compile(
    rb'^(data: ?(\[DONE\]|\{\s*"(error"|object": ?"error"))'
    rb"|event: ?(error|message_stop|response\.(completed|incomplete|failed|cancelled))\b)",
    re.MULTILINE,
)
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class Dialect(Enum):
    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()


class Framer:
    """Holds back the start of an event until its end has come, so that an error can follow."""

    def __init__(self) -> None:
        self._held = bytearray()

    @property
    def rest(self) -> bytes:
        return bytes(self._held)

    def feed(self, chunk: bytes) -> bytes:
        """The whole events so far, perhaps none."""
        if not self._held and chunk.endswith(b"\n\n"):
            return chunk
        start = max(0, len(self._held) - 2)
        self._held += chunk
        found = ((self._held.rfind(blank, start), len(blank)) for blank in _BLANK_LINES)
        end = max((at + length for at, length in found if at >= 0), default=0)
        events = bytes(self._held[:end])
        del self._held[:end]
        if len(self._held) > MAX_EVENT_BYTES:
            raise UpstreamError(f"it sent an event of over {MAX_EVENT_BYTES} bytes")
        return events


def has_data(events: bytes) -> bool:
    """False for keep-alive comments."""
    return b"data:" in events


def is_final(events: bytes) -> bool:
    """Whether these events include one that tells the client that no more will come."""
    return _FINAL.search(events) is not None


def opens_with_crash(events: bytes) -> bool:
    """When vLLM's core dies, waiting streams get a 200 and then only this."""
    head = events[:4096]
    if b'"error"' not in head or not (data := re.search(rb"^data: ?(.*)", head, re.MULTILINE)):
        return False
    try:
        error = json.loads(data[1])["error"]
        return error.get("type") == "internal_error" or int(error["code"]) >= 500
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def error_event(dialect: Dialect, error: RequestError, previous: bytes) -> bytes:
    """An event that the API's own SDK raises as an error."""
    described = error.describe()
    if dialect is Dialect.OPENAI:
        return b"data: %b\n\n" % json.dumps({"error": described}).encode()
    payload: dict[str, object] = {"type": "error"}
    if dialect is Dialect.ANTHROPIC:
        payload["error"] = {"type": "api_error", "message": str(error)}
    else:
        number = int([b"-1", *_SEQUENCE_NUMBER.findall(previous)][-1]) + 1
        payload = {**described, **payload, "sequence_number": number, "error": described}
    return b"event: error\ndata: %b\n\n" % json.dumps(payload).encode()
